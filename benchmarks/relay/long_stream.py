"""Checks that nothing times out a long stream, or a request that is queued behind it."""

from benchmarks.processes import Server
from benchmarks.relay.load import Exchange, send
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import run_with_timeout


async def measure(sluice: Server, seconds: int) -> Finding:
    stream = Exchange(seconds + 1, "1000", model="long")  # a token a second
    waiter = Exchange(model="long")
    sends = [send(sluice.port, stream), send(sluice.port, waiter, delay=1)]
    await run_with_timeout(seconds + 60, sends)
    waited = waiter.times[0] - waiter.sent_at if waiter.times else 0
    text = (
        f"A stream of {seconds} s: {stream.fault() or 'whole'}. A request that waited "
        f"{waited:.0f} s behind it: {waiter.fault() or 'whole'}"
    )
    return Finding(text, not stream.fault() and not waiter.fault())
