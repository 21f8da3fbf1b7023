"""What the fleet knows. The keeper holds a copy as JSON, so a new field needs a default.

A model has groups; a group has units, which Kthena calls role replicas; a unit has replicas, one
entry and its workers. Only units are recorded: a group is the units that share its id.
"""

from dataclasses import dataclass, field
from typing import Literal

from serving.config.model import Model
from serving.config.role import Bundle
from serving.plan.revision import Revision
from serving.plugins import Launch

Phase = Literal["idle", "starting", "ready", "failed", "stopped"]
Cause = Literal["removed", "replaced", "restarted"]


@dataclass(slots=True)
class Replica:
    index: int
    id: str | None = None  # of this start
    phase: Phase = "idle"
    since: float = 0.0
    message: str = ""
    launch: Launch | None = None
    url: str | None = None
    pid: int | None = None
    adapters: list[str] = field(default_factory=list)
    adapter_errors: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Placement:
    """A placement group with one bundle for each replica, each pinned to its node."""

    id: str
    nodes: list[str]
    since: float
    granted: bool = False


@dataclass(slots=True)
class Leaving:
    cause: Cause
    since: float
    stopping_since: float | None = None  # until then it drains


@dataclass(slots=True)
class Unit:
    id: str
    group: str
    group_index: int
    role: str
    index: int
    revision: str
    created_at: float
    replicas: list[Replica]
    placement: Placement | None = None
    lacks: str = ""  # why it has no placement
    leaving: Leaving | None = None
    entry_ports: int | None = None
    has_worked: bool = False
    failures: int = 0  # in quick succession
    last_failure: str = ""
    troubled_since: float | None = None  # its grace period runs from here
    not_before: float = 0.0

    @property
    def live(self) -> bool:
        return not self.leaving or self.leaving.cause == "restarted"

    @property
    def ready(self) -> bool:
        if self.leaving:
            return False
        for replica in self.replicas:  # noqa: SIM110, as a generator doubles the cost of a pass
            if replica.phase != "ready":
                return False
        return True

    @property
    def started(self) -> bool:
        return any(replica.id for replica in self.replicas)


@dataclass(slots=True)
class Serving:
    """One model's units, and how far its rollout has come."""

    name: str
    revisions: dict[str, Revision]
    target: str
    stable: str | None = None  # the last revision that worked
    previous: str | None = None  # the one that worked before it
    changed_at: float = 0.0
    halted: str = ""  # why the rollout to `target` has stopped
    blocked: str = ""  # why it cannot take its next step
    released_at: float = 0.0
    removed: bool = False
    units: dict[str, Unit] = field(default_factory=dict)

    @property
    def spec(self) -> Model:
        return self.revisions[self.target].spec

    @property
    def rolling(self) -> bool:
        return self.stable not in (None, self.target) and not self.halted

    def retarget(self, revision: Revision, now: float) -> None:
        if revision.hash != self.target:
            self.target, self.changed_at, self.halted = revision.hash, now, ""
        self.revisions[revision.hash] = revision
        self.removed = False
        used = {self.target, self.stable, self.previous, *(u.revision for u in self.units.values())}
        self.revisions = {key: kept for key, kept in self.revisions.items() if key in used}

    def bundles(self, unit: Unit) -> tuple[Bundle, ...]:
        return self.revisions[unit.revision].bundles[unit.role]

    def role_hash(self, revision: str | None, role: str) -> str | None:
        return self.revisions[revision].role_hashes.get(role) if revision else None

    def adapters_for(self, unit: Unit) -> dict[str, str]:
        """The newest adapters, unless they were made for another base model."""
        own = self.revisions[unit.revision]
        if own.roles[unit.role].kind == "vllm" and not own.lora:
            return {}
        spec = self.spec if self.spec.model == own.spec.model else own.spec
        return {adapter.name: adapter.source for adapter in spec.adapters}

    def name_of(self, unit: Unit, replica: Replica) -> str:
        return f"{self.name}-{unit.group_index}-{unit.role}-{unit.index}-{replica.index}"


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float
    labels: dict[str, str]
    draining: bool = False
