"""EPP: its picker config, and the Kubernetes resources around it."""

import math
import re
from collections.abc import Iterable, Iterator

from policies.settings import format_duration, suggest
from serving.config.file import ConfigError
from serving.importing.source import (
    PICKER_CONFIG,
    Draft,
    Field,
    Json,
    Manifests,
    Source,
    name_of,
    policy,
    without_empty,
)

# MERGED plugins:
# MERGED The plugins that a picker config declares, and what each one's type becomes.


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


# MERGED bands:
# MERGED EPP's `flowControl` section, with its defaults and the meanings of 0 written out.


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


# MERGED picker_config:
# MERGED EndpointPickerConfig, in any API version.


_OFF = "EPP's flowControl gate is off, but Sluice always queues: it will use its own defaults"


def translate_picker_config(manifests: Manifests, draft: Draft, chosen: str | None) -> None:
    """Of several, any will do if they all come to the same."""
    configs = manifests[PICKER_CONFIG]
    names = "; ".join(config.source.name for config in configs)
    wanted = [config for config in configs if f"{chosen}:" in config.source.name or not chosen]
    if chosen and not wanted:
        raise ConfigError(f"--picker-config: no file is named {chosen}. There are: {names}")
    for config in configs:
        if config not in wanted:
            config.leave("--picker-config names another")
    results = [_settings(config, draft) for config in wanted]
    if any(result != results[0] for result in results):
        raise ConfigError(f"these differ, so choose one with --picker-config FILE: {names}")
    draft.flow_control = results[0] if results else {}


def _settings(config: Field, draft: Draft) -> Json:
    plugins, section = Plugins(config), config["flowControl"]
    _leave_profiles(config["schedulingProfiles"], plugins)
    settings: Json = {}
    if _flow_control_is_on(config["featureGates"]):
        if section["saturationDetector"]:
            config["saturationDetector"].leave("flowControl.saturationDetector takes its place")
        detector = section["saturationDetector"] or config["saturationDetector"]
        settings = {"saturationController": gate(plugins, detector)}
        settings |= flow_control(section, plugins, draft)
    else:
        config["featureGates"].change(_OFF)
        for unused in (section, config["saturationDetector"]):
            unused.leave("the flowControl gate is off")
    plugins.leave_unused()
    for key in ("data", "dataLayer", "parser", "requestHandler", "metrics"):
        config[key].leave(PLUMBING)
    return settings


def _flow_control_is_on(gates: Field) -> bool:
    on = False
    for each in gates.items():
        name, _, value = each.text().partition("=")
        if name.strip() != "flowControl":
            each.leave(f"{name}: {PLUMBING}")
        elif value.strip().lower() not in ("", "true", "false"):
            each.fail("should be flowControl, flowControl=true or flowControl=false")
        else:
            on = value.strip().lower() != "false"
    return on


def _leave_profiles(profiles: Field, plugins: Plugins) -> None:
    for profile in profiles.items():
        for each in profile["plugins"].items():
            plugins.check(each["pluginRef"])
    profiles.leave("Sluice's least-work picker chooses the replica")


# MERGED resources:
# MERGED InferencePool, and the objectives and rewrites that belong to it.


_CRITICALITY = {"Standard": 0, "Critical": 1, "Sheddable": -1}


def translate_pool(manifests: Manifests, draft: Draft, pool: str | None) -> None:
    pool = _choose_pool(manifests, pool)
    draft.objectives = objectives(manifests, pool)
    rewrites = _of_pool(manifests, "InferenceModelRewrite", pool)
    for rewrite in sorted(rewrites, key=lambda r: r["metadata"]["creationTimestamp"].text("~")):
        for rule in rewrite["spec"]["rules"].items():
            _add_rule(rule, draft)
    for model in _of_pool(manifests, "InferenceModel", pool):
        spec, name = model["spec"], model["spec"]["modelName"].text()
        draft.objectives[name] = _CRITICALITY[spec["criticality"].one_of(*_CRITICALITY)]
        spec["criticality"].change(
            f"it is the objective {name}, which a request must name in a header"
        )
        if spec["targetModels"].items():
            _add_targets([name], spec["targetModels"], "name", draft)


