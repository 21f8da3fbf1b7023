"""One long stream, and a request that waits in silence behind it, while HAProxy is reloaded."""

import asyncio
import subprocess
import sys

from benchmarks.processes import ROOT, START_TIMEOUT, Server
from benchmarks.relay.load import Exchange, send
from benchmarks.relay.meter import Meter
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import at_most, until


async def begin(sluice: Server, seconds: int) -> asyncio.Task[Finding]:
    """Returns once the reload is over."""
    stream, waiter = Exchange(seconds + 1, "1000", model="long"), Exchange(model="long")
    sends = [send(sluice.port, stream), send(sluice.port, waiter, delay=1)]
    both = asyncio.create_task(at_most(seconds + 60, sends))
    await at_most(30, [until(lambda: stream.parts and waiter.sent_at)])
    before = _fronts(sluice)
    await asyncio.to_thread(_deploy_another_app, sluice)
    reloaded, by_token = bool(_fronts(sluice) - before), len(stream.token_times())

    async def finding() -> Finding:
        await both
        waited = waiter.times[0] - waiter.sent_at if waiter.times else 0
        text = (
            f"A stream of {seconds} s: {stream.fault() or 'whole'}. A request that waited "
            f"{waited:.0f} s behind it: {waiter.fault() or 'whole'}. HAProxy "
            f"{'had been' if reloaded else 'had not been'} reloaded {by_token} s in"
        )
        whole = not stream.fault() and not waiter.fault()
        return Finding(text, whole and reloaded and by_token < seconds)

    return asyncio.create_task(finding())


def _fronts(sluice: Server) -> set[int]:
    return {each.pid for each, name in Meter(sluice.process).names.items() if name == "haproxy"}


def _deploy_another_app(sluice: Server) -> None:
    """Serve reloads HAProxy whenever an app, or a replica of an ingress, comes or goes."""
    words = (word for child in sluice.process.children() for word in child.cmdline())
    address = next(word for word in words if word.startswith("--gcs-address=")).split("=")[1]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.relay.empty", address],
        cwd=ROOT,
        env=sluice.env,
        capture_output=True,
        timeout=START_TIMEOUT,
        check=True,
    )
    sluice.wait_for("/empty")
