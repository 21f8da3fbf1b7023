"""Kthena: ModelServing, its autoscaling and its routes."""

from collections.abc import Iterator

from policies.settings import format_duration
from serving.config.role import ROLLING_UPDATE_KEYS
from serving.importing.pod import Environment, Pod, Vllm, read_pod
from serving.importing.source import Draft, Field, Json, Manifests, name_of, policy, without_empty

# MERGED labels:
# MERGED Which roles a ModelServer's selectors would find.


PREFIX = "modelserving.volcano.sh/"


def selected_roles(serving: Field, selector: dict[str, str]) -> list[str]:
    found = []
    for role in serving["spec"]["template"]["roles"].items():
        own = {"name": name_of(serving), "role": role["name"].text(), "entry": "true"}
        written = role["entryTemplate"]["metadata"]["labels"].entries()
        labels = {PREFIX + key: value for key, value in own.items()}
        if selector.items() <= (labels | {key: str(v.value) for key, v in written}).items():
            found.append(own["role"])
    return found


def role_names(serving: Field, manifests: Manifests) -> dict[str, str]:
    """Each role's name in Sluice, where only `prefill` and `decode` split a request."""
    names = {name: name for name in selected_roles(serving, {})}
    for server in manifests["ModelServer"]:
        selector = server["spec"]["workloadSelector"]
        for stage in ("prefill", "decode"):
            if labels := selector["pdGroup"][f"{stage}Labels"]:
                roles = selected_roles(serving, selector["matchLabels"].labels() | labels.labels())
                if len(roles) == 1 and roles != [stage]:
                    names[roles[0]] = stage
                    labels.change(f"the role {roles[0]} is renamed {stage}")
    return names


# MERGED model_serving:
# MERGED ModelServing: a model with the same groups, roles, gangs, rollout and recovery.


MOST_ROLES = 4


def translate_model_servings(manifests: Manifests, draft: Draft) -> None:
    for serving in manifests["ModelServing"]:
        if (name := name_of(serving)) in draft.models:
            serving["metadata"]["name"].fail("another ModelServing has this name")
        draft.models[name], engines = _model(serving, manifests)
        for served in dict.fromkeys(
            n for each in engines for n in each.served_names or [each.model]
        ):
            targets = draft.served_as.setdefault(served, {})
            targets[name] = 1
            if len(targets) > 1:
                serving["spec"].change(f"several serve {served}, so its requests are shared evenly")


def _model(serving: Field, manifests: Manifests) -> tuple[Json, list[Vllm]]:
    spec, template = serving["spec"], serving["spec"]["template"]
    if not 0 < len(template["roles"].items()) <= MOST_ROLES:
        template["roles"].fail(f"needs 1 to {MOST_ROLES} roles")
    names, strategy = role_names(serving, manifests), spec["rolloutStrategy"]
    by_role = strategy["type"].one_of("ServingGroupRollingUpdate", "RoleRollingUpdate")[0] == "R"
    read = [_role(role, names, by_role, manifests) for role in template["roles"].items()]
    engines = [vllm for _, vllm in read if vllm]
    if len({vllm.model for vllm in engines}) > 1:
        template["roles"].fail("serve different models; give each a ModelServing of its own")
    adapters = {name: source for vllm in engines for name, source in vllm.adapters.items()}
    gang = template["gangPolicy"]["minRoleReplicas"].entries()
    least = {names.get(role, role): count.integer() for role, count in gang}
    recovery = spec["recoveryPolicy"].one_of("RoleRecreate", "ServingGroupRecreate", "None")
    rollout: Json = {"type": "RoleRollingUpdate"}
    if not by_role:
        rollout = {"rollingUpdateConfiguration": _budget(strategy["rollingUpdateConfiguration"])}
    else:
        strategy["type"].change("Sluice rolls one group at a time, where Kthena rolls all at once")
    model = {
        "name": name_of(serving),
        "model": engines[0].model if engines else None,
        "adapters": [{"name": name, "source": source} for name, source in adapters.items()],
        "replicas": spec["replicas"].integer(1),
        "recoveryPolicy": recovery if recovery != "RoleRecreate" else None,
        "restartGracePeriodSeconds": template["restartGracePeriodSeconds"].integer(0) or None,
        "rolloutStrategy": rollout,
        "gangPolicy": without_empty({"minRoleReplicas": least}),
        "networkTopology": dict(_topology(template["networkTopology"])),
        "plugins": [p for each in spec["plugins"].items() for p in _plugin(each, names, manifests)],
        "roles": [role for role, _ in read],
    }
    return without_empty(model), engines


