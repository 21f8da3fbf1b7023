"""Translates the files of llm-d's Endpoint Picker (EPP).

An EndpointPickerConfig, of any API version, becomes `flowControl`. The resources that belong to an
InferencePool become objectives and aliases. EPP's defaults, and what it means by 0, differ from
Sluice's, so the result has them written out.
"""

import math
import re
from collections.abc import Iterable, Iterator

from policies.settings import format_duration, suggest
from serving.config.file import ConfigError
from serving.importing.draft import Draft, Json, policy_ref, without_empty
from serving.importing.source import PICKER_CONFIG, Field, Manifests, Source, name_of

# EPP's types of plugin, by what they do. The first of each is EPP's default.
FAIRNESS = (
    *("global-strict-fairness-policy", "round-robin-fairness-policy"),
    *("program-aware-fairness", "weighted-fair-share-fairness-policy"),
)
ORDERING = ("fcfs-ordering-policy", "edf-ordering-policy", "slo-deadline-ordering-policy")
SINGLE_DETECTORS = ("utilization-detector", "concurrency-detector")
DETECTORS = (*SINGLE_DETECTORS, "max-saturation-detector")
CEILINGS = (
    *("static-usage-limit-policy", "priority-holdback-policy", "soft-reflective-ceiling-policy"),
)

# EPP's defaults.
DEFAULT_TTL = 60.0
DEFAULT_BAND_REQUESTS = 5000
DEFAULT_BAND_BYTES = "1G"

MIN_CEILING = 0.01  # Sluice's
_PRIORITY_BY_CRITICALITY = {"Standard": 0, "Critical": 1, "Sheddable": -1}

_GATE_IS_OFF = (
    "EPP's flowControl gate is off, but Sluice always queues: it will use its own defaults"
)
_PLUMBING = "it is EPP's own plumbing"
_LEAST_WORK = "Sluice's least-work picker weighs load and cached prefixes in its place"
# By a pattern in a plugin's type, the reason for leaving it out. The first match is used.
_WHY_UNUSED = {
    "|".join((*FAIRNESS, *ORDERING, *DETECTORS, *CEILINGS)): "flow control does not use it",
    "evict": "Sluice pauses the lowest sheddable band, and resumes it",
    "disagg|^pd-|^prefill-|^decode-": "here, roles named prefill and decode split each request",
    "admitter": "Sluice queues, and sheds by an objective's onMiss",
    "scorer|filter|picker|profile-handler|prefix|context-length|^by-label|slo-aware": _LEAST_WORK,
    "producer|parser|source|extractor|screener|tokenizer|metrics|discovery|syncer": _PLUMBING,
}


def translate_picker_config(manifests: Manifests, draft: Draft, chosen: str | None) -> None:
    """Set the draft's `flowControl` from the EndpointPickerConfig, or from the `chosen` file's.

    Several configs need no choice if they all translate to the same.
    """
    configs = manifests[PICKER_CONFIG]
    names = "; ".join(config.source.name for config in configs)
    wanted = [config for config in configs if f"{chosen}:" in config.source.name or not chosen]
    if chosen and not wanted:
        raise ConfigError(f"--picker-config: no file is named {chosen}. There are: {names}")
    for config in configs:
        if config not in wanted:
            config.leave_out("--picker-config names another")
    results = [_flow_control(config, draft) for config in wanted]
    if any(result != results[0] for result in results):
        raise ConfigError(f"these differ, so choose one with --picker-config FILE: {names}")
    draft.flow_control = results[0] if results else {}


def _flow_control(config: Field, draft: Draft) -> Json:
    """Return `flowControl` for one config. It is empty if EPP's flow control is off."""
    plugins = _Plugins(config)
    section = config["flowControl"]
    _leave_out_profiles(config["schedulingProfiles"], plugins)
    settings: Json = {}
    if _flow_control_is_on(config["featureGates"]):
        if section["saturationDetector"]:
            config["saturationDetector"].leave_out("flowControl.saturationDetector takes its place")
        detector = section["saturationDetector"] or config["saturationDetector"]
        settings = {"saturationController": _saturation_controller(plugins, detector)}
        settings |= _queue_settings(section, plugins, draft)
    else:
        config["featureGates"].note_change(_GATE_IS_OFF)
        for unused in (section, config["saturationDetector"]):
            unused.leave_out("the flowControl gate is off")
    plugins.leave_out_unused()
    for key in ("data", "dataLayer", "parser", "requestHandler", "metrics"):
        config[key].leave_out(_PLUMBING)
    return settings


