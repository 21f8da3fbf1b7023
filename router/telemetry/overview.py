"""The body of `/admin/overview`: who is waiting and why, in figures and in words.

The page at `/ui` and `sluice status --watch` both show it.
"""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from policies.fairness import VirtualTokenCount
from router.config.routing import RouterConfig
from router.errors import ApiError
from router.flow.events import Outcome, Reject
from router.request.access import Catalog, Rights
from router.telemetry.flow_stats import Flows, FlowStats, keep_busiest, percentile
from router.telemetry.history import History, HistorySample, Json, chart_point
from router.telemetry.status import describe_sessions

_OTHER_TENANTS = "all others"
_MAX_TENANTS_IN_HEADLINE = 3


class CauseWords(NamedTuple):
    """How one cause of waiting is put to the operator."""

    label: str  # for a table or a chart
    clause: str  # follows "3 requests waiting: " in the headline


# The first five are the built-in gates' pressures. A user's gate may name others.
CAUSE_WORDS = {
    "slots": CauseWords("Slots", "every slot is taken"),
    "kv-memory": CauseWords("KV memory", "the KV cache is full"),
    "prefill": CauseWords("Prefill", "the engines have all the prompts that they can read"),
    "engine-queue": CauseWords("Engine queue", "the engines' own queues are at their threshold"),
    "token-gap": CauseWords("Token gap", "tokens come slower than targetTimeBetweenTokens"),
    "saturation": CauseWords("Saturation", "the saturation controller admits no more"),
    "session-turn": CauseWords("Session's turn", "sessions are taking turns in the KV cache"),
    "ceiling": CauseWords("Band ceiling", "the rest is kept for a higher band"),
    "higher-band": CauseWords("Higher band", "a higher band goes first"),
    "no-replica": CauseWords("No replica", "no replica that could answer is ready"),
    "tenant-limit": CauseWords("Own limit", "the tenant is at its own limit"),
}


def overview(
    history: History, config: RouterConfig, since: float, tenant: str | None = None
) -> Json:
    """Return the overview of every sampled model, with its chart points after Unix time `since`.

    A `tenant` gets only its own rows, of the models that it may use. Its points go back only as far
    as the figures do, and the page keeps the older ones.
    """
    models = {}
    for name in config.models if tenant is None else _models_open_to(tenant, config):
        model = history.models.get(name)
        if not (model and model.samples):
            continue
        if tenant is None:
            points = [point for point in model.points if point["at"] > since]
            models[name] = _describe_model(model.samples, name, config) | {"history": points}
        else:
            samples = [sample.of(tenant) for sample in model.samples]
            points = [chart_point(sample) for sample in samples if sample.at > since]
            models[name] = _describe_own(samples, name, config) | {"history": points}
    timings = history.timings
    return {
        "now": time.time(),
        "tenant": tenant,
        "span": timings.history_step * timings.history_points,  # the seconds that the charts cover
        "window": timings.history_step * timings.history_recent,  # and that the figures cover
        "labels": {cause: words.label for cause, words in CAUSE_WORDS.items()},
        "models": models,
    }


def _models_open_to(tenant: str, config: RouterConfig) -> list[str]:
    catalog = Catalog(config)
    names = Rights(config, catalog).models(tenant)
    reached = {target.model for name in names for target in catalog.targets(name)}
    return [name for name in config.models if name in reached]


# Figures.


def _describe_own(samples: Sequence[HistorySample], name: str, config: RouterConfig) -> Json:
    """Describe a model to one tenant, without what only makes sense beside the others' rows."""
    model = _describe_model(samples, name, config)
    for key in ("sessions", "enginePreemptions", "pacedStepsPerSecond"):
        del model[key]
    for band in model["bands"]:
        band["objectives"] = []  # one may be named after the tenant that has it
        for row in band["tenants"]:
            row["share"] = row["due"] = None
    if not model["queued"]:
        model["headline"] = "None of your requests is waiting."
    return model


def _describe_model(samples: Sequence[HistorySample], name: str, config: RouterConfig) -> Json:
    flows = keep_busiest(_flows_over_window(samples), config.tenant_weights)
    total = FlowStats.total(flows.values())
    seconds = sum(sample.seconds for sample in samples)
    pressures = samples[-1].pressures
    paced_steps = sum(sample.paced_steps for sample in samples)
    priorities = sorted({priority for priority, _ in flows}, reverse=True)
    return {
        **_headline(total, flows, pressures),
        **_figures(total, seconds),
        "pressures": pressures,
        "sessions": describe_sessions(samples[-1].sessions),
        "enginePreemptions": sum(sample.preemptions for sample in samples),
        "pacedStepsPerSecond": round(paced_steps / seconds, 1),
        "refusals": [
            {"reason": reason, "count": count, "meaning": _rejection_message(Outcome(reason))}
            for reason, count in total.rejections.items()
        ],
        "bands": [
            _describe_band(priority, flows, seconds, name, config) for priority in priorities
        ],
    }


