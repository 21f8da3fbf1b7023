"""Translates Kthena's resources.

A ModelServing becomes a model, an AutoscalingPolicy becomes the `autoscaling` of a model or a role,
and a ModelRoute with its ModelServers becomes an alias.
"""

from collections.abc import Iterator
from typing import NamedTuple

from policies.settings import format_duration
from serving.config.role import ROLLING_UPDATE_KEYS
from serving.importing.argv import VllmSettings
from serving.importing.draft import Draft, Json, Targets, policy_ref, without_empty
from serving.importing.environment import Environment
from serving.importing.pod import Pod, read_pod
from serving.importing.secrets import Secrets
from serving.importing.source import Field, Manifests, name_of

# Kthena's own values.
LABEL_PREFIX = "modelserving.volcano.sh/"
MAX_ROLES = 4
DEFAULT_SCALE_DOWN_WINDOW = 300.0  # seconds

# By the name of a vLLM metric, the name that Sluice's target-metric policy has for it.
_METRICS = {
    "num_requests_waiting": "queued",  # Sluice keeps in its own queues what would wait in vLLM
    "num_requests_running": "running",
    "gpu_cache_usage_perc": "kv-usage",
    "kv_cache_usage_perc": "kv-usage",
}


def translate_model_servings(manifests: Manifests, draft: Draft) -> None:
    """Add a model for each ModelServing, and record the names that its engines served."""
    for model_serving in manifests["ModelServing"]:
        name = name_of(model_serving)
        if name in draft.models:
            model_serving["metadata"]["name"].fail("another ModelServing has this name")
        model, engines = _model(model_serving, manifests, Secrets())
        draft.models[name] = model
        served_names = [each for vllm in engines for each in vllm.served_names or [vllm.model]]
        for served in dict.fromkeys(served_names):
            targets = draft.served_names.setdefault(served, {})
            targets[name] = 1
            if len(targets) > 1:
                model_serving["spec"].note_change(
                    f"several serve {served}, so its requests are shared evenly"
                )


def _model(
    model_serving: Field, manifests: Manifests, secrets: Secrets
) -> tuple[Json, list[VllmSettings]]:
    """Return the config of a ModelServing's model, and the settings of each role that runs vLLM."""
    spec = model_serving["spec"]
    template = spec["template"]
    if not 0 < len(template["roles"].items()) <= MAX_ROLES:
        template["roles"].fail(f"needs 1 to {MAX_ROLES} roles")
    names = _role_names(model_serving, manifests)
    strategy = spec["rolloutStrategy"]
    rollout_type = strategy["type"].one_of("ServingGroupRollingUpdate", "RoleRollingUpdate")
    rolls_by_role = rollout_type == "RoleRollingUpdate"

    roles = [
        _role(role, names, rolls_by_role, manifests, secrets) for role in template["roles"].items()
    ]
    engines = [vllm for _, vllm in roles if vllm]
    if len({vllm.model for vllm in engines}) > 1:
        template["roles"].fail("serve different models; give each a ModelServing of its own")
    adapters = {name: source for vllm in engines for name, source in vllm.adapters.items()}
    gang = {
        names.get(role, role): count.integer()
        for role, count in template["gangPolicy"]["minRoleReplicas"].entries()
    }
    recovery = spec["recoveryPolicy"].one_of("RoleRecreate", "ServingGroupRecreate", "None")
    model = {
        "name": name_of(model_serving),
        "model": engines[0].model if engines else None,
        "adapters": [{"name": name, "source": source} for name, source in adapters.items()],
        "replicas": spec["replicas"].integer(1),
        "recoveryPolicy": recovery if recovery != "RoleRecreate" else None,
        "restartGracePeriodSeconds": template["restartGracePeriodSeconds"].integer(0) or None,
        "rolloutStrategy": _rollout_strategy(strategy, rolls_by_role),
        "gangPolicy": without_empty({"minRoleReplicas": gang}),
        "networkTopology": dict(_topology(template["networkTopology"])),
        "plugins": [
            p for each in spec["plugins"].items() if (p := _plugin(each, names, manifests, secrets))
        ],
        "roles": [role for role, _ in roles],
    }
    return without_empty(model), engines


