"""The live config and every model's records: all that a new Fleet needs to carry on."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from router.config.keys import KeyRecord
from serving.config.root import Config
from serving.plan.records import EngineProcessState, ModelState, Revision, RoleReplica

# The keeper outlives an upgrade. A new field with a default needs no new version. Any other change
# needs one, with a step up from the last and a new sample in `tests/stored/`.
FORMAT_VERSION = 1


@dataclass
class FleetState:
    """The Fleet's whole state, which the keeper holds as JSON. No field may be renamed."""

    deploy: str  # the id of the deploy that `args` began from
    args: dict[str, Any]  # the live config, as the user wrote it
    servings: dict[str, ModelState] = field(default_factory=dict)  # each launched model, by name
    keys: KeyRecord = field(default_factory=KeyRecord.empty)
    version: int = FORMAT_VERSION

    @staticmethod
    def decode(saved: bytes) -> "FleetState":
        """Read a saved state, or raise if a newer release has written it in a newer format."""
        version = msgspec.json.decode(saved)["version"]
        if version > FORMAT_VERSION:
            raise RuntimeError(
                f"the running engines' records have format version {version}, and this release "
                f"reads up to {FORMAT_VERSION}; upgrade Sluice, or delete the app and deploy it "
                "again"
            )
        return msgspec.json.decode(saved, type=FleetState)

    @property
    def models(self) -> Collection[ModelState]:
        """The models whose engines Sluice launches, including removed ones that still drain."""
        return self.servings.values()

    def configure(self, args: dict[str, Any], config: Config, now: float) -> None:
        """Make a config the live one. It sets each model's target, and touches no replica."""
        self.args = args
        launched = {spec.name: spec for spec in config.models if not spec.endpoints}
        device = config.resolve_device()
        for name, spec in launched.items():
            if model := self.servings.get(name):
                stable = model.revisions[model.stable] if model.stable else None
                model.retarget(Revision.of(spec, device, stable), now)
            else:
                self.servings[name] = ModelState.of(name, Revision.of(spec, device))
        for name in self.servings.keys() - launched.keys():
            self.servings[name].removed = True

    def forget_removed(self) -> None:
        """Drop the models that have left the config and have no replica left."""
        self.servings = {n: m for n, m in self.servings.items() if m.role_replicas or not m.removed}

    def all_replicas(self) -> Iterator[tuple[ModelState, RoleReplica]]:
        """Yield every role replica, with its model."""
        for model in self.models:
            for replica in model.role_replicas:
                yield model, replica

    def all_processes(self) -> Iterator[tuple[ModelState, RoleReplica, EngineProcessState]]:
        """Yield every engine process, with its model and its role replica."""
        for model, replica in self.all_replicas():
            for process in replica.processes:
                yield model, replica, process
