"""Runs every load through every system, one system at a time, round after round."""

import asyncio
import gc
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import uvloop

from benchmarks.processes import Server, StartError
from benchmarks.relay.meter import Meter, Usage
from benchmarks.relay.rows import ROWS, Loop, Result, Subject
from benchmarks.relay.systems import SYSTEMS, paced_engine

IDLE_SECONDS = 5.0  # Ray's housekeeping comes in bursts, a few seconds apart
BUSY_CORES, LONGEST_WAIT = 0.2, 5.0


@dataclass(frozen=True)
class Run:
    round: int
    system: str
    row: str
    result: Result


def compare(
    systems: Sequence[str], rows: Sequence[str], rounds: int, patience: float
) -> Iterator[Run]:
    """Every other round goes backwards, so that a drift in the machine favours no system."""
    for number in range(rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            began = time.monotonic()
            for row, result in _visit(system, rows, patience):
                seconds, faults = time.monotonic() - began, result.faults or ""
                print(
                    f"round {number + 1} {system} {row} {seconds:.0f} s {faults}", file=sys.stderr
                )
                yield Run(number, system, row, result)


def _visit(system: str, rows: Sequence[str], patience: float) -> Iterator[tuple[str, Result]]:
    try:
        with paced_engine() as engine, SYSTEMS[system](engine) as server:
            subject = uvloop.run(_prepare(server, patience))
            yield "idle", Result({"cores": subject.idle.cores, "memory": subject.memory()})
            for row in rows:
                yield row, uvloop.run(_measure(row, server, subject))
    except StartError as error:
        print(error, file=sys.stderr)
        yield "idle", Result(faults={"did not start": 1})


async def _prepare(server: Server, patience: float) -> Subject:
    meter = Meter(server.process)
    await Loop(4, 1, tokens=8).run(Subject(server.port, meter, patience))  # a warm-up
    await _settle(meter)
    meter = Meter(server.process)
    idle = await _watch(meter, IDLE_SECONDS if len(meter.names) > 1 else 0.5)
    shared = meter.memory().total() - meter.memory("pss").total()
    return Subject(server.port, meter, patience, idle, shared)


async def _measure(row: str, server: Server, subject: Subject) -> Result:
    subject = replace(subject, meter=Meter(server.process))
    await _settle(subject.meter)
    gc.disable()  # a pause in the generator would be counted against the system
    try:
        return await ROWS[row].run(subject)
    finally:
        gc.enable()


async def _settle(meter: Meter) -> None:
    """Waits out what the last load left behind."""
    deadline = time.monotonic() + LONGEST_WAIT
    while time.monotonic() < deadline:
        if (await _watch(meter, 0.15)).without_housekeeping().cores < BUSY_CORES:
            return


async def _watch(meter: Meter, seconds: float) -> Usage:
    before = meter.read()
    await asyncio.sleep(seconds)
    return meter.read() - before
