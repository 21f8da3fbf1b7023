"""Builds the workload of `sluice simulate` from its trace files, or from the built-in one.

The options `--tenant`, `--objective` and `--speed` each apply to one source or to all.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from policies.settings import suggest
from router.config.routing import check_name
from router.usage.dates import DateRange
from serving.simulated.options import positive_number
from serving.simulation.replay import WHOLE_LEDGER, LedgerExcerpt, is_ledger
from serving.simulation.traces import read_trace
from serving.simulation.workload import Request, SimulationError, assign, merge, poisson, speed_up


@dataclass(frozen=True)
class WorkloadSource:
    """The requests of one trace file, or of one tenant of the built-in workload."""

    names: tuple[str, ...]  # what an option may call it
    requests: list[Request]


def from_files(paths: list[Path], excerpt: LedgerExcerpt = WHOLE_LEDGER) -> list[WorkloadSource]:
    """Read each trace. An option may name one by its path, its file name or its position."""
    for path in paths:
        if path.suffix in (".yaml", ".yml"):
            raise SimulationError(f"{path} is not a trace; for a config, write --compare {path}")
    return [
        WorkloadSource((path.name, path.stem, str(path), str(position)), read_trace(path, excerpt))
        for position, path in enumerate(paths, start=1)
    ]


def ledger_period(
    paths: list[Path], on: str | None, since: str | None, until: str | None
) -> DateRange:
    """Return the period that `--on`, `--since` and `--until` choose from a usage ledger."""
    # A missing file may be meant as the ledger. It gets its own error when it is read.
    if (on or since or until) and not any(is_ledger(path) or not path.exists() for path in paths):
        raise SimulationError("--on, --since and --until need a usage ledger among the traces")
    try:
        return DateRange.parse(on, since, until)
    except ValueError as error:
        raise SimulationError(str(error)) from None


def built_in() -> list[WorkloadSource]:
    """Return a minute of two light tenants, and a third that floods two H100s for 15 seconds."""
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
    """Apply the command's options to the sources, and merge them into one workload.

    An option is `VALUE`, for every source, or `SOURCE=VALUE`, which overrides that for one.
    """
    workloads = [source.requests for source in sources]
    for field, options in (("tenant", tenants), ("objective", objectives)):
        for index, value in _value_by_source(sources, field, options).items():
            workloads[index] = assign(workloads[index], **{field: _parse_name(field, value)})
    for index, value in _value_by_source(sources, "speed", speeds).items():
        workloads[index] = speed_up(workloads[index], _parse_speed(value))
    return [request for request in merge(*workloads) if request.arrival < duration]


def _value_by_source(
    sources: list[WorkloadSource], flag: str, options: list[str]
) -> dict[int, str]:
    """Return the value that one flag's options give each source, by the source's index."""
    values: dict[int, str] = {}
    general_first = sorted(options, key=lambda option: "=" in option)
    for option in general_first:
        name, equals, value = option.rpartition("=")
        chosen = [i for i, source in enumerate(sources) if not equals or name in source.names]
        if not chosen:
            hint = suggest(name, [source.names[0] for source in sources])
            raise SimulationError(f"--{flag}: there is no trace {name!r}; {hint}")
        values |= dict.fromkeys(chosen, value)
    return values


def _parse_name(flag: str, value: str) -> str:
    try:
        return check_name(value)
    except ValueError as error:
        raise SimulationError(f"--{flag}: {value!r} {error}") from None


def _parse_speed(value: str) -> float:
    try:
        return positive_number(value.removesuffix("x"))
    except ValueError:
        raise SimulationError(f"--speed: {value!r} should be a number above 0") from None