def objectives(manifests: Manifests, pool: str | None) -> dict[str, int]:
    found: dict[str, int] = {}
    for objective in _of_pool(manifests, "InferenceObjective", pool):
        priority = objective["spec"]["priority"].integer(0)
        if found.setdefault(name_of(objective), priority) != priority:
            objective.fail("another of this name has a different priority; choose with --pool")
    return found


def _choose_pool(manifests: Manifests, chosen: str | None) -> str | None:
    names = [name_of(pool) for pool in manifests["InferencePool"]]
    if len(set(names)) > 1 and not chosen:
        raise ConfigError(f"there are several pools, so choose one with --pool: {', '.join(names)}")
    if chosen and names and chosen not in names:
        raise ConfigError(f"--pool: there is no pool {chosen!r}; {suggest(chosen, names)}")
    for pool in manifests["InferencePool"]:
        pool["spec"].leave("Sluice selects no pods: it launches engines, or is given --endpoint")
    return chosen or next(iter(names), None)


def _of_pool(manifests: Manifests, kind: str, pool: str | None) -> Iterator[Field]:
    """With no pool to go by, all of them."""
    known, seen = manifests.named("InferencePool", pool or ""), set[str]()
    for resource in manifests[kind]:
        name_of(resource)
        spec, namespace = resource["spec"], resource["metadata"]["namespace"].text("")
        refs = [ref for ref in (spec["poolRef"], *spec["poolRefs"].items()) if ref.take()]
        names = {ref["name"].text() for ref in refs}
        selected = _selects(spec["poolSelector"], known)
        elsewhere = (
            known and namespace and known["metadata"]["namespace"].text(namespace) != namespace
        )
        if pool and (elsewhere or not (pool in names or selected)):
            resource.leave(f"it is not for the pool {pool}")
            continue
        if not pool and seen and not seen & names:
            spec.change("it is for another pool than the last, but all apply; --pool chooses one")
        seen |= names
        yield resource


def _selects(selector: Field, pool: Field | None) -> bool:
    if not (selector.take() and pool):
        return bool(selector)
    labels = pool["metadata"]["labels"].labels()
    expressions = all(_holds(each, labels) for each in selector["matchExpressions"].items())
    return expressions and selector["matchLabels"].labels().items() <= labels.items()


def _holds(expression: Field, labels: dict[str, str]) -> bool:
    value = labels.get(expression["key"].text())
    listed = value in [each.text() for each in expression["values"].items()]
    by_operator = {"In": listed, "NotIn": not listed}
    by_operator |= {"Exists": value is not None, "DoesNotExist": value is None}
    return by_operator[expression["operator"].one_of(*by_operator)]


def _add_rule(rule: Field, draft: Draft) -> None:
    matches = [match["model"] for match in rule["matches"].items()]
    for match in matches:
        match["type"].one_of("Exact")
    if not matches:
        rule.leave("it matches every model, and Sluice answers only to names that it lists")
    else:
        _add_targets(
            [match["value"].text() for match in matches], rule["targets"], "modelRewrite", draft
        )


def _add_targets(names: list[str], targets: Field, key: str, draft: Draft) -> None:
    """With no weights all are even. With some, the others are never drawn."""
    if not targets.items():
        targets.fail("needs at least one target")
    unweighted = int(not any(target["weight"] for target in targets.items()))
    drawn = []
    for target in targets.items():
        if not (models := draft.resolve(served := target[key].text(), target)):
            return targets.leave(f"nothing here serves {served}; add it as a model or an adapter")
        drawn.append((models, target["weight"].integer(unweighted)))
    for name in names:
        draft.add_alias(name, drawn, targets)
    return None
