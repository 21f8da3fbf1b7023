"""EPP's `flowControl` section, with its defaults and the meanings of 0 written out."""

import math
from collections.abc import Iterable

from policies.units import format_duration
from serving.importing.draft import Draft, Json, without_empty
from serving.importing.epp.plugins import CEILINGS, Plugins, fairness, ordering
from serving.importing.fields import Field

DEFAULT_TTL = 60.0
BAND_REQUESTS, BAND_BYTES = 5000, "1G"
LOWEST_CEILING = 0.01


def flow_control(section: Field, plugins: Plugins, draft: Draft) -> Json:
    usual = section["defaultPriorityBand"]
    shared = {
        **_policies(usual, plugins, draft),
        "maxRequests": _limit(section["maxRequests"], "none"),
        "maxBytes": _limit(section["maxBytes"], "none"),
        "defaultRequestTTL": _ttl(section["defaultRequestTTL"]),
        "headroom": False,  # EPP keeps room only by its ceilings
        "preemption": section["enableEviction"].flag(),
    }
    if shared["preemption"]:
        section["enableEviction"].change("a sheddable request is paused and resumed, not ended")
    section["noEndpointRequestTTL"].leave(
        "the one TTL applies, and stands still during a cold start"
    )
    section.change(
        "a full queue displaces the lowest band's longest flow, where EPP refuses the newcomer"
    )
    written = _bands(section, draft.objectives.values())
    ceilings = _ceilings(section["usageLimitPolicyPluginRef"], plugins, list(written))
    bands = []
    for priority, band in written.items():
        own = _band(band, plugins, draft) | {"ceiling": ceilings[priority]}
        differing = {k: v for k, v in own.items() if k.startswith("max") or v != shared.get(k)}
        bands.append({"priority": priority, **without_empty(differing)})
    usual.change("its limits are written out for the priorities in these files; a new one has none")
    return shared | {"priorityBands": bands}


def _bands(section: Field, named: Iterable[int]) -> dict[int, Field]:
    """Highest first. Band 0 always exists, and a priority that is not listed takes a template."""
    listed: dict[int, Field] = {}
    for band in section["priorityBands"].items():
        if listed.setdefault(priority := band["priority"].integer(0), band) is not band:
            band["priority"].fail(f"{priority} is listed twice")
    usual, negative = section["defaultPriorityBand"], section["defaultNegativePriorityBand"]
    if negative and all(priority >= 0 or priority in listed for priority in named):
        negative.leave("no objective in these files has an unlisted negative priority")
    priorities = sorted({0, *listed, *named}, reverse=True)
    return {p: listed.get(p) or (negative if p < 0 and negative else usual) for p in priorities}


def _band(band: Field, plugins: Plugins, draft: Draft) -> Json:
    return {
        "maxRequests": _limit(band["maxRequests"], BAND_REQUESTS),
        "maxBytes": _limit(band["maxBytes"], BAND_BYTES),
        "maxRequestsPerFlow": _limit(band["maxRequestsPerFlow"], None),
        "maxBytesPerFlow": _limit(band["maxBytesPerFlow"], None),
        "defaultRequestTTL": _ttl(ttl) if (ttl := band["defaultRequestTTL"]) else None,
        **_policies(band, plugins, draft),
    }


def _policies(band: Field, plugins: Plugins, draft: Draft) -> Json:
    return {
        "fairnessPolicy": fairness(plugins, band["fairnessPolicyRef"], draft),
        "orderingPolicy": ordering(plugins, band["orderingPolicyRef"]),
    }


def _limit(field: Field, if_zero: object) -> object:
    """A quantity keeps its spelling, such as 10Gi."""
    amount = field.quantity(0)
    return (amount if str(field.value).isdecimal() else field.value) if amount else if_zero


def _ttl(field: Field) -> str:
    return format_duration(field.duration(DEFAULT_TTL) or math.inf)


def _ceilings(ref: Field, plugins: Plugins, priorities: list[int]) -> dict[int, float | None]:
    kind, parameters = plugins.find(ref, CEILINGS)
    ranks = [rank / (len(priorities) - 1 or 1) for rank in range(len(priorities))]
    if kind == "static-usage-limit-policy":
        ceilings = [parameters["threshold"].number(1)] * len(priorities)
    elif kind == "soft-reflective-ceiling-policy":
        ref.change("a band stops where EPP would begin to slow it")
        ceilings = [1 / (1 + rank) for rank in ranks]
    else:
        low, high = parameters["minCeiling"].number(), parameters["maxCeiling"].number(1)
        parameters["shape"].one_of("linear")
        if parameters["domain"].one_of("rank", "value") == "value":
            span = priorities[0] - priorities[-1] or 1
            ranks = [(priorities[0] - priority) / span for priority in priorities]
        ref.change("the ceilings are fixed, over the bands in these files and band 0, as EPP ranks")
        ceilings = [high - (high - low) * rank for rank in ranks]
    if not all(LOWEST_CEILING <= ceiling <= 1 for ceiling in ceilings):
        ref.change(f"a ceiling in Sluice is from {LOWEST_CEILING} to 1")
    return {
        priority: round(max(ceiling, LOWEST_CEILING), 3) if ceiling < 1 else None
        for priority, ceiling in zip(priorities, ceilings, strict=True)
    }
