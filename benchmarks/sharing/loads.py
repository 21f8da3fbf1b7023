"""The loads of many models, each made from a public trace."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from serving.simulation import Request, read_trace, speed_up

HOUR = 3600
SERVEGEN_MODELS = 40


def arena(traces: Path) -> list[Request]:
    """Return the Arena trace, in which each of the 27 tenants is a model."""
    return [replace(each, model=each.tenant) for each in read_trace(traces / "vtc_arena.csv")]


def slow_arena(traces: Path) -> list[Request]:
    return speed_up(arena(traces), 0.1)


def servegen(traces: Path) -> list[Request]:
    """Return the busiest hour of ServeGen's day, with its tenants dealt to 40 models by name."""
    day = read_trace(traces / "servegen_models.csv")
    tenants = sorted({each.tenant for each in day})
    models = {name: f"m{number % SERVEGEN_MODELS:02}" for number, name in enumerate(tenants)}
    [(busiest, _)] = Counter(each.arrival // HOUR for each in day).most_common(1)
    return [
        replace(each, arrival=each.arrival % HOUR, model=models[each.tenant])
        for each in day
        if each.arrival // HOUR == busiest
    ]
