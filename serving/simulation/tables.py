"""Shows runs side by side, as JSON or as tables for a terminal.

Names are users' text, so each goes into a `Text`, which rich never reads as markup.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic.alias_generators import to_camel
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from router.flow.events import Outcome
from serving.simulation.experiments import Sizing, SizingTarget
from serving.simulation.results import Result, Run, Summary, by_model, by_tenant, summarise

_OUTCOME_WORDING = {
    Outcome.INVALID: "longer than the engine's context",
    Outcome.CANCELLED: "never answered",
}


def as_json(runs: Mapping[str, Run], sizings: Mapping[str, Sizing]) -> dict[str, Any]:
    """Return what `sluice simulate --json` prints. Both arguments are keyed by config name."""
    described = {name: _run_as_json(run) for name, run in runs.items()}
    for name, sizing in sizings.items():
        key = "fewestGpus" if sizing.run.gpus else "fewestReplicas"
        described[name] |= {key: sizing.fewest, "percentMet": sizing.reached}
    return {"simulated": True, "configs": described}


def render(runs: Mapping[str, Run]) -> Iterator[RenderableType]:
    """Yield a table of the runs, a table of their tenants, and each run's notes."""
    totals = {name: summarise(run.results) for name, run in runs.items()}
    yield Text("Simulated, not measured. TTFT is over the requests that got a token.\n")
    yield _table(
        ("Config", "Replicas", "Replica-s", "Time", "Tokens/s", "Output/s", "Cache hits", "Pauses"),
        [_run_row(name, run, totals[name]) for name, run in runs.items()],
        name_columns=1,
    )
    yield Text()
    yield _grouped_table(runs, "Tenant", by_tenant)
    if any(run.gpus for run in runs.values()):
        yield Text()
        yield _grouped_table(runs, "Model", by_model)
    for name, run in runs.items():
        if run.gpus:
            yield Text(f"{name}: {_pool_line(run)}")
        if line := _sessions_line(run):
            yield Text(f"{name}: {line}")
        for note in (*_preemption_notes(run), *_unanswered_notes(totals[name]), *run.notes):
            yield Text(f"{name}: {note}", "dim")


def render_sizing(name: str, sizing: Sizing, target: SizingTarget) -> Text:
    """Return the line that gives a config's fewest replicas, and the counts that were tried."""
    whose = f"the requests of {', '.join(target.tenants) or 'each tenant'}"
    goal = f"{target.percent:g}% of {whose} a first token within {target.ttft:g} s"
    tried = ", ".join(
        f"{count}: {_percent_rounded_down(percent)}" for count, percent in sizing.reached.items()
    )
    unit = "GPUs" if sizing.run.gpus else "replicas"
    if sizing.fewest:
        return Text(f"{name}: the fewest {unit} that give {goal}: {sizing.fewest} ({tried})")
    return Text(f"{name}: no count up to {max(sizing.reached)} gives {goal} ({tried})")


def _pool_line(run: Run) -> str:
    line = f"GPUs: {run.gpus}, cold starts: {run.cold_starts:,}, wakes: {run.wakes:,}"
    reasons = ", ".join(f"{why} {count:,}" for why, count in sorted(run.handovers.items()))
    return f"{line}; GPUs changed hands for: {reasons}" if reasons else line


def _pool_as_json(run: Run) -> dict[str, Any]:
    return {
        "gpus": run.gpus,
        "coldStarts": run.cold_starts,
        "wakes": run.wakes,
        "handovers": run.handovers,
        "models": {name: _summary_as_json(own) for name, own in by_model(run.results).items()},
    }


def _run_as_json(run: Run) -> dict[str, Any]:
    return {
        **(_pool_as_json(run) if run.gpus else {}),
        "replicas": run.replicas,
        "replicaSeconds": round(run.replica_seconds, 1),
        "decisions": [{"at": at, **dataclasses.asdict(each)} for at, each in run.decisions or ()],
        "duration": round(run.duration, 6),
        "tokensPerSecond": round(run.tokens_per_second(), 1),
        "turnsPerSecond": run.turns_per_second and round(run.turns_per_second, 4),
        "enginePreemptions": run.engine_preemptions,
        "recomputedShare": round(run.recomputed_share, 6),
        "notes": run.notes,
        "total": _summary_as_json(run.results),
        "tenants": {
            name: _summary_as_json(results) for name, results in by_tenant(run.results).items()
        },
    }