def _flow_control_is_on(gates: Field) -> bool:
    """Return whether `featureGates` turns flow control on, and leave out the other gates."""
    on = False
    for each in gates.items():
        name, _, value = each.text().partition("=")
        if name.strip() != "flowControl":
            each.leave_out(f"{name}: {_PLUMBING}")
        elif value.strip().lower() not in ("", "true", "false"):
            each.fail("should be flowControl, flowControl=true or flowControl=false")
        else:
            on = value.strip().lower() != "false"
    return on


def _leave_out_profiles(profiles: Field, plugins: "_Plugins") -> None:
    """Leave out the scheduling profiles, after checking that the plugins they name exist."""
    for profile in profiles.items():
        for each in profile["plugins"].items():
            plugins.check(each["pluginRef"])
    profiles.leave_out("Sluice's least-work picker chooses the replica")


class _Plugins:
    """The plugins that a picker config declares, and which of them the import has used."""

    def __init__(self, config: Field) -> None:
        self._declared: dict[str, Field] = {}
        self._used: set[str] = set()
        for plugin in config["plugins"].items():
            name = plugin["name"].text(plugin["type"].text())
            if self._declared.setdefault(name, plugin) is not plugin:
                plugin.fail(f"the name {name!r} is given twice")

    def check(self, ref: Field) -> None:
        """Fail unless `ref` names a declared plugin."""
        name = ref.text()
        if name not in self._declared:
            ref.fail(f"no plugin is named {name!r}; {suggest(name, self._declared)}")

    def find(self, ref: Field, types: tuple[str, ...]) -> tuple[str, Field]:
        """Return the type and parameters of the plugin that `ref` names, and mark it as used.

        Its type must be one of `types`. The first is the default, which need not be declared.
        """
        name = ref.text(types[0])
        if name == types[0] and name not in self._declared:
            # The default has no parameters in the file, so an empty field stands in for them.
            return name, Field(Source(ref.source.name, ref.source.notes), None, ref.path)
        if ref:
            self.check(ref)
        plugin = self._declared[name]
        kind = plugin["type"].text()
        if kind not in types:
            ref.fail(f"{name!r} is a {kind}; expected one of: {', '.join(types)}")
        self._used.add(name)
        return kind, plugin["parameters"]

    def leave_out_unused(self) -> None:
        for name, plugin in self._declared.items():
            if name not in self._used:
                kind = plugin["type"].text()
                reasons = (why for pattern, why in _WHY_UNUSED.items() if re.search(pattern, kind))
                plugin.leave_out(f"{kind}: {next(reasons, 'Sluice has nothing like it')}")


def _saturation_controller(plugins: _Plugins, detector: Field) -> Json:
    """Translate EPP's saturation detector.

    `detector` names a plugin or, in older files, holds the utilization detector's parameters.
    """
    ref = detector["pluginRef"]
    if detector and not ref:
        kind, parameters = "utilization-detector", detector
    else:
        kind, parameters = plugins.find(ref, DETECTORS)
    parts = [(kind, parameters)]
    if kind == "max-saturation-detector":
        parts = [plugins.find(each, SINGLE_DETECTORS) for each in parameters["detectors"].items()]
        if not parts:
            parameters["detectors"].fail("needs at least one detector")
    limits: dict[str, float] = {}  # the strictest of each
    for part in parts:
        limits |= {key: min(n, limits.get(key, n)) for key, n in _detector_limits(*part).items()}
    detector.note_change(
        "each replica is held to the limits on its own, where EPP tests the pool's mean"
    )
    if staleness := limits.pop("metricsStalenessThreshold", None):
        return policy_ref(
            "static-threshold", **limits, metricsStalenessThreshold=format_duration(staleness)
        )
    return policy_ref("concurrency-limit", **limits) if limits else policy_ref("token-budget")


