"""The plugins that a picker config declares, and what each one's type becomes."""

import re

from policies.settings import suggest
from policies.units import format_duration
from serving.importing.draft import Draft, Json, policy
from serving.importing.fields import Field, Source

FAIRNESS = (
    *("global-strict-fairness-policy", "round-robin-fairness-policy"),
    *("program-aware-fairness", "weighted-fair-share-fairness-policy"),
)
ORDERING = ("fcfs-ordering-policy", "edf-ordering-policy", "slo-deadline-ordering-policy")
DETECTORS = ("utilization-detector", "concurrency-detector", "max-saturation-detector")
CEILINGS = (
    *("static-usage-limit-policy", "priority-holdback-policy", "soft-reflective-ceiling-policy"),
)

PLUMBING = "it is EPP's own plumbing"
_PICKER = "Sluice's least-work picker weighs load and cached prefixes in its place"
_UNUSED = {
    "|".join((*FAIRNESS, *ORDERING, *DETECTORS, *CEILINGS)): "flow control does not use it",
    "evict": "Sluice pauses the lowest sheddable band, and resumes it",
    "disagg|^pd-|^prefill-|^decode-": "here, roles named prefill and decode split each request",
    "admitter": "Sluice queues, and sheds by an objective's onMiss",
    "scorer|filter|picker|profile-handler|prefix|context-length|^by-label|slo-aware": _PICKER,
    "producer|parser|source|extractor|screener|tokenizer|metrics|discovery|syncer": PLUMBING,
}


class Plugins:
    def __init__(self, config: Field) -> None:
        self._declared: dict[str, Field] = {}
        self._used: set[str] = set()
        for plugin in config["plugins"].items():
            name = plugin["name"].text(plugin["type"].text())
            if self._declared.setdefault(name, plugin) is not plugin:
                plugin.fail(f"the name {name!r} is given twice")

    def check(self, ref: Field) -> None:
        if (name := ref.text()) not in self._declared:
            ref.fail(f"no plugin is named {name!r}; {suggest(name, self._declared)}")

    def find(self, ref: Field, types: tuple[str, ...]) -> tuple[str, Field]:
        """Its type and parameters. The first of `types` is the default, and needs no declaring."""
        if (name := ref.text(types[0])) == types[0] and name not in self._declared:
            return name, Field(Source(ref.source.name, ref.source.notes), None, ref.path)
        if ref:
            self.check(ref)
        plugin = self._declared[name]
        if (kind := plugin["type"].text()) not in types:
            ref.fail(f"{name!r} is a {kind}; expected one of: {', '.join(types)}")
        self._used.add(name)
        return kind, plugin["parameters"]

    def leave_unused(self) -> None:
        for name, plugin in self._declared.items():
            if name not in self._used:
                kind = plugin["type"].text()
                reasons = (why for pattern, why in _UNUSED.items() if re.search(pattern, kind))
                plugin.leave(f"{kind}: {next(reasons, 'Sluice has nothing like it')}")


def fairness(plugins: Plugins, ref: Field, draft: Draft) -> Json:
    kind, parameters = plugins.find(ref, FAIRNESS)
    if kind in FAIRNESS[:2]:
        return policy(kind.removesuffix("-fairness-policy"))
    ref.change(f"{kind} becomes virtual-token-count, which charges tokens as they are served")
    if kind == "program-aware-fairness":
        return policy("virtual-token-count")
    usual = parameters["defaultFlowWeight"].number(1) or 1
    draft.weights |= {name: w.number() / usual for name, w in parameters["flowWeights"].entries()}
    costs = (("costPerInputToken", 1), ("costPerOutputToken", 2))
    return policy("virtual-token-count", **{key: parameters[key].number(n) for key, n in costs})


def ordering(plugins: Plugins, ref: Field) -> Json:
    kind, _ = plugins.find(ref, ORDERING)
    if kind == "fcfs-ordering-policy":
        return policy("fcfs")
    ref.change("in Sluice a request's deadline is its TTFT target if it has one, else its TTL")
    return policy("earliest-deadline-first")


def gate(plugins: Plugins, detector: Field) -> Json:
    """`detector` names a plugin or, in older files, holds the utilization detector's parameters."""
    ref = detector["pluginRef"]
    kind, parameters = (
        plugins.find(ref, DETECTORS) if ref or not detector else (DETECTORS[0], detector)
    )
    parts = [(kind, parameters)]
    if kind == "max-saturation-detector":
        parts = [plugins.find(each, DETECTORS[:2]) for each in parameters["detectors"].items()]
        if not parts:
            parameters["detectors"].fail("needs at least one detector")
    limits: dict[str, float] = {}
    for part in parts:
        limits |= {key: min(n, limits.get(key, n)) for key, n in _limits(*part).items()}
    detector.change(
        "each replica is held to the limits on its own, where EPP tests the pool's mean"
    )
    if staleness := limits.pop("metricsStalenessThreshold", None):
        return policy(
            "static-threshold", **limits, metricsStalenessThreshold=format_duration(staleness)
        )
    return policy("concurrency-limit", **limits) if limits else policy("token-budget")


def _limits(kind: str, parameters: Field) -> dict[str, float]:
    if parameters["headroom"].number(0):
        parameters["headroom"].leave("no replica is let past its limit")
    if kind == "utilization-detector":
        parameters["stalenessPolicy"].leave("with a stale reading, Sluice goes by its own counts")
        return {
            "queueDepthThreshold": parameters["queueDepthThreshold"].integer(0) or 5,
            "kvCacheUtilThreshold": parameters["kvCacheUtilThreshold"].number(0) or 0.8,
            "metricsStalenessThreshold": parameters["metricsStalenessThreshold"].duration(0) or 0.2,
        }
    mode = parameters["concurrencyMode"]
    if mode.one_of("requests", "tokens", "hybrid") == "tokens":
        mode.change("Sluice has no fixed token limit; token-budget learns one from each engine")
        return {}
    if mode.value == "hybrid":
        mode.change("only the limit on requests applies")
    return {"maxConcurrency": parameters["maxConcurrency"].integer(0) or 100}