def _role(
    role: Field, names: dict[str, str], rolls_by_role: bool, manifests: Manifests, secrets: Secrets
) -> tuple[Json, VllmSettings | None]:
    """Return the config of a role, and its vLLM settings if it runs vLLM."""
    entry = read_pod(role["entryTemplate"], manifests, secrets)
    settings: Json = {"name": names[role["name"].text()], "replicas": role["replicas"].integer(1)}
    if workers := role["workerReplicas"].integer(0):
        settings["workerReplicas"] = workers
    if entry.vllm:
        settings["engineArgs"] = entry.vllm.args
    elif entry.command:
        settings["command"] = entry.command
        entry.command_field.note_change(
            "it is not vLLM: it runs on the node as written, and must listen on {port}"
        )
    else:
        settings["engine"] = "simulated"
        role["entryTemplate"].note_change(
            "its image is a placeholder and serves no model, so a simulated engine stands in"
        )
    settings |= {"resources": entry.resources, "env": entry.env}
    if workers:
        settings["worker"] = _worker(role["workerTemplate"], entry, manifests, secrets)
    else:
        role["workerTemplate"].leave_out("workerReplicas is 0")
    if rolls_by_role:
        settings |= _rolling_update(role)
    return without_empty(settings), entry.vllm


def _worker(template: Field, entry: Pod, manifests: Manifests, secrets: Secrets) -> Json:
    """Return a role's `worker` section, with only what differs from the entry."""
    worker = read_pod(template, manifests, secrets, entry)
    if not entry.command:
        worker.command_field.leave_out(
            "Sluice starts a worker with its entry's flags, and joins the two"
        )
    if inherited := sorted(entry.env.keys() - worker.env.keys()):
        template.note_change(f"a worker also gets its entry's {', '.join(inherited)}")
    # A worker that asks for no GPU would otherwise inherit its entry's.
    resources = ({"gpus": 0} if entry.resources.get("gpus") else {}) | worker.resources
    differing = {
        "command": worker.command if entry.command and worker.command != entry.command else None,
        "resources": {key: n for key, n in resources.items() if entry.resources.get(key) != n},
        "env": {key: value for key, value in worker.env.items() if entry.env.get(key) != value},
    }
    return without_empty(differing)


def _rollout_strategy(strategy: Field, rolls_by_role: bool) -> Json:
    if not rolls_by_role:
        limits = _rolling_update(strategy["rollingUpdateConfiguration"])
        return {"rollingUpdateConfiguration": limits}
    strategy["type"].note_change("Sluice rolls one group at a time, where Kthena rolls all at once")
    return {"type": "RoleRollingUpdate"}


def _rolling_update(limits: Field) -> Json:
    """Return a rollout's limits. Kthena's default is written out, as Sluice's would surge first."""
    return {"maxUnavailable": 1} | without_empty(
        {key: limits[key].take() for key in ROLLING_UPDATE_KEYS}
    )


def _topology(section: Field) -> Iterator[tuple[str, Json]]:
    """Yield each key of `networkTopology` that can be translated, with its config."""
    for key in ("groupPolicy", "rolePolicy"):
        if tier := section[key]["highestTierName"]:
            tier.note_change("it now names a label of Ray's nodes, which you must give them")
            mode = section[key]["mode"].one_of("hard", "soft")
            yield key, {"highestTierName": tier.text(), "mode": mode}
        else:
            section[key].leave_out("Ray has no numbered tiers; give highestTierName a node label")


def _plugin(
    plugin: Field, names: dict[str, str], manifests: Manifests, secrets: Secrets
) -> Json | None:
    """Return the config of Sluice's counterpart to a Kthena plugin, or None if there is none."""
    name = plugin["name"].text()
    config = plugin["config"]
    scope = plugin["scope"]
    if name not in ("demo-pod-tweaks", "lws-standard-labels"):
        plugin.leave_out(f"Sluice has no plugin {name}; you can write one")
        return None
    plugin["type"].one_of("BuiltIn")
    if name == "demo-pod-tweaks":
        config["runtimeClassName"].leave_out("engines are processes on Ray's nodes, not pods")
        env = Environment(config["env"], [], manifests, secrets).settings()
        if labels := _labels(config["annotations"], secrets):
            config["annotations"].note_change("they become the replica's labels, shown in status")
        settings: Json = {
            "name": "replica-tweaks",
            "config": without_empty({"env": env, "labels": labels}),
        }
    else:
        plugin["name"].note_change("it becomes replica-labels, whose labels show in status")
        settings = {"name": "replica-labels"}
    roles = [names.get(role.text(), role.text()) for role in scope["roles"].items()]
    target = scope["target"].one_of("All", "Entry", "Worker")
    narrowed = without_empty({"roles": roles, "target": target if target != "All" else None})
    return without_empty(settings | {"scope": narrowed})