def _detector_limits(kind: str, parameters: Field) -> dict[str, float]:
    """Return one detector's limits, by Sluice's names. To EPP, 0 means the default."""
    if parameters["headroom"].number(0):
        parameters["headroom"].leave_out("no replica is let past its limit")
    if kind == "utilization-detector":
        parameters["stalenessPolicy"].leave_out(
            "with a stale reading, Sluice goes by its own counts"
        )
        return {
            "queueDepthThreshold": parameters["queueDepthThreshold"].integer(0) or 5,
            "kvCacheUtilThreshold": parameters["kvCacheUtilThreshold"].number(0) or 0.8,
            "metricsStalenessThreshold": parameters["metricsStalenessThreshold"].duration(0) or 0.2,
        }
    mode = parameters["concurrencyMode"]
    if mode.one_of("requests", "tokens", "hybrid") == "tokens":
        mode.note_change(
            "Sluice has no fixed token limit; token-budget learns one from each engine"
        )
        return {}
    if mode.value == "hybrid":
        mode.note_change("only the limit on requests applies")
    return {"maxConcurrency": parameters["maxConcurrency"].integer(0) or 100}


def _queue_settings(section: Field, plugins: _Plugins, draft: Draft) -> Json:
    """Translate EPP's `flowControl` section: the capacities, TTLs, policies and priority bands."""
    default_band = section["defaultPriorityBand"]
    shared = {
        **_policies(default_band, plugins, draft),
        "maxRequests": _capacity(section["maxRequests"], "none"),
        "maxBytes": _capacity(section["maxBytes"], "none"),
        "defaultRequestTTL": _ttl(section["defaultRequestTTL"]),
        "headroom": False,  # EPP keeps room only by its ceilings
        "preemption": section["enableEviction"].flag(),
    }
    if shared["preemption"]:
        section["enableEviction"].note_change(
            "a sheddable request is paused and resumed, not ended"
        )
    section["noEndpointRequestTTL"].leave_out(
        "the one TTL applies, and stands still during a cold start"
    )
    section.note_change(
        "a full queue displaces the lowest band's longest flow, where EPP refuses the newcomer"
    )
    written_bands = _bands(section, draft.priorities.values())
    ceilings = _ceilings(section["usageLimitPolicyPluginRef"], plugins, list(written_bands))
    bands = []
    for priority, band in written_bands.items():
        own = _band(band, plugins, draft) | {"ceiling": ceilings[priority]}
        # A band's capacity is its own, even where it equals the overall one.
        differing = {k: v for k, v in own.items() if k.startswith("max") or v != shared.get(k)}
        bands.append({"priority": priority, **without_empty(differing)})
    default_band.note_change(
        "its limits are written out for the priorities in these files; a new one has none"
    )
    return shared | {"priorityBands": bands}


def _bands(section: Field, objective_priorities: Iterable[int]) -> dict[int, Field]:
    """Return the settings of each band by its priority, highest first.

    There is a band for 0, for each priority that is listed, and for each in `objective_priorities`.
    One that is not listed takes the settings of a default band.
    """
    listed: dict[int, Field] = {}
    for band in section["priorityBands"].items():
        priority = band["priority"].integer(0)
        if priority in listed:
            band["priority"].fail(f"{priority} is listed twice")
        listed[priority] = band
    default_band = section["defaultPriorityBand"]
    negative_band = section["defaultNegativePriorityBand"]
    if negative_band and all(p >= 0 or p in listed for p in objective_priorities):
        negative_band.leave_out("no objective in these files has an unlisted negative priority")
    bands = {}
    for priority in sorted({0, *listed, *objective_priorities}, reverse=True):
        fallback = negative_band if priority < 0 and negative_band else default_band
        bands[priority] = listed.get(priority) or fallback
    return bands


def _band(band: Field, plugins: _Plugins, draft: Draft) -> Json:
    ttl = band["defaultRequestTTL"]
    return {
        "maxRequests": _capacity(band["maxRequests"], DEFAULT_BAND_REQUESTS),
        "maxBytes": _capacity(band["maxBytes"], DEFAULT_BAND_BYTES),
        "maxRequestsPerFlow": _capacity(band["maxRequestsPerFlow"], None),
        "maxBytesPerFlow": _capacity(band["maxBytesPerFlow"], None),
        "defaultRequestTTL": _ttl(ttl) if ttl else None,
        **_policies(band, plugins, draft),
    }


def _policies(band: Field, plugins: _Plugins, draft: Draft) -> Json:
    return {
        "fairnessPolicy": _fairness_policy(plugins, band["fairnessPolicyRef"], draft),
        "orderingPolicy": _ordering_policy(plugins, band["orderingPolicyRef"]),
    }


