"""The command's workload: trace files or the built-in one, each as its options would have it."""

import math
from dataclasses import dataclass
from pathlib import Path

from policies.settings import suggest
from router.config import check_name
from router.usage.periods import DateRange
from serving.simulated.options import positive_number
from serving.simulation.errors import SimulationError
from serving.simulation.traces import read_trace
from serving.simulation.traces.ledger import WHOLE, Excerpt, is_ledger
from serving.simulation.workload import Request, assign, merge, poisson, speed_up


@dataclass(frozen=True)
class WorkloadSource:
    names: tuple[str, ...]  # what an option may call it
    requests: list[Request]


def from_files(paths: list[Path], excerpt: Excerpt = WHOLE) -> list[WorkloadSource]:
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
        return DateRange.chosen(on, since, until)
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
