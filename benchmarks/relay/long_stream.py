"""Checks that a long stream, and a request queued behind it, survive a reload of HAProxy."""

import asyncio
import subprocess
import sys

from benchmarks.processes import ROOT, START_TIMEOUT, Server
from benchmarks.relay.load import Exchange, send
from benchmarks.relay.meter import Meter
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import run_with_timeout, until


async def begin(sluice: Server, seconds: int) -> asyncio.Task[Finding]:
    """Start both requests and reload HAProxy. Return a task that gives the finding at the end."""
    stream = Exchange(seconds + 1, "1000", model="long")  # a token a second
    waiter = Exchange(model="long")
    sends = [send(sluice.port, stream), send(sluice.port, waiter, delay=1)]
    both = asyncio.create_task(run_with_timeout(seconds + 60, sends))
    await run_with_timeout(30, [until(lambda: stream.parts and waiter.sent_at)])
    before = _haproxy_pids(sluice)
    await asyncio.to_thread(_deploy_another_app, sluice)
    reloaded = bool(_haproxy_pids(sluice) - before)
    tokens_at_reload = len(stream.token_times())

    async def finding() -> Finding:
        await both
        waited = waiter.times[0] - waiter.sent_at if waiter.times else 0
        text = (
            f"A stream of {seconds} s: {stream.fault() or 'whole'}. A request that waited "
            f"{waited:.0f} s behind it: {waiter.fault() or 'whole'}. HAProxy "
            f"{'had been' if reloaded else 'had not been'} reloaded {tokens_at_reload} s in"
        )
        whole = not stream.fault() and not waiter.fault()
        return Finding(text, whole and reloaded and tokens_at_reload < seconds)

    return asyncio.create_task(finding())


def _haproxy_pids(sluice: Server) -> set[int]:
    return {each.pid for each, name in Meter(sluice.process).names.items() if name == "haproxy"}


def _deploy_another_app(sluice: Server) -> None:
    """Deploy an empty app beside Sluice, which makes Serve reload HAProxy.

    Serve does that whenever an app, or a replica of an ingress, comes or goes.
    """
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