def _fairness_policy(plugins: _Plugins, ref: Field, draft: Draft) -> Json:
    """Translate a fairness policy, and add any weights of its flows to the draft's tenants."""
    kind, parameters = plugins.find(ref, FAIRNESS)
    if kind in ("global-strict-fairness-policy", "round-robin-fairness-policy"):
        return policy_ref(kind.removesuffix("-fairness-policy"))
    ref.note_change(f"{kind} becomes virtual-token-count, which charges tokens as they are served")
    if kind == "program-aware-fairness":
        return policy_ref("virtual-token-count")
    default_weight = parameters["defaultFlowWeight"].number(1) or 1
    for tenant, weight in parameters["flowWeights"].entries():
        draft.tenant_weights[tenant] = weight.number() / default_weight
    return policy_ref(
        "virtual-token-count",
        costPerInputToken=parameters["costPerInputToken"].number(1),
        costPerOutputToken=parameters["costPerOutputToken"].number(2),
    )


def _ordering_policy(plugins: _Plugins, ref: Field) -> Json:
    kind, _ = plugins.find(ref, ORDERING)
    if kind == "fcfs-ordering-policy":
        return policy_ref("fcfs")
    ref.note_change("in Sluice a request's deadline is its TTFT target if it has one, else its TTL")
    return policy_ref("earliest-deadline-first")


def _capacity(field: Field, if_zero: object) -> object:
    """Return a queue's capacity as it is spelt, such as 10Gi, or `if_zero` for 0 or nothing."""
    amount = field.quantity(0)
    if not amount:
        return if_zero
    return amount if str(field.value).isdecimal() else field.value


def _ttl(field: Field) -> str:
    """Return a TTL as a config spells it. To EPP, 0 means no limit."""
    return format_duration(field.duration(DEFAULT_TTL) or math.inf)


def _ceilings(ref: Field, plugins: _Plugins, priorities: list[int]) -> dict[int, float | None]:
    """Return each band's ceiling under EPP's usage limit policy, or None for no ceiling.

    `priorities` are highest first. They include band 0, which EPP's source ranks like any other.
    """
    kind, parameters = plugins.find(ref, CEILINGS)
    # From 0 for the highest band to 1 for the lowest.
    ranks = [rank / (len(priorities) - 1 or 1) for rank in range(len(priorities))]
    if kind == "static-usage-limit-policy":
        ceilings = [parameters["threshold"].number(1)] * len(priorities)
    elif kind == "soft-reflective-ceiling-policy":
        ref.note_change("a band stops where EPP would begin to slow it")
        ceilings = [1 / (1 + rank) for rank in ranks]
    else:
        low = parameters["minCeiling"].number()
        high = parameters["maxCeiling"].number(1)
        parameters["shape"].one_of("linear")
        if parameters["domain"].one_of("rank", "value") == "value":
            span = priorities[0] - priorities[-1] or 1
            ranks = [(priorities[0] - priority) / span for priority in priorities]
        ref.note_change(
            "the ceilings are fixed, over the bands in these files and band 0, as EPP ranks"
        )
        ceilings = [high - (high - low) * rank for rank in ranks]
    if not all(MIN_CEILING <= ceiling <= 1 for ceiling in ceilings):
        ref.note_change(f"a ceiling in Sluice is from {MIN_CEILING} to 1")
    return {
        priority: round(max(ceiling, MIN_CEILING), 3) if ceiling < 1 else None
        for priority, ceiling in zip(priorities, ceilings, strict=True)
    }


def translate_pool(manifests: Manifests, draft: Draft, pool: str | None) -> None:
    """Add the objectives and aliases of the only InferencePool, or of the one named `pool`."""
    pool = _choose_pool(manifests, pool)
    draft.priorities = read_objectives(manifests, pool)
    rewrites = _resources_of_pool(manifests, "InferenceModelRewrite", pool)
    # The oldest rewrite wins. "~" sorts after any date, so one with no date comes last.
    for rewrite in sorted(rewrites, key=lambda r: r["metadata"]["creationTimestamp"].text("~")):
        for rule in rewrite["spec"]["rules"].items():
            _add_rewrite_rule(rule, draft)
    for model in _resources_of_pool(manifests, "InferenceModel", pool):
        _add_inference_model(model["spec"], draft)


def read_objectives(manifests: Manifests, pool: str | None) -> dict[str, int]:
    """Return the priority of each InferenceObjective of a pool, or of all if `pool` is None."""
    found: dict[str, int] = {}
    for objective in _resources_of_pool(manifests, "InferenceObjective", pool):
        priority = objective["spec"]["priority"].integer(0)
        if found.setdefault(name_of(objective), priority) != priority:
            objective.fail("another of this name has a different priority; choose with --pool")
    return found


