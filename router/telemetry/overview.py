"""What `/admin/overview` says: who waits and why, in figures and in words."""

import json
import time

from policies.fairness import VirtualTokenCount
from router.config.routing import RouterConfig
from router.errors import ApiError
from router.flow.events import Outcome, Reject
from router.telemetry.history import (
    WORDS,
    Flows,
    FlowStats,
    History,
    Json,
    Past,
    busiest,
    label,
    percentile,
    sentence,
)

# MERGED causes:
# MERGED Why requests wait, in a word and in a sentence.


OTHERS = "all others"


def overview(kept: History, config: RouterConfig, since: float) -> Json:
    """The charts' points are those after `since`, a Unix time."""
    models = {
        name: _model(past, name, config)
        | {"history": [point for point in past.points if point["at"] > since]}
        for name in config.models
        if (past := kept.models.get(name)) and past.recent
    }
    return {
        "now": time.time(),
        "span": kept.timings.history_step * kept.timings.history_points,
        "window": kept.timings.history_step * kept.timings.history_recent,
        "labels": {cause: label(cause) for cause in WORDS},
        "models": models,
    }


def _model(past: Past, name: str, config: RouterConfig) -> Json:
    flows = busiest(_recent(past), config.weights)
    whole = FlowStats.total(flows.values())
    seconds = sum(sample.seconds for sample in past.recent)
    priorities = sorted({priority for priority, _ in flows}, reverse=True)
    return {
        **_headline(whole, flows, past.recent[-1].pressures),
        **_figures(whole, seconds),
        "pressures": past.recent[-1].pressures,
        "refusals": [
            {"reason": reason, "count": count, "meaning": _meaning(Outcome(reason))}
            for reason, count in whole.refusals.items()
        ],
        "bands": [_band(priority, flows, seconds, name, config) for priority in priorities],
    }


def _recent(past: Past) -> Flows:
    """Each flow as it is now, with what it did in the earlier samples added."""
    *earlier, last = past.recent
    flows = {key: FlowStats.total([tally]) for key, tally in last.flows.items()}
    for sample in earlier:
        for key, tally in sample.flows.items():
            (flows.get(key) or flows.setdefault(key, FlowStats())).add_past(tally)
    return flows


def _band(priority: int, flows: Flows, seconds: float, name: str, config: RouterConfig) -> Json:
    model = config.models[name]
    fairness = model.flow_control.rules_for(priority).fairness
    tallies = {tenant: tally for (band, tenant), tally in flows.items() if band == priority}
    service = {tenant: _service(tally, fairness) for tenant, tally in tallies.items()}
    weights = {tenant: config.weights.get(tenant, 1.0) for tenant in tallies if tenant is not None}
    served = sum(service.values())
    # The weight of the unnamed is not known, so the named are due what they had between them.
    named = 1 - service.get(None, 0) / served if served else 1
    tenants = [
        {
            "name": tenant,
            "weight": None if tenant is None else weights[tenant],
            "share": service[tenant] / served if served else None,
            "due": None if tenant is None else named * weights[tenant] / sum(weights.values()),
            **_figures(tallies[tenant], seconds),
        }
        for tenant in sorted(tallies, key=lambda tenant: (tenant is None, tenant))
    ]
    return {
        "priority": priority,
        "objectives": [key for key, each in model.objectives.items() if each.priority == priority],
        **_figures(FlowStats.total(tallies.values()), seconds),
        "tenants": tenants,
    }


def _service(tally: FlowStats, fairness: object) -> float:
    """Priced as the band's policy prices it, or a fair split would not look like one."""
    if not isinstance(fairness, VirtualTokenCount):
        return max(tally.tokens, 0)
    read = fairness.cost_per_input_token * tally.input_tokens
    return max(read + fairness.cost_per_output_token * tally.output_tokens, 0)


def _figures(tally: FlowStats, seconds: float) -> Json:
    return {
        "queued": tally.queued,
        "inFlight": tally.running,
        "cause": tally.cause,
        "longestWait": round(tally.longest_wait, 3),
        "waitP95": percentile(tally.waits, 0.95),
        "ttftP50": percentile(tally.ttfts, 0.5),
        "ttftP95": percentile(tally.ttfts, 0.95),
        "tokensPerSecond": round(max(tally.tokens, 0) / seconds, 1),
        "refused": sum(tally.refusals.values()),
    }


def _headline(whole: FlowStats, flows: Flows, pressures: dict[str, float]) -> Json:
    # A higher band only passes on what it waits for itself.
    own = {cause: count for cause, count in whole.waiting.items() if cause != "higher-band"}
    if not (cause := max(own, key=own.__getitem__, default=whole.cause)):
        detail = f"{_requests(whole.running)} running."
        if refused := sum(whole.refusals.values()):
            detail += f" {_requests(refused)} refused lately."
        return {"headline": "Nobody is waiting.", "detail": detail, "scarce": None}
    queued: dict[str, int] = {}
    for (_, tenant), tally in flows.items():
        if tally.queued:
            shown = OTHERS if tenant is None else tenant
            queued[shown] = queued.get(shown, 0) + tally.queued
    most = sorted(queued, key=queued.__getitem__, reverse=True)[:3]
    who = ", ".join(f"{tenant} ({queued[tenant]:,})" for tenant in most)
    scarce, why = cause if cause in pressures else None, sentence(cause)
    if cause == "ceiling" and pressures:
        scarce = max(pressures, key=pressures.__getitem__)
        why = f"{label(scarce)} at {pressures[scarce]:.0%}, and {why}"
    return {
        "headline": f"{_requests(whole.queued)} waiting: {why}.",
        "scarce": scarce,
        "detail": f"Most of all: {who}." if len(queued) > len(most) else f"Who waits: {who}.",
    }


def _meaning(outcome: Outcome) -> str:
    """What the caller was told."""
    if outcome is Outcome.ENGINE_ERROR:
        return "An engine failed to answer."
    return str(json.loads(ApiError.refusal(Reject(0, outcome)).body)["error"]["message"])


def _requests(count: int) -> str:
    return f"{count:,} request{'' if count == 1 else 's'}"
