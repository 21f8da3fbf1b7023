"""A version of a model's launch spec, known by a hash of what the user wrote."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from policies.registry import ALREADY_CHECKED
from serving.config.model import Model
from serving.config.role import Bundle, Device, Role

_ROUTING_KEYS = {"flow_control", "objectives", "token_weights"}
_ROLLOUT_KEYS = {"max_unavailable", "max_surge", "partition"}
# Resources are hashed as bundles: a default may be spelled out, or inherited by a worker.
_NOT_IN_THE_HASH = {"replicas", "autoscaling", "resources", "worker", *_ROLLOUT_KEYS}


@dataclass(frozen=True)
class Revision:
    written: dict[str, Any]
    device: Device
    lora: bool  # vLLM takes adapters only if it was started for them

    @classmethod
    def of(cls, spec: Model, device: Device, stable: Self | None = None) -> Self:
        """LoRA stays on once it has worked, so that removing the last adapter restarts nothing."""
        written = spec.model_dump(mode="json", exclude_unset=True, exclude=_ROUTING_KEYS)
        still_on = stable is not None and stable.lora and stable.spec.model == spec.model
        asked = any(role.engine_args.get("enable-lora") for role in spec.roles)
        return cls(written, device, "adapters" in spec.model_fields_set or asked or still_on)

    @cached_property
    def spec(self) -> Model:
        return Model.model_validate(self.written, context=ALREADY_CHECKED)

    @cached_property
    def roles(self) -> dict[str, Role]:
        return {role.name: role for role in self.spec.roles}

    @cached_property
    def bundles(self) -> dict[str, tuple[Bundle, ...]]:
        return {name: role.bundles(self.device) for name, role in self.roles.items()}

    @cached_property
    def role_hashes(self) -> dict[str, str]:
        return {name: _digest(self._launch_spec(role)) for name, role in self.roles.items()}

    @cached_property
    def hash(self) -> str:
        return _digest(self.role_hashes)

    @property
    def terms(self) -> object:
        """How it is to be rolled out."""
        by_role = [role.model_dump(include=_ROLLOUT_KEYS) for role in self.spec.roles]
        return self.spec.startup_timeout, self.spec.rollout_strategy, by_role

    def _launch_spec(self, role: Role) -> dict[str, Any]:
        """Defaults are left out, so that a key added by an upgrade changes no hash."""
        members = [True, False] if role.worker_replicas else [True]
        launch: dict[str, Any] = {
            "model": self.spec.model,
            "role": role.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_IN_THE_HASH),
            "worker": role.worker.model_dump(
                mode="json", exclude_defaults=True, exclude={"resources"}
            ),
            "bundles": [
                [float(bundle.cpus), float(bundle.gpus), dict(bundle.labels)]
                for bundle in self.bundles[role.name]
            ],
            "plugins": [
                [[p.name, p.config] for p in self.spec.plugins if p.scope.covers(role.name, entry)]
                for entry in members
            ],
        }
        if role.kind == "vllm":
            launch.update(device=self.device, lora=self.lora)
        return launch


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
