"""A model's config with the launch settings of an earlier revision."""

from typing import Any

from serving.plan.records import Serving

# The last two are no part of a revision, but must agree with the roles that are.
_RESTORED = ("model", "roles", "plugins", "gangPolicy", "rolloutStrategy")


def rolled_back(written: dict[str, Any], serving: Serving, revision: str) -> dict[str, Any]:
    old, new = serving.revisions[revision], serving.revisions[serving.target]
    # Adapters change on their own, unless they belong to another base model or turned LoRA on.
    tied = (old.spec.model, old.lora) != (new.spec.model, new.lora)
    keys = (*_RESTORED, "adapters") if tied else _RESTORED
    kept = {key: value for key, value in written.items() if key not in keys}
    return kept | {key: old.written[key] for key in keys if key in old.written}