def _flows_over_window(samples: Sequence[HistorySample]) -> Flows:
    """Return each flow's state in the last sample, with its activity in all the samples."""
    *earlier, last = samples
    flows = {key: FlowStats.total([stats]) for key, stats in last.flows.items()}  # copies
    for sample in earlier:
        for key, stats in sample.flows.items():
            if key not in flows:
                flows[key] = FlowStats()
            flows[key].add_activity(stats)
    return flows


def _describe_band(
    priority: int, flows: Flows, seconds: float, model_name: str, config: RouterConfig
) -> Json:
    """Return a band's figures, with each tenant's share of its service and the share it is due."""
    model = config.models[model_name]
    fairness = model.flow_control.rules_for(priority).fairness
    tenants = {tenant: stats for (band, tenant), stats in flows.items() if band == priority}
    weights = {
        tenant: config.tenant_weights.get(tenant, 1.0) for tenant in tenants if tenant is not None
    }
    total_weight = sum(weights.values())
    service = {tenant: _service(stats, fairness) for tenant, stats in tenants.items()}
    total_service = sum(service.values())
    # The weights of the tenants that are summed under None are unknown. So the others are due,
    # between them, the share that they had.
    named_share = 1 - service.get(None, 0) / total_service if total_service else 1
    return {
        "priority": priority,
        "objectives": [
            name for name, objective in model.objectives.items() if objective.priority == priority
        ],
        **_figures(FlowStats.total(tenants.values()), seconds),
        "tenants": [
            {
                "name": tenant,
                "weight": None if tenant is None else weights[tenant],
                "share": service[tenant] / total_service if total_service else None,
                "due": None if tenant is None else named_share * weights[tenant] / total_weight,
                **_figures(tenants[tenant], seconds),
            }
            for tenant in sorted(tenants, key=lambda tenant: (tenant is None, tenant))
        ],
    }


def _service(stats: FlowStats, fairness: object) -> float:
    """Return a flow's tokens, priced as its band's fairness policy prices them.

    At any other price, a fair split would not look like one.
    """
    if not isinstance(fairness, VirtualTokenCount):
        return max(stats.tokens, 0)
    input_cost = fairness.cost_per_input_token * stats.input_tokens
    output_cost = fairness.cost_per_output_token * stats.output_tokens
    return max(input_cost + output_cost, 0)


def _figures(stats: FlowStats, seconds: float) -> Json:
    """Return the figures that a model, a band and a tenant all have."""
    return {
        "queued": stats.queued,
        "inFlight": stats.running,
        "cause": stats.main_cause,
        "longestWait": round(stats.longest_wait, 3),
        "waitP95": percentile(stats.waits, 0.95),
        "ttftP50": percentile(stats.ttfts, 0.5),
        "ttftP95": percentile(stats.ttfts, 0.95),
        "tokensPerSecond": round(max(stats.tokens, 0) / seconds, 1),
        "cacheHits": stats.cache_hits,
        "refused": sum(stats.rejections.values()),
    }


# Words.


def _headline(total: FlowStats, flows: Flows, pressures: dict[str, float]) -> Json:
    """Return a sentence on why requests wait, one on whose they are, and the scarce resource."""
    # "higher-band" is no root cause, since that band is itself waiting for something.
    causes = {cause: count for cause, count in total.waiting.items() if cause != "higher-band"}
    cause = max(causes, key=causes.__getitem__, default=total.main_cause)
    if not cause:
        detail = f"{_count_requests(total.running)} running."
        if rejected := sum(total.rejections.values()):
            detail += f" {_count_requests(rejected)} refused lately."
        return {"headline": "Nobody is waiting.", "detail": detail, "scarce": None}
    scarce = cause if cause in pressures else None
    why = _words_for(cause).clause
    if cause == "ceiling" and pressures:
        scarce = max(pressures, key=pressures.__getitem__)
        why = f"{_words_for(scarce).label} at {pressures[scarce]:.0%}, and {why}"
    return {
        "headline": f"{_count_requests(total.queued)} waiting: {why}.",
        "scarce": scarce,
        "detail": _who_waits(flows),
    }


def _who_waits(flows: Flows) -> str:
    """Return a sentence that names the tenants with the most waiting requests."""
    queued = Counter[str]()
    for (_, tenant), stats in flows.items():
        if stats.queued:
            queued[_OTHER_TENANTS if tenant is None else tenant] += stats.queued
    most = queued.most_common(_MAX_TENANTS_IN_HEADLINE)
    who = ", ".join(f"{tenant} ({count:,})" for tenant, count in most)
    return f"Most of all: {who}." if len(queued) > len(most) else f"Who waits: {who}."


def _words_for(cause: str) -> CauseWords:
    return CAUSE_WORDS.get(cause) or CauseWords(cause, f"the replicas are full ({cause})")


def _rejection_message(outcome: Outcome) -> str:
    """Return the message that callers get with this outcome."""
    if outcome is Outcome.ENGINE_ERROR:
        return "An engine failed to answer."
    error = ApiError.from_reject(Reject(0, outcome))
    return str(json.loads(error.body)["error"]["message"])


def _count_requests(count: int) -> str:
    return f"{count:,} request{'' if count == 1 else 's'}"
