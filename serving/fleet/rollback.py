"""Builds the config that a rollback puts in force: an earlier one, or a model's last revision."""

from collections.abc import Collection
from typing import Any

from pydantic.alias_generators import to_camel

from serving.config.role import Role
from serving.plan.records import ModelState, Revision

Json = dict[str, Any]

SET_BY_DEPLOY = (
    *("state_dir", "shutdown_timeout", "routers"),
    *("gateways", "max_gateways", "gateway_node_labels"),
)
# What a model gets back. The last two are no part of a revision, but must agree with its roles.
_RESTORED_KEYS = ("model", "roles", "plugins", "sleep", "gangPolicy", "rolloutStrategy")
_COUNT_KEYS = {"replicas", "autoscaling"}


def returned_to(earlier: Json, live: Json, with_keys: Collection[str]) -> Json:
    """Return an earlier config with today's keys, and with what only a deploy may change.

    So going back revokes no key, and brings none back. A newer tenant that is among those
    `with_keys` stays, with its limits, and loses only the names of newer models.
    """
    args = _taking_from(live, earlier, ("auth", *map(to_camel, SET_BY_DEPLOY)))
    newer = {str(tenant["name"]): tenant for tenant in live.get("tenants") or ()}
    tenants = [
        _taking_from(newer.pop(str(tenant["name"]), {}), tenant, ("keys",))
        for tenant in earlier.get("tenants") or ()
    ]
    served = _names_served(earlier)
    for name, tenant in newer.items():
        if name in with_keys or tenant.get("keys"):
            listed = tenant.get("models")
            left = {"models": [each for each in listed if str(each) in served]} if listed else {}
            tenants.append(tenant | left)
    return args | {"tenants": tenants} if tenants else args


def _names_served(args: Json) -> set[str]:
    """Return the names of a config's models, adapters and aliases."""
    adapters = (each for model in args["models"] for each in model.get("adapters") or ())
    return {
        str(each["name"]) for each in (*args["models"], *adapters, *(args.get("aliases") or ()))
    }


def with_model_of(earlier: Json, live: Json, name: str) -> Json | None:
    """Return the live config with one model as it was, or None if there was no such model."""
    then, now = ({str(each["name"]): each for each in args["models"]} for args in (earlier, live))
    return live | {"models": [*(now | {name: then[name]}).values()]} if name in then else None


def rolled_back(written: Json, model: ModelState, revision: str) -> Json:
    """Return a model's config, as written, with the launch settings of an earlier revision."""
    old = model.revisions[revision]
    current = model.revisions[model.target]
    # Keep today's adapters, unless the base model or the LoRA setting differs.
    with_adapters = (old.spec.model, old.lora) != (current.spec.model, current.lora)
    keys = (*_RESTORED_KEYS, "adapters") if with_adapters else _RESTORED_KEYS
    restored = _taking_from(old.written, written, keys)
    if old.roles.keys() == current.roles.keys():
        return _with_counts_of(current, restored)
    return restored


def _with_counts_of(current: Revision, written: Json) -> Json:
    """Return a model's config with today's counts, so that going back undoes no scale-up."""
    roles = [
        {key: value for key, value in role.items() if key not in _COUNT_KEYS}
        | _written_counts(current.roles[role.get("name", "server")])
        for role in written.get("roles", [{}])
    ]
    return written | {"roles": roles, "gangPolicy": current.spec.gang_policy.model_dump()}


def _written_counts(role: Role) -> Json:
    return role.model_dump(
        mode="json", include=_COUNT_KEYS, exclude_unset=bool(role.autoscaling), exclude_none=True
    )


def _taking_from(source: Json, written: Json, keys: Collection[str]) -> Json:
    """Return a section of a config with these keys as `source` has them, or lacks them."""
    kept = {key: value for key, value in written.items() if key not in keys}
    return kept | {key: source[key] for key in keys if key in source}