def _role(
    role: Field, names: dict[str, str], by_role: bool, manifests: Manifests
) -> tuple[Json, Vllm | None]:
    entry, command = read_pod(role["entryTemplate"], manifests, is_entry=True)
    settings: Json = {"name": names[role["name"].text()], "replicas": role["replicas"].integer(1)}
    if workers := role["workerReplicas"].integer(0):
        settings["workerReplicas"] = workers
    if entry.vllm:
        settings["engineArgs"] = entry.vllm.args
    elif entry.command:
        settings["command"] = entry.command
        command.change("it is not vLLM: it runs on the node as written, and must listen on {port}")
    else:
        settings["engine"] = "simulated"
        role["entryTemplate"].change(
            "its image runs no engine that Sluice knows, so a simulated one stands in"
        )
    settings |= {"resources": entry.resources, "env": entry.env}
    if workers:
        settings["worker"] = _worker(role["workerTemplate"], entry, manifests)
    else:
        role["workerTemplate"].leave("workerReplicas is 0")
    return without_empty(settings | (_budget(role) if by_role else {})), entry.vllm


def _worker(template: Field, entry: Pod, manifests: Manifests) -> Json:
    """Only where it differs from the entry."""
    worker, command = read_pod(template, manifests, is_entry=False)
    if not entry.command:
        command.leave("Sluice starts a worker with its entry's flags, and joins the two")
    if inherited := sorted(entry.env.keys() - worker.env.keys()):
        template.change(f"a worker also gets its entry's {', '.join(inherited)}")
    resources = ({"gpus": 0} if entry.resources.get("gpus") else {}) | worker.resources
    differing = {
        "command": worker.command if entry.command and worker.command != entry.command else None,
        "resources": {key: n for key, n in resources.items() if entry.resources.get(key) != n},
        "env": {key: value for key, value in worker.env.items() if entry.env.get(key) != value},
    }
    return without_empty(differing)


def _budget(limits: Field) -> Json:
    """With nothing written Sluice would surge first, so Kthena's default is written out."""
    return {"maxUnavailable": 1} | without_empty(
        {key: limits[key].take() for key in ROLLING_UPDATE_KEYS}
    )


def _topology(section: Field) -> Iterator[tuple[str, Json]]:
    for key in ("groupPolicy", "rolePolicy"):
        if tier := section[key]["highestTierName"]:
            tier.change("it now names a label of Ray's nodes, which you must give them")
            mode = section[key]["mode"].one_of("hard", "soft")
            yield key, {"highestTierName": tier.text(), "mode": mode}
        else:
            section[key].leave("Ray has no numbered tiers; give highestTierName a node label")


def _plugin(plugin: Field, names: dict[str, str], manifests: Manifests) -> Iterator[Json]:
    name, config, scope = plugin["name"].text(), plugin["config"], plugin["scope"]
    if name not in ("demo-pod-tweaks", "lws-standard-labels"):
        plugin.leave(f"Sluice has no plugin {name}; you can write one")
        return
    plugin["type"].one_of("BuiltIn")
    settings: Json = {"name": "replica-labels"}
    if name == "demo-pod-tweaks":
        config["runtimeClassName"].leave("engines are processes on Ray's nodes, not pods")
        env = Environment(config["env"], [], manifests).settings
        if labels := config["annotations"].labels():
            config["annotations"].change("they become the replica's labels, shown in status")
        settings = {
            "name": "replica-tweaks",
            "config": without_empty({"env": env, "labels": labels}),
        }
    else:
        plugin["name"].change("it becomes replica-labels, whose labels show in status")
    roles = [names.get(role.text(), role.text()) for role in scope["roles"].items()]
    target = scope["target"].one_of("All", "Entry", "Worker")
    narrowed = without_empty({"roles": roles, "target": target if target != "All" else None})
    yield without_empty(settings | {"scope": narrowed})


# MERGED routes:
# MERGED ModelRoute and ModelServer: aliases.


def translate_routes(manifests: Manifests, draft: Draft) -> None:
    for route in manifests["ModelRoute"]:
        name_of(route)
        spec = route["spec"]
        for adapter in spec["loraAdapters"].items():
            if not draft.resolve(adapter.text(), adapter):
                adapter.leave("no engine here loads it; add it to the model's adapters")
        for rule in spec["rules"].items():
            _add_rule(rule, spec["modelName"].text(""), manifests, draft)


def _add_rule(rule: Field, name: str, manifests: Manifests, draft: Draft) -> None:
    match = rule["modelMatch"]
    rule["name"].take()
    if match["headers"] or match["uri"]:
        return rule.leave("Sluice routes by the model's name alone, not by headers or the path")
    if not (name := match["body"]["model"].text(name)):
        return rule.leave("an adapter's requests go to the model that has it")
    targets = []
    for target in rule["targetModels"].items():
        server = manifests.named("ModelServer", target["modelServerName"].text(""))
        if not (models := _models_of(server, manifests, draft) if server else {}):
            return rule.leave(
                "a target of it is not a ModelServer that selects a model in these files"
            )
        targets.append((models, target["weight"].integer(100)))
    if not any(weight for _, weight in targets):
        rule["targetModels"].fail("needs a target with a weight above 0")
    return draft.add_alias(name, targets, rule)


