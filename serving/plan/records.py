"""What the fleet knows. The keeper holds a copy as JSON, so a new field needs a default.

A model has groups; a group has units, which Kthena calls role replicas; a unit has replicas, one
entry and its workers. Only units are recorded: a group is the units that share its id.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from policies.registry import ALREADY_CHECKED
from serving.autoscaler import Counts, DecisionLog
from serving.config.model import Model
from serving.config.role import Bundle, Device, Role
from serving.plugins import Launch

# MERGED revision:
# MERGED A version of a model's launch spec, known by a hash of what the user wrote.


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


# MERGED groups:
# MERGED Groups, read off their units.


SPLIT_ROLES = frozenset({"prefill", "decode"})


def can_answer(roles: Iterable[str]) -> bool:
    """Whether units of these roles are enough to answer a request."""
    present = set(roles)
    return present == SPLIT_ROLES or not present <= SPLIT_ROLES


class Size(NamedTuple):
    """How many units of each role a group should have, and the fewest that it can start with."""

    wanted: dict[str, int]
    gang: dict[str, int]
    slots: list[tuple[str, int]]  # each wanted unit's role and number, sorted


def size_of(serving: ModelState, revision: str) -> Size:
    """Counts are not part of a revision, so an older group follows the newest spec too."""
    newest, least = serving.revisions[serving.target].roles, serving.spec.gang_policy
    scaled = serving.scaled.roles if serving.scaled else {}
    wanted, gang = {}, {}
    for name, role in serving.revisions[revision].roles.items():
        spec = newest.get(name, role)
        wanted[name] = count = scaled.get(name, spec.first_count)
        fewest = least.min_role_replicas.get(name, spec.range.least)
        gang[name] = min(max(fewest, name in SPLIT_ROLES), count)
    if not any(gang.values()) and any(wanted.values()):
        gang[next(name for name in wanted if wanted[name])] = 1
    return Size(wanted, gang, [(role, i) for role in sorted(wanted) for i in range(wanted[role])])


class Group:
    """As it is in one pass."""

    def __init__(
        self, units: list[RoleReplica], live: list[RoleReplica], revision: str, size: Size
    ) -> None:
        self.units, self.live, self.revision, self.size = units, live, revision, size
        self.id, self.index = units[0].group, units[0].group_index
        up, coming = [], False
        for unit in live:
            if unit.ready:
                up.append(unit.role)
            elif not unit.lacks and unit.role in size.wanted:
                coming = True
        # Units beyond the gang that have found no room do not hold a group back.
        self.ready = bool(up) and not coming and self._covers_gang(up)
        self.serving = self.ready or can_answer(up)

    @cached_property
    def established(self) -> bool:
        """What has worked and still has its room can answer, so it carries on without its gang."""
        return can_answer(unit.role for unit in self.live if unit.has_worked and unit.granted)

    @cached_property
    def may_start(self) -> bool:
        return self.established or self._covers_gang([u.role for u in self.live if u.granted])

    @cached_property
    def asking_since(self) -> float | None:
        """When the oldest placement that Ray has yet to grant was asked for."""
        placements = (unit.placement for unit in self.live)
        return min((p.since for p in placements if p and not p.granted), default=None)

    def unplaced_gang(self) -> list[RoleReplica]:
        short = dict(self.size.gang)
        for unit in self.live:
            if unit.placement and unit.role in short:
                short[unit.role] -= 1
        missing = []
        for unit in self.live:
            if not unit.placement and short.get(unit.role, 0) > 0:
                short[unit.role] -= 1
                missing.append(unit)
        return missing

    def _covers_gang(self, roles: list[str]) -> bool:
        return all(roles.count(role) >= least for role, least in self.size.gang.items())


def groups_of(serving: ModelState) -> list[Group]:
    by_id: dict[str, list[RoleReplica]] = {}
    for unit in serving.units.values():
        by_id.setdefault(unit.group, []).append(unit)
    sizes = {revision: size_of(serving, revision) for revision in serving.revisions}
    # Where roles roll on their own, a group has no revision but the one that it is heading for.
    shared = serving.aim if serving.spec.rolls_by_role else None
    groups = []
    for units in by_id.values():
        live = [unit for unit in units if unit.live]
        revision = shared or (live or units)[0].revision
        groups.append(Group(units, live, revision, sizes[revision]))
    return groups
