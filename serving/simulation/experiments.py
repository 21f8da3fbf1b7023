"""One workload under several configs, with progress on a terminal."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from policies.settings import suggest
from router.config.routing import check_name
from router.usage.dates import DateRange
from serving.config.root import Config
from serving.simulated.options import positive_number
from serving.simulation.replay import WHOLE_LEDGER, LedgerExcerpt, is_ledger
from serving.simulation.results import Result, Run, by_tenant
from serving.simulation.simulator import check, simulate
from serving.simulation.traces import read_trace
from serving.simulation.workload import Request, SimulationError, assign, merge, poisson, speed_up

# MERGED sizing:
# MERGED The fewest replicas that meet a target.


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


MAX_REPLICAS = 64


@dataclass(frozen=True)
class Comparison:
    configs: dict[str, Config]
    workload: list[Request]
    model: str | None
    delay: float
    cold_start: float

    def __post_init__(self) -> None:
        """A mistake in the last config should not wait for the others to run."""
        for name, config in self.configs.items():
            try:
                check(config, self.workload, self.model)
            except SimulationError as error:
                raise SimulationError(f"{name}: {error}") from None

    def run(self, replicas: int | None) -> dict[str, Run]:
        return {name: self._run(name, replicas) for name in self.configs}

    def size(self, target: SizingTarget, most: int) -> dict[str, Sizing]:
        target.check({request.tenant for request in self.workload})
        return {
            name: fewest_replicas(partial(self._run, name), target, most) for name in self.configs
        }

    def _run(self, name: str, replicas: int | None) -> Run:
        label = f"Simulating {name}" + (f", replicas: {replicas}" if replicas else "")
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
            task = progress.add_task(label, total=len(self.workload))
            return simulate(
                self.configs[name],
                self.workload,
                model=self.model,
                replicas=replicas,
                delay=self.delay,
                cold_start=self.cold_start,
                on_progress=lambda ended: progress.update(task, completed=ended),
            )


# MERGED sources:
# MERGED The command's workload: trace files or the built-in one, each as its options would have it.


@dataclass(frozen=True)
class WorkloadSource:
    names: tuple[str, ...]  # what an option may call it
    requests: list[Request]


def from_files(paths: list[Path], excerpt: LedgerExcerpt = WHOLE_LEDGER) -> list[WorkloadSource]:
    for path in paths:
        if path.suffix in (".yaml", ".yml"):
            raise SimulationError(f"{path} is not a trace; for a config, write --compare {path}")
    return [
        WorkloadSource((path.name, path.stem, str(path), str(position)), read_trace(path, excerpt))
        for position, path in enumerate(paths, start=1)
    ]


def period_of(paths: list[Path], on: str | None, since: str | None, until: str | None) -> DateRange:
    # A file that is missing gets its own error when it is read.
    if (on or since or until) and not any(is_ledger(path) or not path.exists() for path in paths):
        raise SimulationError("--on, --since and --until need a usage ledger among the traces")
    try:
        return DateRange.parse(on, since, until)
    except ValueError as error:
        raise SimulationError(str(error)) from None


def built_in() -> list[WorkloadSource]:
    """A minute of two light tenants, into which a third sends more than two H100s can take."""
    tenants = {
        "bulk": poisson(100, 15, [(600, 150), (1200, 250), (1700, 300)], start=10, seed=1),
        "chat": poisson(4, 60, [(100, 150), (400, 250), (900, 200)], seed=2),
        "search": poisson(8, 60, [(300, 30), (500, 60)], seed=3),
    }
    return [
        WorkloadSource((name,), assign(requests, tenant=name)) for name, requests in tenants.items()
    ]


def combine(
    sources: list[WorkloadSource],
    tenants: list[str],
    objectives: list[str],
    speeds: list[str],
    duration: float = math.inf,
) -> list[Request]:
    """Each option is `VALUE`, for every source, or `SOURCE=VALUE`, which wins over that."""
    workloads = [source.requests for source in sources]
    for field, options in (("tenant", tenants), ("objective", objectives)):
        for index, value in _per_source(sources, field, options).items():
            workloads[index] = assign(workloads[index], **{field: _name(field, value)})
    for index, value in _per_source(sources, "speed", speeds).items():
        workloads[index] = speed_up(workloads[index], _speed(value))
    return [request for request in merge(*workloads) if request.arrival < duration]


def _per_source(sources: list[WorkloadSource], flag: str, options: list[str]) -> dict[int, str]:
    values: dict[int, str] = {}
    for option in sorted(options, key=lambda option: "=" in option):
        name, named, value = option.rpartition("=")
        chosen = [i for i, source in enumerate(sources) if not named or name in source.names]
        if not chosen:
            hint = suggest(name, [source.names[0] for source in sources])
            raise SimulationError(f"--{flag}: there is no trace {name!r}; {hint}")
        values |= dict.fromkeys(chosen, value)
    return values


def _name(flag: str, value: str) -> str:
    try:
        return check_name(value)
    except ValueError as error:
        raise SimulationError(f"--{flag}: {value!r} {error}") from None


def _speed(value: str) -> float:
    try:
        return positive_number(value.removesuffix("x"))
    except ValueError:
        raise SimulationError(f"--speed: {value!r} should be a number above 0") from None
