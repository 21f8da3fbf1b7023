"""Runs every load through every system, one system at a time, round after round."""

import asyncio
import gc
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import uvloop

from benchmarks.processes import Server, StartError
from benchmarks.relay.load import LARGE
from benchmarks.relay.meter import Meter, Usage
from benchmarks.relay.rows import ROWS, ClosedLoop, Result, SystemUnderTest
from benchmarks.relay.systems import SYSTEMS, paced_engine

IDLE_SECONDS = 5.0  # how long idle CPU is measured: Ray's housekeeping comes in bursts
# After a load, wait up to this many seconds for the system to use less than this much CPU.
SETTLE_SECONDS = 5.0
BUSY_CORES = 0.2
# The second starts any process that large prompts need, so that the meter knows of it.
WARM_UPS = ClosedLoop(4, 1, tokens=8), ClosedLoop(4, 0, LARGE)


@dataclass(frozen=True)
class Run:
    """The result of one load (a row of the report) on one system, in one round."""

    round: int
    system: str
    row: str
    result: Result


def compare(
    systems: Sequence[str], rows: Sequence[str], rounds: int, patience: float
) -> Iterator[Run]:
    """Yield a run for each load on each system, in each round.

    Every other round takes the systems in reverse, so that a drift in the machine favours none.
    """
    for number in range(rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            began = time.monotonic()
            for row, result in _run_system(system, rows, patience):
                seconds = time.monotonic() - began
                faults = result.faults or ""
                print(
                    f"round {number + 1} {system} {row} {seconds:.0f} s {faults}", file=sys.stderr
                )
                yield Run(number, system, row, result)


def _run_system(system: str, rows: Sequence[str], patience: float) -> Iterator[tuple[str, Result]]:
    """Start a system, and yield its result when idle and then under each load."""
    try:
        with paced_engine() as engine, SYSTEMS[system](engine) as server:
            tested = uvloop.run(_prepare(server, patience))
            yield "idle", Result({"cores": tested.idle.cores, "memory": tested.memory()})
            for row in rows:
                yield row, uvloop.run(_measure(row, server, tested))
    except StartError as error:
        print(error, file=sys.stderr)
        yield "idle", Result(faults={"did not start": 1})


async def _prepare(server: Server, patience: float) -> SystemUnderTest:
    """Warm a system up, and measure its idle CPU and its shared memory."""
    meter = Meter(server.process)
    for warm_up in WARM_UPS:
        await warm_up.run(SystemUnderTest(server.port, meter, patience))
    await _settle(meter)
    meter = Meter(server.process)
    idle = await _watch(meter, IDLE_SECONDS if len(meter.names) > 1 else 0.5)
    shared = meter.memory().total() - meter.memory("pss").total()
    return SystemUnderTest(server.port, meter, patience, idle, shared)


async def _measure(row: str, server: Server, tested: SystemUnderTest) -> Result:
    tested = replace(tested, meter=Meter(server.process))
    await _settle(tested.meter)
    gc.disable()  # a pause in the generator would be counted against the system
    try:
        return await ROWS[row].run(tested)
    finally:
        gc.enable()


async def _settle(meter: Meter) -> None:
    """Wait until the system has finished whatever the last load left behind."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < deadline:
        if (await _watch(meter, 0.15)).without_housekeeping().cores < BUSY_CORES:
            return


async def _watch(meter: Meter, seconds: float) -> Usage:
    """Return the CPU that is used over the next `seconds`."""
    before = meter.read()
    await asyncio.sleep(seconds)
    return meter.read() - before
