"""What every row of the table is run with: the traces, the chosen setups, a seed and workers."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.targets.setups import ALL, DEFAULT, Setup
from serving.simulation import read_trace
from serving.simulation.workload import Lengths

Measure = Callable[[Setup], tuple[float, ...]]  # it is pickled for a worker, so it is no closure


@dataclass(frozen=True)
class Bench:
    """The options of one run of the benchmarks."""

    traces: Path
    setups: Sequence[Setup] = ALL
    seed: int = 0
    floods: Collection[str] = ()  # the names of those to run; all, if there are none
    workers: Executor | None = None

    def lengths(self, trace: str) -> tuple[Lengths, ...]:
        """Return the input and output lengths of each request in a trace."""
        return _lengths(self.traces / trace)

    def chosen(self, among: Sequence[Setup], *needed: Setup) -> list[Setup]:
        """Return the default, the setups that were asked for, and those that a figure needs."""
        asked = [setup for setup in among if setup in self.setups]
        return list({setup.name: setup for setup in (DEFAULT, *asked, *needed)}.values())

    def each(self, measure: Measure, setups: Sequence[Setup]) -> Iterator[dict[str, float]]:
        """Call `measure` with every setup, and yield a dict by setup for each of its numbers.

        The workers begin at once, and only reading the result waits for them.
        """
        results = self.workers.map(measure, setups) if self.workers else map(measure, setups)
        return _by_setup(setups, results)


def _by_setup(
    setups: Sequence[Setup], results: Iterator[tuple[float, ...]]
) -> Iterator[dict[str, float]]:
    for values in zip(*results, strict=True):
        yield {setup.name: value for setup, value in zip(setups, values, strict=True)}


@functools.cache
def _lengths(trace: Path) -> tuple[Lengths, ...]:
    return tuple(request.lengths for request in read_trace(trace))