def _choose_pool(manifests: Manifests, chosen: str | None) -> str | None:
    """Return the name of the pool to import, or None if no pool is given or chosen."""
    names = [name_of(pool) for pool in manifests["InferencePool"]]
    if len(set(names)) > 1 and not chosen:
        raise ConfigError(f"there are several pools, so choose one with --pool: {', '.join(names)}")
    if chosen and names and chosen not in names:
        raise ConfigError(f"--pool: there is no pool {chosen!r}; {suggest(chosen, names)}")
    for pool in manifests["InferencePool"]:
        pool["spec"].leave_out(
            "Sluice selects no pods: it launches engines, or is given --endpoint"
        )
    return chosen or next(iter(names), None)


def _resources_of_pool(manifests: Manifests, kind: str, pool: str | None) -> Iterator[Field]:
    """Yield a pool's resources of one kind, and leave out the rest. With no pool, yield all."""
    pool_resource = manifests.named("InferencePool", pool or "")
    pools_seen: set[str] = set()
    for resource in manifests[kind]:
        name_of(resource)  # requires a name, and marks it as read
        spec = resource["spec"]
        namespace = resource["metadata"]["namespace"].text("")
        refs = [ref for ref in (spec["poolRef"], *spec["poolRefs"].items()) if ref.take()]
        pools_named = {ref["name"].text() for ref in refs}
        selected = _selects(spec["poolSelector"], pool_resource)
        in_other_namespace = (
            pool_resource
            and namespace
            and pool_resource["metadata"]["namespace"].text(namespace) != namespace
        )
        if pool and (in_other_namespace or not (pool in pools_named or selected)):
            resource.leave_out(f"it is not for the pool {pool}")
            continue
        if not pool and pools_seen and pools_seen.isdisjoint(pools_named):
            spec.note_change(
                "it is for another pool than the last, but all apply; --pool chooses one"
            )
        pools_seen |= pools_named
        yield resource


def _selects(selector: Field, pool: Field | None) -> bool:
    """Return whether a label selector matches the pool. Any does, if the files lack the pool."""
    if not (selector.take() and pool):
        return bool(selector)
    labels = pool["metadata"]["labels"].labels()
    expressions = all(
        _expression_holds(each, labels) for each in selector["matchExpressions"].items()
    )
    return expressions and selector["matchLabels"].labels().items() <= labels.items()


def _expression_holds(expression: Field, labels: dict[str, str]) -> bool:
    """Return whether these labels satisfy one of a selector's `matchExpressions`."""
    value = labels.get(expression["key"].text())
    listed = value in [each.text() for each in expression["values"].items()]
    by_operator = {
        "In": listed,
        "NotIn": not listed,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }
    return by_operator[expression["operator"].one_of(*by_operator)]


def _add_inference_model(spec: Field, draft: Draft) -> None:
    """Translate an InferenceModel, the older resource that is an objective and a rewrite in one."""
    name = spec["modelName"].text()
    criticality = spec["criticality"]
    draft.priorities[name] = _PRIORITY_BY_CRITICALITY[criticality.one_of(*_PRIORITY_BY_CRITICALITY)]
    criticality.note_change(f"it is the objective {name}, which a request must name in a header")
    if spec["targetModels"].items():
        _add_aliases([name], spec["targetModels"], "name", draft)


def _add_rewrite_rule(rule: Field, draft: Draft) -> None:
    matches = [match["model"] for match in rule["matches"].items()]
    for match in matches:
        match["type"].one_of("Exact")
    if not matches:
        rule.leave_out("it matches every model, and Sluice answers only to names that it lists")
    else:
        names = [match["value"].text() for match in matches]
        _add_aliases(names, rule["targets"], "modelRewrite", draft)


def _add_aliases(names: list[str], targets: Field, key: str, draft: Draft) -> None:
    """Add an alias to `targets` for each name. `key` is the field of a target that names its model.

    If no target has a weight, they are even. If some have, the others get no requests.
    """
    if not targets.items():
        targets.fail("needs at least one target")
    default_weight = 0 if any(target["weight"] for target in targets.items()) else 1
    weighted = []
    for target in targets.items():
        served = target[key].text()
        models = draft.resolve(served, target)
        if not models:
            targets.leave_out(f"nothing here serves {served}; add it as a model or an adapter")
            return
        weighted.append((models, target["weight"].integer(default_weight)))
    for name in names:
        draft.add_alias(name, weighted, targets)
