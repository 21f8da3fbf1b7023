"""What the fleet knows. The keeper holds a copy as JSON, so a new field needs a default.

A model has groups; a group has units, which Kthena calls role replicas; a unit has replicas, one
entry and its workers. Only units are recorded: a group is the units that share its id.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from serving.autoscaling.counts import Counts
from serving.autoscaling.decisions import DecisionLog
from serving.config.model import Model
from serving.config.role import Bundle
from serving.plan.revision import Revision
from serving.plugins import Launch

Phase = Literal["idle", "starting", "ready", "failed", "stopped"]
Cause = Literal["removed", "replaced", "moved", "restarted"]

# Ray's count of free resources lags a release by up to a second or so.
RELEASE_LAG = 2.0
NO_NODE_TYPE = "no node is large enough, nor any node type that the cluster may add"


@dataclass(slots=True)
class EngineProcessState:
    index: int
    id: str | None = None  # of this start
    phase: Phase = "idle"
    since: float = 0.0
    message: str = ""
    launch: Launch | None = None
    url: str | None = None
    pid: int | None = None
    key: str | None = field(default=None, repr=False)  # if it listens beyond loopback
    adapters: dict[str, str] = field(default_factory=dict)  # name: source
    adapter_errors: dict[str, str] = field(default_factory=dict)  # source: why

    @property
    def running(self) -> bool:
        return self.phase in ("starting", "ready")


@dataclass(slots=True)
class Placement:
    """A placement group with one bundle for each replica, each pinned to its node."""

    id: str
    nodes: list[str]
    devices: list[int]  # fractions with the same number, on the same node, share a GPU
    since: float
    granted: bool = False


@dataclass(slots=True)
class NodeReservation:
    """A successor's right to the room that was counted on when it was decided to make it."""

    nodes: list[str]
    after: list[str]  # the units that must be gone before it is placed


@dataclass(slots=True)
class Leaving:
    cause: Cause
    since: float
    stopping_since: float | None = None  # until then it drains


@dataclass(slots=True)
class RoleReplica:
    id: str
    group: str
    group_index: int
    role: str
    index: int
    revision: str
    created_at: float
    replicas: list[EngineProcessState]
    placement: Placement | None = None
    lacks: str = ""  # why it has no placement
    too_large: bool = False  # for the nodes that there are, even if they were empty
    no_node_coming: bool = False  # as Ray's autoscaler has said, or there is none
    held: list[str] = field(default_factory=list)  # nodes kept for it while they come free
    refused_on: list[str] = field(default_factory=list)  # nodes where Ray did not grant it one
    claim: NodeReservation | None = None  # until it is first ready
    leaving: Leaving | None = None
    ordered_at: float = 0.0  # its cold start is timed from here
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
    def stopping(self) -> bool:
        return self.leaving is not None and self.leaving.stopping_since is not None

    @property
    def granted(self) -> bool:
        return self.placement is not None and self.placement.granted

    @property
    def refused(self) -> bool:
        """Ray did not grant the room that it counts as free, and no other has been found."""
        if not self.refused_on or self.lacks or self.granted:
            return False
        return not self.placement or not set(self.placement.nodes).isdisjoint(self.refused_on)

    @property
    def being_replaced(self) -> bool:
        return self.leaving is not None and self.leaving.cause == "replaced"

    @property
    def started(self) -> bool:
        return any(replica.id for replica in self.replicas)


def out_of_reach(units: Sequence[RoleReplica]) -> bool:
    """Whether they have no room, and no node will be added for them."""
    return any(unit.no_node_coming for unit in units) and not any(u.placement for u in units)