def _labels(annotations: Field, secrets: Secrets) -> dict[str, str]:
    """Return a pod's annotations as labels, less any that holds a secret."""
    labels = {}
    for name, field in annotations.entries():
        secrets.note_variable(name, value := field.text())
        if secrets.is_secret(value):
            field.leave_out("it has a secret in it")
        else:
            labels[name] = value
    return labels


def _selected_roles(model_serving: Field, selector: dict[str, str]) -> list[str]:
    """Return the names of the roles whose entry pods a label selector would match."""
    selected = []
    for role in model_serving["spec"]["template"]["roles"].items():
        name = role["name"].text()
        labels = {
            f"{LABEL_PREFIX}name": name_of(model_serving),
            f"{LABEL_PREFIX}role": name,
            f"{LABEL_PREFIX}entry": "true",
        }
        for key, label in role["entryTemplate"]["metadata"]["labels"].entries():
            labels[key] = str(label.value)
        if selector.items() <= labels.items():
            selected.append(name)
    return selected


def _role_names(model_serving: Field, manifests: Manifests) -> dict[str, str]:
    """Map each role's name in Kthena to its name in Sluice.

    Kthena picks the prefill and decode roles by a ModelServer's labels. Sluice goes by their names.
    """
    names = {name: name for name in _selected_roles(model_serving, {})}
    for server in manifests["ModelServer"]:
        selector = server["spec"]["workloadSelector"]
        for stage in ("prefill", "decode"):
            if labels := selector["pdGroup"][f"{stage}Labels"]:
                roles = _selected_roles(
                    model_serving, selector["matchLabels"].labels() | labels.labels()
                )
                if len(roles) == 1 and roles != [stage]:
                    names[roles[0]] = stage
                    labels.note_change(f"the role {roles[0]} is renamed {stage}")
    return names


class _ScalingTarget(NamedTuple):
    """A ModelServing, or one role of it, that an AutoscalingPolicy scales."""

    limits: Field  # holds `minReplicas` and `maxReplicas`
    reference: Field  # holds `targetRef`
    role: str  # empty for the whole ModelServing


def translate_autoscaling(manifests: Manifests, draft: Draft) -> None:
    """Add `autoscaling` to each model or role that an AutoscalingPolicy targets.

    A policy names its targets itself or, in older files, through an AutoscalingPolicyBinding.
    """
    for policy in manifests["AutoscalingPolicy"]:
        bindings = [binding["spec"] for binding in manifests["AutoscalingPolicyBinding"]]
        bound = [spec for spec in bindings if spec["policyRef"]["name"].text() == name_of(policy)]
        targets = [target for spec in (policy["spec"], *bound) for target in _scaling_targets(spec)]
        if not targets:
            policy.leave_out("it has no target in these files")
        for target in targets:
            if scaled := _config_of(target, manifests, draft):
                _add_autoscaling(scaled, target, policy["spec"])
            else:
                target.limits.leave_out("its target is not a ModelServing or a role in these files")


def _scaling_targets(spec: Field) -> Iterator[_ScalingTarget]:
    """Yield the targets in the spec of a policy or a binding, in any of Kthena's three forms."""
    heterogeneous = spec["heterogeneousTarget"]
    if heterogeneous:
        heterogeneous.note_change(
            "each model scales on its own load; none is preferred for its cost"
        )
    for limits in (spec["homogeneousTarget"], *heterogeneous["params"].items()):
        if limits:
            reference = limits["target"]
            yield _ScalingTarget(limits, reference, reference["subTargets"]["name"].text(""))
    disaggregated = spec["disaggregatedTarget"]
    roles = disaggregated["roles"]
    if isinstance(roles.value, list):
        for limits in roles.items():
            yield _ScalingTarget(limits, disaggregated, limits["name"].text())
    else:
        for name, limits in roles.entries():
            yield _ScalingTarget(limits, disaggregated, name)


def _config_of(target: _ScalingTarget, manifests: Manifests, draft: Draft) -> Json | None:
    """Return the draft's model or role for a target, or None if the files do not have it."""
    reference = target.reference
    reference["targetRef"].take()
    reference["subTargets"].take()
    model_serving = manifests.named("ModelServing", reference["targetRef"]["name"].text())
    if not model_serving:
        return None
    model = draft.models[name_of(model_serving)]
    if not target.role:
        return model
    name = _role_names(model_serving, manifests).get(target.role)
    return next((role for role in model["roles"] if role["name"] == name), None)