def _summary_as_json(results: Sequence[Result]) -> dict[str, Any]:
    figures = dataclasses.asdict(summarise(results))
    for key, value in figures.items():
        if isinstance(value, float):
            figures[key] = None if math.isnan(value) else round(value, 6)
    return {to_camel(key): value for key, value in figures.items()}


def _run_row(name: str, run: Run, total: Summary) -> tuple[object, ...]:
    output_rate = total.output_tokens / run.duration if total.output_tokens else 0
    sizes = [sample.replicas for sample in run.samples]
    replicas = run.replicas if run.decisions is None else f"{min(sizes)} to {max(sizes)}"
    return (
        name,
        replicas,
        f"{run.replica_seconds:,.0f}",
        _seconds(run.duration),
        f"{run.tokens_per_second():,.0f}",
        f"{output_rate:,.0f}",
        f"{total.cached_share:.1%}",
        total.pauses,
    )


def _grouped_table(
    runs: Mapping[str, Run], header: str, group: Callable[[list[Result]], dict[str, list[Result]]]
) -> Table:
    """Return a table with a row for each tenant, or each model, under each config."""
    grouped = {name: group(run.results) for name, run in runs.items()}
    has_targets = any(result.target for run in runs.values() for result in run.results)
    name_headers = (header, "Config") if len(runs) > 1 else (header,)
    share_headers = ("Done", "On time") if has_targets else ("Done",)
    rows: list[tuple[object, ...]] = []
    for key in sorted({key for results in grouped.values() for key in results}):
        for config, results in grouped.items():
            if key not in results:
                continue  # this config's only model has another name
            summary = summarise(results[key])
            names = (key, config) if len(runs) > 1 else (key,)
            counts = (summary.completed, summary.on_time) if has_targets else (summary.completed,)
            shares = [_percent_rounded_down(100 * count / summary.requests) for count in counts]
            times = map(_seconds, (summary.ttft_p50, summary.ttft_p99, summary.latency_mean))
            rows.append((*names, f"{summary.requests:,}", *shares, *times))
    headers = (*name_headers, "Sent", *share_headers, "TTFT p50", "TTFT p99", "Mean total")
    return _table(headers, rows, len(name_headers))


def _sessions_line(run: Run) -> str | None:
    if run.turns_per_second is None:
        return None
    turns = [result for result in run.results if result.request.session]
    sessions = len({(each.request.tenant, each.request.session) for each in turns})
    hits = summarise(turns).cached_share
    return (
        f"{sessions:,} sessions, {run.turns_per_second:.3g} turns a second, {hits:.1%} cache hits"
    )


def _preemption_notes(run: Run) -> Iterator[str]:
    if run.engine_preemptions or run.recomputed_tokens:
        yield (
            f"{run.engine_preemptions:,} preempted inside engines; "
            f"{run.recomputed_share:.1%} of tokens computed twice"
        )


def _unanswered_notes(total: Summary) -> Iterator[str]:
    """Yield a count for each way in which requests did not complete."""
    for outcome, count in total.outcomes.items():
        if outcome != Outcome.COMPLETED:
            yield f"{count:,} {_OUTCOME_WORDING.get(Outcome(outcome), outcome)}"


def _seconds(value: float) -> str:
    if math.isnan(value):
        return "-"
    if value < 1:
        return f"{value * 1000:.0f} ms"
    return f"{value:.2f} s" if value < 10 else f"{value:.1f} s"


def _percent_rounded_down(percent: float) -> str:
    """Format a percentage, rounded down so that 100% means all."""
    return f"{math.floor(percent * 10) / 10:g}%"


def _table(headers: tuple[str, ...], rows: list[tuple[object, ...]], name_columns: int) -> Table:
    """Return a table whose first columns are names, which may fold. The rest are figures."""
    table = Table(box=None, pad_edge=False)
    for header in headers[:name_columns]:
        table.add_column(header, overflow="fold")
    for header in headers[name_columns:]:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