@dataclass(slots=True)
class ModelState:
    """One model's units, and how far its rollout has come."""

    name: str
    revisions: dict[str, Revision]
    target: str
    stable: str | None = None  # the last revision that worked
    previous: str | None = None  # the one that worked before it
    progressed_at: float = 0.0  # a rollout's wait for room is timed from here
    halted: str = ""  # why the rollout to `target` has stopped
    blocked: str = ""  # why it cannot take its next step
    released_at: float = 0.0
    removed: bool = False
    units: dict[str, RoleReplica] = field(default_factory=dict)
    scaled: Counts | None = None  # if it is autoscaled
    in_use: bool = False
    cold_starts: dict[str, float] = field(default_factory=dict)  # by role
    scaling_log: DecisionLog = field(default_factory=DecisionLog)

    @classmethod
    def of(cls, name: str, revision: Revision) -> "ModelState":
        scaled = Counts.first(revision.spec) if revision.spec.autoscaled else None
        return cls(name, {revision.hash: revision}, revision.hash, scaled=scaled)

    @property
    def spec(self) -> Model:
        return self.revisions[self.target].spec

    @property
    def rolling(self) -> bool:
        return self.stable not in (None, self.target) and not self.halted

    @property
    def aim(self) -> str:
        """The revision to launch."""
        return self.stable if self.halted and self.stable else self.target

    @property
    def wanted(self) -> int:
        return 0 if self.removed else self.scaled.groups if self.scaled else self.spec.replicas

    def retarget(self, revision: Revision, now: float) -> None:
        """A stopped rollout gets another try on other terms, such as a longer `startupTimeout`."""
        counts, spec = self.scaled or Counts.first(self.spec), revision.spec
        self.scaled = counts.carried_over(self.spec, spec) if spec.autoscaled else None
        if revision.hash != self.target or revision.terms != self.revisions[self.target].terms:
            self.target, self.progressed_at, self.halted, self.blocked = revision.hash, now, "", ""
        self.revisions[revision.hash] = revision
        self.removed = False
        used = {self.target, self.stable, self.previous, *(u.revision for u in self.units.values())}
        self.revisions = {key: kept for key, kept in self.revisions.items() if key in used}

    def bundles(self, unit: RoleReplica) -> tuple[Bundle, ...]:
        return self.revisions[unit.revision].bundles[unit.role]

    def role_hash(self, revision: str | None, role: str) -> str | None:
        return self.revisions[revision].role_hashes.get(role) if revision else None

    def runs(self, unit: RoleReplica, revision: str | None) -> bool:
        """Whether a rollout to that revision would leave the unit alone."""
        return unit.revision == revision or (
            self.spec.rolls_by_role
            and self.role_hash(unit.revision, unit.role) == self.role_hash(revision, unit.role)
        )

    def has_just_released(self, now: float) -> bool:
        return now - self.released_at < RELEASE_LAG

    def is_freeing(self, now: float) -> bool:
        """Whether room that it has held is about to show as free."""
        return self.has_just_released(now) or any(not u.live for u in self.units.values())

    def awaits_predecessor(self, unit: RoleReplica) -> bool:
        return unit.claim is not None and any(key in self.units for key in unit.claim.after)

    def wait_of(self, unit: RoleReplica) -> str:
        """Why it has no room yet, if there is more to say than that it has only just asked."""
        if self.awaits_predecessor(unit):
            return "waits for the replica that it replaces to finish"
        if unit.refused_on and not unit.lacks and not unit.granted:
            return "Ray has not granted the room that it counts as free"
        if unit.held:
            return f"{unit.lacks}; room that is coming free is held for it"
        if unit.lacks and unit.no_node_coming:
            return f"{unit.lacks}; {NO_NODE_TYPE if unit.too_large else 'no node can be added'}"
        return unit.lacks

    def adapters_for(self, unit: RoleReplica) -> dict[str, str]:
        """The newest adapters, unless they were made for another base model."""
        own = self.revisions[unit.revision]
        if own.roles[unit.role].kind == "vllm" and not own.lora:
            return {}
        spec = self.spec if self.spec.model == own.spec.model else own.spec
        return {adapter.name: adapter.source for adapter in spec.adapters}

    def name_of(self, unit: RoleReplica, replica: EngineProcessState) -> str:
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
