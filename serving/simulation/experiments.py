"""Runs one workload several times: under each config, and to find the fewest replicas or GPUs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from policies.settings import suggest
from serving.config.root import Config
from serving.simulation.results import Result, Run, by_tenant
from serving.simulation.simulator import check_workload, simulate
from serving.simulation.workload import Request, SimulationError

MAX_REPLICAS = 64  # the default of `--max-replicas`


@dataclass(frozen=True)
class SizingTarget:
    """A goal: `percent` of each tenant's requests complete, with a first token within `ttft`.

    A rejected request is a miss, so shedding load cannot meet the goal.
    """

    ttft: float
    percent: float = 99
    tenants: tuple[str, ...] = ()  # all, if none is named

    def check_tenants(self, known: Collection[str]) -> None:
        """Raise if the target names a tenant that the workload does not have."""
        for name in self.tenants:
            if name not in known:
                hint = suggest(name, sorted(known))
                raise SimulationError(f"the workload has no tenant {name!r}; {hint}")

    def percent_reached(self, run: Run) -> float:
        """Return the percentage of requests within `ttft`, for the tenant that fared worst."""
        results = by_tenant(run.results)
        self.check_tenants(results)
        return min(self._percent_within(results[name]) for name in self.tenants or results)

    def _percent_within(self, results: list[Result]) -> float:
        within = [each for each in results if each.completed and (each.ttft or 0) <= self.ttft]
        return 100 * len(within) / len(results)


@dataclass(frozen=True)
class Sizing:
    """The result of a search for the fewest replicas, or the fewest GPUs of a pool."""

    fewest: int | None  # None if even the most allowed fall short
    run: Run  # with that many, or else with the most
    reached: dict[int, float]  # the percentage reached by each count that was tried


@dataclass(frozen=True)
class Comparison:
    """One workload to be run under several named configs, with a progress bar on stderr."""

    configs: dict[str, Config]
    workload: list[Request]
    model: str | None
    delay: float
    cold_start: float
    sessions: int | None = None
    on_pool: bool = False  # every model runs, and the counts below are of GPUs, not replicas

    def __post_init__(self) -> None:
        """Check every config first, so that a mistake in the last does not wait for the runs."""
        for name, config in self.configs.items():
            try:
                check_workload(config, self.workload, self.model, self.on_pool)
            except SimulationError as error:
                raise SimulationError(f"{name}: {error}") from None

    def run(self, count: int | None) -> dict[str, Run]:
        """Run each config once. A count of replicas, if given, replaces the configs' own."""
        return {name: self._run(name, count) for name in self.configs}

    def find_fewest(self, target: SizingTarget, most: int) -> dict[str, Sizing]:
        """Find for each config the lowest count, up to `most`, that meets the target."""
        target.check_tenants({request.tenant for request in self.workload})
        return {
            name: fewest_replicas(partial(self._run, name), target, most) for name in self.configs
        }

    def _run(self, name: str, count: int | None) -> Run:
        unit = "GPUs" if self.on_pool else "replicas"
        label = f"Simulating {name}" + (f", {unit}: {count}" if count else "")
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
            task = progress.add_task(label, total=len(self.workload))
            return simulate(
                self.configs[name],
                self.workload,
                model=self.model,
                replicas=None if self.on_pool else count,
                gpus=count if self.on_pool else None,
                sessions=self.sessions,
                delay=self.delay,
                cold_start=self.cold_start,
                on_progress=lambda ended: progress.update(task, completed=ended),
            )


def fewest_replicas(run_with: Callable[[int], Run], target: SizingTarget, most: int) -> Sizing:
    """Find the fewest replicas or GPUs, up to `most`, that meet the target.

    The search doubles the count until the target is met, and then bisects. So it assumes that more
    are never worse.
    """
    reached: dict[int, float] = {}
    too_few = 0
    enough = most + 1
    best: Run | None = None
    while too_few + 1 < enough:
        count = (too_few + enough) // 2 if best else min(most, max(1, 2 * too_few))
        run = run_with(count)
        reached[count] = target.percent_reached(run)
        if reached[count] >= target.percent:
            best, enough = run, count
        else:
            too_few = count
    return Sizing(enough if best else None, best or run, dict(sorted(reached.items())))
