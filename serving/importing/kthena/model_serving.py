"""ModelServing: a model with the same groups, roles, gangs, rollout and recovery."""

from collections.abc import Iterator

from serving.config.rollout import BUDGET_KEYS
from serving.importing.draft import Draft, Json, without_empty
from serving.importing.fields import Field
from serving.importing.kthena.environment import Environment
from serving.importing.kthena.labels import role_names
from serving.importing.kthena.pod import Pod, read_pod
from serving.importing.kthena.vllm_command import Vllm
from serving.importing.manifests import Manifests, name_of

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
    return {"maxUnavailable": 1} | without_empty({key: limits[key].take() for key in BUDGET_KEYS})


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