def _add_autoscaling(scaled: Json, target: _ScalingTarget, spec: Field) -> None:
    """Give the config of a model or a role an `autoscaling` section, from a policy's spec."""
    limits = target.limits
    least = limits["minReplicas"].integer(0)
    most = limits["maxReplicas"].integer()
    if "autoscaling" in scaled:
        limits.fail("another policy scales the same target")
    behavior = spec["behavior"]
    down_delay = behavior["scaleDown"]["stabilizationWindow"].duration(DEFAULT_SCALE_DOWN_WINDOW)
    settings: Json = {
        "minReplicas": least,
        "maxReplicas": most,
        "scaleDownDelay": format_duration(down_delay),
    }
    written_metrics = limits["metrics"] or spec["metrics"]
    sources = limits["metricSources"] or target.reference["metricSources"]
    if metrics := list(_metrics(written_metrics, sources)):
        parameters: Json = {"metrics": metrics}
        parameters["tolerancePercent"] = spec["tolerancePercent"].integer(10)
        if up_delay := behavior["scaleUp"]["stablePolicy"]["stabilizationWindow"].duration(0):
            parameters["scaleUpDelay"] = format_duration(up_delay)
        settings["scalingPolicy"] = policy_ref("target-metric", **parameters)
    else:
        spec["tolerancePercent"].leave_out("the default policy has its own")
        written_metrics.note_change(
            "with no metric left, Sluice scales on the work that is offered"
        )
    if not least <= scaled["replicas"] <= most:
        del scaled["replicas"]
        limits.note_change("replicas is outside these limits, so it starts at minReplicas")
    scaled["autoscaling"] = settings


def _metrics(metrics: Field, sources: Field) -> Iterator[Json]:
    """Yield each metric that the target-metric policy has, and leave out the others."""
    for metric in metrics.items():
        written = (metric["name"] or metric["metricName"]).text()
        name = sources[written]["pod"]["name"].text(written)
        sources[written].leave_out("the router has these figures itself")
        if ours := _METRICS.get(name.rpartition(":")[2]):
            metric.note_change(
                f"it becomes {ours}, a mean over 30 s, with a target for each role replica"
            )
            yield {"name": ours, "targetValue": metric["targetValue"].amount()}
        else:
            metric.leave_out(f"Sluice cannot scale on {name}")


def translate_routes(manifests: Manifests, draft: Draft) -> None:
    """Add an alias for each rule of a ModelRoute that goes by the model's name alone."""
    for route in manifests["ModelRoute"]:
        name_of(route)  # marks the name as read
        spec = route["spec"]
        for adapter in spec["loraAdapters"].items():
            if not draft.resolve(adapter.text(), adapter):
                adapter.leave_out("no engine here loads it; add it to the model's adapters")
        for rule in spec["rules"].items():
            _add_route_rule(rule, spec["modelName"].text(""), manifests, draft)


def _add_route_rule(rule: Field, route_model: str, manifests: Manifests, draft: Draft) -> None:
    match = rule["modelMatch"]
    rule["name"].take()
    if match["headers"] or match["uri"]:
        rule.leave_out("Sluice routes by the model's name alone, not by headers or the path")
        return
    name = match["body"]["model"].text(route_model)
    if not name:
        rule.leave_out("an adapter's requests go to the model that has it")
        return
    weighted = []
    for target in rule["targetModels"].items():
        server = manifests.named("ModelServer", target["modelServerName"].text(""))
        models = _models_of(server, manifests, draft) if server else {}
        if not models:
            rule.leave_out(
                "a target of it is not a ModelServer that selects a model in these files"
            )
            return
        weighted.append((models, target["weight"].integer(100)))
    if not any(weight for _, weight in weighted):
        rule["targetModels"].fail("needs a target with a weight above 0")
    draft.add_alias(name, weighted, rule)


def _models_of(server: Field, manifests: Manifests, draft: Draft) -> Targets:
    """Return the models, or the adapter, that a ModelServer sends requests to."""
    spec = server["spec"]
    selector = spec["workloadSelector"]
    labels = selector["matchLabels"].labels()
    served = spec["model"].text("")
    spec["inferenceEngine"].take()
    spec["kvConnector"].leave_out("Sluice always uses vLLM's kv_transfer_params, as NIXL does")
    group_key = selector["pdGroup"]["groupKey"]
    usual_key = f"{LABEL_PREFIX}group-name"
    if group_key.text(usual_key) != usual_key:
        group_key.leave_out("prefill and decode pair up within a group")
    selected = [each for each in manifests["ModelServing"] if _selected_roles(each, labels)]
    if served in draft.adapters():
        return {served: 1}
    if selected:
        return dict.fromkeys(map(name_of, selected), 1)
    selector.leave_out("it selects no ModelServing in these files, so the model's name decides")
    return draft.resolve(served, spec["model"]) if served else {}
