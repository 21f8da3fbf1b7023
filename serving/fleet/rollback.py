"""A model's config with the launch settings of an earlier revision."""

from typing import Any

from serving.config.role import Role
from serving.plan.records import ModelState
from serving.plan.revision import Revision

# The last two are no part of a revision, but must agree with the roles that are.
_RESTORED = ("model", "roles", "plugins", "gangPolicy", "rolloutStrategy")
_COUNTS = {"replicas", "autoscaling"}


def rolled_back(written: dict[str, Any], serving: ModelState, revision: str) -> dict[str, Any]:
    old, new = serving.revisions[revision], serving.revisions[serving.target]
    # Adapters change on their own, unless they belong to another base model or turned LoRA on.
    tied = (old.spec.model, old.lora) != (new.spec.model, new.lora)
    keys = (*_RESTORED, "adapters") if tied else _RESTORED
    kept = {key: value for key, value in written.items() if key not in keys}
    restored = kept | {key: old.written[key] for key in keys if key in old.written}
    return _with_counts_of(new, restored) if old.roles.keys() == new.roles.keys() else restored


def _with_counts_of(current: Revision, written: dict[str, Any]) -> dict[str, Any]:
    """Going back must not undo a scale-up."""
    roles = [
        {key: value for key, value in role.items() if key not in _COUNTS}
        | _counts(current.roles[role.get("name", "server")])
        for role in written.get("roles", [{}])
    ]
    return written | {"roles": roles, "gangPolicy": current.spec.gang_policy.model_dump()}


def _counts(role: Role) -> dict[str, Any]:
    return role.model_dump(
        mode="json", include=_COUNTS, exclude_unset=bool(role.autoscaling), exclude_none=True
    )
