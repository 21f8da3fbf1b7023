"""The live config and every model's records: all that a new Fleet needs to carry on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from router.config.keys import KeyRecord
from serving.config.root import Config
from serving.plan.records import EngineProcessState, ModelState, Revision, RoleReplica

# The keeper outlives an upgrade. A new field with a default needs no new version; all else does.
FORMAT = 1


@dataclass
class FleetState:
    deploy: str  # which deploy `args` began from
    args: dict[str, Any]
    servings: dict[str, ModelState] = field(default_factory=dict)
    keys: KeyRecord = field(default_factory=KeyRecord.empty)
    version: int = FORMAT

    @staticmethod
    def decode(saved: bytes) -> "FleetState":
        if (version := msgspec.json.decode(saved)["version"]) > FORMAT:
            raise RuntimeError(
                f"the running engines' records have format version {version}, and this release "
                f"reads up to {FORMAT}; upgrade Sluice, or delete the app and deploy it again"
            )
        return msgspec.json.decode(saved, type=FleetState)

    def configure(self, args: dict[str, Any], config: Config, now: float) -> None:
        self.args = args
        launched = {model.name: model for model in config.models if not model.endpoints}
        device = config.resolve_device()
        for name, model in launched.items():
            serving = self.servings.get(name)
            stable = serving.revisions[serving.stable] if serving and serving.stable else None
            revision = Revision.of(model, device, stable)
            if serving:
                serving.retarget(revision, now)
            else:
                self.servings[name] = ModelState.of(name, revision)
        for name in self.servings.keys() - launched.keys():
            self.servings[name].removed = True

    def forget_removed(self) -> None:
        self.servings = {n: s for n, s in self.servings.items() if s.units or not s.removed}

    def units(self) -> Iterator[tuple[ModelState, RoleReplica]]:
        for serving in self.servings.values():
            for unit in serving.units.values():
                yield serving, unit

    def replicas(self) -> Iterator[tuple[ModelState, RoleReplica, EngineProcessState]]:
        for serving, unit in self.units():
            for replica in unit.replicas:
                yield serving, unit, replica