def _models_of(server: Field, manifests: Manifests, draft: Draft) -> dict[str, int]:
    spec, selector = server["spec"], server["spec"]["workloadSelector"]
    labels, served = selector["matchLabels"].labels(), spec["model"].text("")
    spec["inferenceEngine"].take()
    spec["kvConnector"].leave("Sluice always uses vLLM's kv_transfer_params, as NIXL does")
    if selector["pdGroup"]["groupKey"].text(f"{PREFIX}group-name") != f"{PREFIX}group-name":
        selector["pdGroup"]["groupKey"].leave("prefill and decode pair up within a group")
    servings = [each for each in manifests["ModelServing"] if selected_roles(each, labels)]
    if served in draft.adapters():
        return {served: 1}
    if servings:
        return dict.fromkeys(map(name_of, servings), 1)
    selector.leave("it selects no ModelServing in these files, so the model's name decides")
    return draft.resolve(served, spec["model"]) if served else {}


# MERGED scaling:
# MERGED AutoscalingPolicy, with its target in it or in an older AutoscalingPolicyBinding.


STABILIZATION = 300.0

_METRICS = {
    "num_requests_waiting": "queued",  # Sluice keeps in its own queues what would wait in vLLM
    "num_requests_running": "running",
    "gpu_cache_usage_perc": "kv-usage",
    "kv_cache_usage_perc": "kv-usage",
}


def translate_autoscaling(manifests: Manifests, draft: Draft) -> None:
    for each in manifests["AutoscalingPolicy"]:
        bindings = [binding["spec"] for binding in manifests["AutoscalingPolicyBinding"]]
        bound = [spec for spec in bindings if spec["policyRef"]["name"].text() == name_of(each)]
        targets = [target for spec in (each["spec"], *bound) for target in _targets(spec)]
        if not targets:
            each.leave("it has no target in these files")
        for limits, target, role in targets:
            if scaled := _find(target, role, manifests, draft):
                _scale(scaled, limits, target, each["spec"])
            else:
                limits.leave("its target is not a ModelServing or a role in these files")


def _targets(spec: Field) -> Iterator[tuple[Field, Field, str]]:
    """Each one's limits, where its `targetRef` is, and its role if it is one."""
    several, split = spec["heterogeneousTarget"], spec["disaggregatedTarget"]
    if several:
        several.change("each model scales on its own load; none is preferred for its cost")
    for limits in filter(None, (spec["homogeneousTarget"], *several["params"].items())):
        yield limits, limits["target"], limits["target"]["subTargets"]["name"].text("")
    roles = split["roles"]
    if isinstance(roles.value, list):
        yield from ((role, split, role["name"].text()) for role in roles.items())
    else:
        yield from ((role, split, name) for name, role in roles.entries())


def _find(target: Field, role: str, manifests: Manifests, draft: Draft) -> Json | None:
    target["targetRef"].take(), target["subTargets"].take()
    if not (serving := manifests.named("ModelServing", target["targetRef"]["name"].text())):
        return None
    model, name = draft.models[name_of(serving)], role_names(serving, manifests).get(role)
    return next((each for each in model["roles"] if each["name"] == name), None) if role else model


def _scale(scaled: Json, limits: Field, target: Field, spec: Field) -> None:
    least, most = limits["minReplicas"].integer(0), limits["maxReplicas"].integer()
    if "autoscaling" in scaled:
        limits.fail("another policy scales the same target")
    delay = spec["behavior"]["scaleDown"]["stabilizationWindow"].duration(STABILIZATION)
    settings: Json = {"minReplicas": least, "maxReplicas": most}
    settings["scaleDownDelay"] = format_duration(delay)
    written = limits["metrics"] or spec["metrics"]
    sources = limits["metricSources"] or target["metricSources"]
    if metrics := list(_metrics(written, sources)):
        parameters: Json = {"metrics": metrics}
        parameters["tolerancePercent"] = spec["tolerancePercent"].integer(10)
        if wait := spec["behavior"]["scaleUp"]["stablePolicy"]["stabilizationWindow"].duration(0):
            parameters["scaleUpDelay"] = format_duration(wait)
        settings["scalingPolicy"] = policy("target-metric", **parameters)
    else:
        spec["tolerancePercent"].leave("the default policy has its own")
        written.change("with no metric left, Sluice scales on the work that is offered")
    if not least <= scaled["replicas"] <= most:
        del scaled["replicas"]
        limits.change("replicas is outside these limits, so it starts at minReplicas")
    scaled["autoscaling"] = settings


def _metrics(metrics: Field, sources: Field) -> Iterator[Json]:
    for metric in metrics.items():
        written = (metric["name"] or metric["metricName"]).text()
        name = sources[written]["pod"]["name"].text(written)
        sources[written].leave("the router has these figures itself")
        if ours := _METRICS.get(name.rpartition(":")[2]):
            metric.change(
                f"it becomes {ours}, a mean over 30 s, with a target for each role replica"
            )
            yield {"name": ours, "targetValue": metric["targetValue"].amount()}
        else:
            metric.leave(f"Sluice cannot scale on {name}")
