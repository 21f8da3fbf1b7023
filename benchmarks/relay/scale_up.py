"""Checks that Serve adds a gateway under load, and that no request fails meanwhile."""

import asyncio
import time
import urllib.request

from benchmarks.processes import Server
from benchmarks.relay.meter import Meter
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import ClosedLoop, SystemUnderTest
from benchmarks.relay.systems import paced_engine, sluice

LOAD = ClosedLoop(32, 2)  # it is repeated, each time on new connections
TIMEOUT_SECONDS = 120.0
LEAST_CORES = 0.1  # that a gateway uses if it carries a part of the load


async def measure() -> Finding:
    """Load one gateway of at most two, until a second shares the load."""
    with paced_engine() as engine, sluice(engine, maxGateways=2) as server:
        began = time.monotonic()
        failed = working = 0
        while working < 2 and time.monotonic() < began + TIMEOUT_SECONDS:
            meter = Meter(server.process)
            gateways = [each for each, name in meter.names.items() if name.endswith(":Gateway")]
            for each in gateways:
                each.cpu_percent()
            result = await LOAD.run(SystemUnderTest(server.port, meter, TIMEOUT_SECONDS))
            failed += sum(result.faults.values())
            if await asyncio.to_thread(_connected, server) == 2:
                working = sum(each.cpu_percent() >= 100 * LEAST_CORES for each in gateways)
        seconds = time.monotonic() - began
    what = "a second gateway shared the load" if working == 2 else "one gateway had all the load"
    text = f"Scaling up: after {seconds:.0f} s {what}, and {failed} requests had failed"
    return Finding(text, working == 2 and not failed)


def _connected(server: Server) -> float:
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        return next(float(line.split()[1]) for line in reply if line.startswith(b"sluice_gateways"))
