"""The fewest replicas that meet a target."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from policies.settings import suggest
from serving.simulation.errors import SimulationError
from serving.simulation.results import Result, Run
from serving.simulation.summary import by_tenant


@dataclass(frozen=True)
class SizingTarget:
    """Of each tenant's requests, `percent` complete with a first token within `ttft`.

    A refusal is a miss, so shedding cannot meet it.
    """

    ttft: float
    percent: float = 99
    tenants: tuple[str, ...] = ()  # all, if none is named

    def check(self, known: Collection[str]) -> None:
        for name in self.tenants:
            if name not in known:
                hint = suggest(name, sorted(known))
                raise SimulationError(f"the workload has no tenant {name!r}; {hint}")

    def reached(self, run: Run) -> float:
        """The percentage for the tenant that fared worst."""
        results = by_tenant(run.results)
        self.check(results)
        return min(self._percent_within(results[name]) for name in self.tenants or results)

    def _percent_within(self, results: list[Result]) -> float:
        within = sum(each.completed and (each.ttft or 0) <= self.ttft for each in results)
        return 100 * within / len(results)


@dataclass(frozen=True)
class Sizing:
    fewest: int | None  # None if even the most allowed fall short
    run: Run  # with that many, or else with the most
    reached: dict[int, float]  # by each count that was tried


def fewest_replicas(run_with: Callable[[int], Run], target: SizingTarget, most: int) -> Sizing:
    """Doubles until it is met, then bisects, taking it that more replicas are never worse."""
    reached: dict[int, float] = {}
    too_few, best = 0, None
    while too_few + 1 < (best.replicas if best else most + 1):
        count = (too_few + best.replicas) // 2 if best else min(most, 2 * too_few or 1)
        run = run_with(count)
        reached[count] = target.reached(run)
        if reached[count] >= target.percent:
            best = run
        else:
            too_few = count
    return Sizing(best.replicas if best else None, best or run, dict(sorted(reached.items())))
