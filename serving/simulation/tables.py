"""Runs side by side, as JSON or for a terminal. Names are users' text, never markup."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic.alias_generators import to_camel
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from router.flow.events import Outcome
from serving.simulation.experiments import Sizing, SizingTarget
from serving.simulation.results import Result, Run, Summary, by_tenant, summarise

_EXPLAINED = {
    Outcome.INVALID: "longer than the engine's context",
    Outcome.CANCELLED: "never answered",
}


def as_json(runs: Mapping[str, Run], sizings: Mapping[str, Sizing]) -> dict[str, Any]:
    described = {name: _describe(run) for name, run in runs.items()}
    for name, sizing in sizings.items():
        described[name] |= {"fewestReplicas": sizing.fewest, "percentMet": sizing.reached}
    return {"simulated": True, "configs": described}


def render(runs: Mapping[str, Run]) -> Iterator[RenderableType]:
    totals = {name: summarise(run.results) for name, run in runs.items()}
    yield Text("Simulated, not measured. TTFT is over the requests that got a token.\n")
    yield _table(
        ("Config", "Replicas", "Replica-s", "Time", "Tokens/s", "Output/s", "Cache hits", "Pauses"),
        [_run_row(name, run, totals[name]) for name, run in runs.items()],
        names=1,
    )
    yield Text()
    yield _tenant_table(runs)
    for name, run in runs.items():
        for note in (*_unanswered(totals[name]), *run.notes):
            yield Text(f"{name}: {note}", "dim")


def render_sizing(name: str, sizing: Sizing, target: SizingTarget) -> Text:
    whose = f"the requests of {', '.join(target.tenants) or 'each tenant'}"
    goal = f"{target.percent:g}% of {whose} a first token within {target.ttft:g} s"
    tried = ", ".join(f"{count}: {_down(percent)}" for count, percent in sizing.reached.items())
    if sizing.fewest:
        return Text(f"{name}: the fewest replicas that give {goal}: {sizing.fewest} ({tried})")
    return Text(f"{name}: no count up to {sizing.run.replicas} gives {goal} ({tried})")


def seconds(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.{2 if value < 10 else 1}f} s"


def _describe(run: Run) -> dict[str, Any]:
    return {
        "replicas": run.replicas,
        "replicaSeconds": round(run.replica_seconds, 1),
        "decisions": [{"at": at, **dataclasses.asdict(each)} for at, each in run.decisions or ()],
        "duration": round(run.duration, 6),
        "tokensPerSecond": round(run.tokens_per_second(), 1),
        "enginePreemptions": run.engine_preemptions,
        "notes": run.notes,
        "total": _figures(run.results),
        "tenants": {name: _figures(results) for name, results in by_tenant(run.results).items()},
    }


def _figures(results: Sequence[Result]) -> dict[str, Any]:
    figures = dataclasses.asdict(summarise(results))
    for key, value in figures.items():
        if isinstance(value, float):
            figures[key] = None if math.isnan(value) else round(value, 6)
    return {to_camel(key): value for key, value in figures.items()}


def _run_row(name: str, run: Run, total: Summary) -> tuple[object, ...]:
    output_rate = total.output_tokens / run.duration if total.output_tokens else 0
    rates = f"{run.tokens_per_second():,.0f}", f"{output_rate:,.0f}"
    hits = f"{total.cached_share:.1%}"
    sizes = [sample.replicas for sample in run.samples]
    count = run.replicas if run.decisions is None else f"{min(sizes)} to {max(sizes)}"
    return (
        name,
        count,
        f"{run.replica_seconds:,.0f}",
        seconds(run.duration),
        *rates,
        hits,
        total.pauses,
    )


def _tenant_table(runs: Mapping[str, Run]) -> Table:
    grouped = {name: by_tenant(run.results) for name, run in runs.items()}
    targets = any(result.target for run in runs.values() for result in run.results)
    rows = []
    for tenant in next(iter(grouped.values())):
        for name, results in grouped.items():
            each = summarise(results[tenant])
            shares = (each.completed, each.on_time) if targets else (each.completed,)
            rows.append(
                (
                    *((tenant, name) if len(runs) > 1 else (tenant,)),
                    f"{each.requests:,}",
                    *(_down(100 * share / each.requests) for share in shares),
                    *map(seconds, (each.ttft_p50, each.ttft_p99, each.latency_mean)),
                )
            )
    names = ("Tenant", "Config") if len(runs) > 1 else ("Tenant",)
    counts = ("Sent", "Done", "On time") if targets else ("Sent", "Done")
    return _table((*names, *counts, "TTFT p50", "TTFT p99", "Mean total"), rows, len(names))


def _unanswered(total: Summary) -> Iterator[str]:
    for outcome, count in total.outcomes.items():
        if outcome != Outcome.COMPLETED:
            yield f"{count:,} {_EXPLAINED.get(Outcome(outcome), outcome)}"


def _down(percent: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(percent * 10) / 10:g}%"


def _table(headers: tuple[str, ...], rows: list[tuple[object, ...]], names: int) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers[:names]:
        table.add_column(header, overflow="fold")
    for header in headers[names:]:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
