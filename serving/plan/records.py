"""The fleet's records of its models and their engines, and the nodes that they run on.

A model is laid out like a Kthena ModelServing:

    ModelState                 one model
      Group                    one whole copy of the model's roles
        RoleReplica            one engine of one role, which is placed and drained as a whole
          EngineProcessState   one process of that engine: its entry, or one of its workers

In `serving.plan` and `serving.fleet`, a `replica` is a role replica and a `process` is an entry or
a worker. Groups are not recorded: a group is the role replicas that share its id.

The keeper holds these records as JSON, and outlives an upgrade of the Fleet. So no field may be
renamed, and a new field needs a default.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from policies.registry import ALREADY_CHECKED
from serving.autoscaler import Counts, DecisionLog
from serving.config.model import Model
from serving.config.role import Bundle, Device, Role
from serving.engine_args import without_tuning
from serving.plan.usage import Usage
from serving.plugins import Launch
from serving.plugins.ref import PLUGINS

# Ray's count of free resources lags a release by up to a second or so.
RELEASE_LAG = 2.0
NO_NODE_TYPE = "no node is large enough, nor any node type that the cluster may add"
SPLIT_ROLES = frozenset({"prefill", "decode"})
HANDOVERS_KEPT = 20

_ROUTING_KEYS = {"flow_control", "objectives", "token_weights", "prices", "fallbacks"}
_WEIGHTS_FLAGS = ("revision", "download-dir", "load-format")
_ROLLOUT_KEYS = {"max_unavailable", "max_surge", "partition"}
# Changing any other key of a role restarts its engines. `resources` and `worker` are hashed apart,
# with the resources as bundles, because a default may be spelled out or inherited by a worker.
_UNHASHED_ROLE_KEYS = {"replicas", "autoscaling", "resources", "worker", *_ROLLOUT_KEYS}

Phase = Literal["idle", "starting", "ready", "failed", "stopped"]
LeavingCause = Literal["removed", "replaced", "moved", "restarted"]
# A sleeper goes round these in order. It is cold while it has no engine, and awake as one starts.
Turn = Literal["cold", "awake", "draining", "falling-asleep", "asleep", "waking"]
HandoverReason = Literal[
    "minimum", "priority", "idle", "first-replica", "fair-share", "turn", "memory"
]
_HANDOVER_WORDING: dict[HandoverReason, str] = {
    "minimum": "which lacked its minimum",
    "priority": "which had work of a higher priority",
    "idle": "which had work while this had none",
    "first-replica": "which had work and no replica",
    "fair-share": "whose tenants had less than their share",
    "turn": "whose turn had come",
    "memory": "for which there was no other memory",
}


@dataclass(slots=True)
class EngineProcessState:
    """One process of a role replica. Each runs in a Ray actor of its own."""

    index: int  # 0 is the entry, which takes requests; the others are workers
    id: str | None = None  # new at each start
    phase: Phase = "idle"
    since: float = 0.0  # when it entered that phase
    message: str = ""  # what it is doing, or why it failed
    launch: Launch | None = None  # its command line, once the plugins have built it
    url: str | None = None
    pid: int | None = None
    key: str | None = field(default=None, repr=False)  # an entry's API key
    adapters: dict[str, str] = field(default_factory=dict)  # the source of each loaded one, by name
    adapter_errors: dict[str, str] = field(default_factory=dict)  # why a load failed, by source
    adapter_versions: list[tuple[str, str]] = field(default_factory=list)  # as in `Endpoint`
    adapter_paths: dict[str, str] = field(default_factory=dict)  # of its node's copies, by source
    order_done: int = 0  # the last order to sleep or wake that it has carried out and checked

    @property
    def running(self) -> bool:
        return self.phase in ("starting", "ready")


@dataclass(slots=True)
class Placement:
    """A role replica's Ray placement group: one bundle for each process, pinned to its node.

    Sleepers that share GPUs each have a copy, with the same id.
    """

    id: str
    nodes: list[str]  # by process
    devices: list[int]  # by process; fractions with the same number on one node share a GPU
    since: float
    granted: bool = False  # whether Ray has reserved it


@dataclass(slots=True)
class NodeReservation:
    """The nodes that a rollout counted on for a successor, which others may not take first."""

    nodes: list[str]
    after: list[str]  # the ids of the replicas that must be gone before the successor is placed


@dataclass(slots=True)
class Leaving:
    """Why and since when a role replica is on its way out. It drains first, and then stops."""

    cause: LeavingCause
    since: float
    stopping_since: float | None = None  # None while it drains


@dataclass(frozen=True, slots=True)
class Footprint:
    """The memory that an engine keeps while it is asleep."""

    gpu: float  # as a share of each of its GPUs
    host: float  # bytes


@dataclass(frozen=True, slots=True)
class Handover:
    """A replica gave its GPUs up to another model."""

    at: float
    replica: str  # its name
    to: str
    why: HandoverReason
    ended: bool  # False if it only went to sleep

    def __str__(self) -> str:
        did = "was ended" if self.ended else "went to sleep"
        return f"{self.replica} {did} for {self.to}, {_HANDOVER_WORDING[self.why]}"


@dataclass(slots=True)
class RoleReplica:
    """One engine of one role: an entry process and its workers, which share a placement."""

    id: str
    group: str  # its group's id
    group_index: int
    role: str
    index: int  # its number among its group's replicas of this role
    revision: str
    created_at: float
    replicas: list[EngineProcessState]  # the stored name of `processes`
    placement: Placement | None = None
    lacks: str = ""  # why it could not be placed
    too_large: bool = False  # it would not fit on today's nodes even if they were empty
    no_node_coming: bool = False  # Ray's autoscaler will add no node for it, or is absent
    held: list[str] = field(default_factory=list)  # nodes kept for it while their GPUs come free
    refused_on: list[str] = field(default_factory=list)  # nodes where Ray did not grant a placement
    claim: NodeReservation | None = None  # set on a rollout's successor, until it is first ready
    leaving: Leaving | None = None
    ordered_at: float = 0.0  # its cold start is timed from here
    entry_ports: int | None = None  # the entry's block of ports, which its workers connect to
    has_worked: bool = False  # it has been ready at least once
    failures: int = 0  # in quick succession
    last_failure: str = ""
    troubled_since: float | None = None  # its restart grace period runs from here
    not_before: float = 0.0  # the end of its back-off after a failure
    turn: Turn = "awake"  # only a sleeper's ever changes
    turn_since: float = 0.0
    order: int = 0  # counts its engine's orders to sleep and to wake

    @property
    def processes(self) -> list[EngineProcessState]:
        """The replica's processes: its entry, and then its workers."""
        return self.replicas

    @property
    def entry(self) -> EngineProcessState:
        """The process that takes requests."""
        return self.replicas[0]

    @property
    def live(self) -> bool:
        """Whether the replica is meant to stay. One that drains only to restart is live."""
        return not self.leaving or self.leaving.cause == "restarted"

    @property
    def started(self) -> bool:
        """Whether any of the replica's processes has been started."""
        return any(process.id for process in self.replicas)

    @property
    def ready(self) -> bool:
        """Whether all of the replica's processes are ready, and it is not leaving."""
        if self.leaving:
            return False
        for process in self.replicas:  # noqa: SIM110, as a generator doubles the cost of a pass
            if process.phase != "ready":
                return False
        return True

    @property
    def serving(self) -> bool:
        """Whether the replica may be sent requests. One that is asleep is ready, but may not."""
        return self.turn == "awake" and self.ready

    @property
    def holds_gpu(self) -> bool:
        """Whether the replica's engine may be using its GPUs, so that no neighbour's may."""
        return self.turn not in ("cold", "asleep")

    @property
    def should_sleep(self) -> bool:
        """Whether the latest order to the replica's engine is to sleep."""
        return self.turn in ("falling-asleep", "asleep")

    @property
    def stopping(self) -> bool:
        """Whether the replica has finished draining, and its processes are to stop."""
        return self.leaving is not None and self.leaving.stopping_since is not None

    @property
    def being_replaced(self) -> bool:
        """Whether the replica is leaving because a rollout replaces it."""
        return self.leaving is not None and self.leaving.cause == "replaced"

    @property
    def granted(self) -> bool:
        """Whether Ray has reserved the replica's placement."""
        return self.placement is not None and self.placement.granted

    @property
    def refused(self) -> bool:
        """Whether Ray withheld resources that it counts as free, and no other node was found."""
        if not self.refused_on or self.lacks or self.granted:
            return False
        return not self.placement or not set(self.placement.nodes).isdisjoint(self.refused_on)


@dataclass(frozen=True)
class Weights:
    """Where vLLM finds a model's weights. Two are equal if they are the same files."""

    source: str  # a path, or a name on the Hub
    revision: str
    download_dir: str
    load_format: str
    env: dict[str, Any] = field(compare=False)
    runtime_env: dict[str, Any] = field(compare=False)


@dataclass(frozen=True)
class Revision:
    """One version of a model's launch settings, known by a hash of what the user wrote."""

    written: dict[str, Any]  # the model's config, without the router's keys
    device: Device
    lora: bool  # vLLM takes adapters only if it was started for them

    @classmethod
    def of(cls, spec: Model, device: Device, stable: Self | None = None) -> Self:
        """Return the revision that a model's config asks for.

        LoRA stays on if the stable revision has it, so removing the last adapter restarts nothing.
        """
        written = spec.model_dump(mode="json", exclude_unset=True, exclude=_ROUTING_KEYS)
        still_on = stable is not None and stable.lora and stable.spec.model == spec.model
        asked = any(role.engine_args.get("enable-lora") for role in spec.roles)
        return cls(written, device, "adapters" in spec.model_fields_set or asked or still_on)

    @cached_property
    def spec(self) -> Model:
        return Model.model_validate(self.written, context=ALREADY_CHECKED)

    @property
    def sleeps(self) -> bool:
        """Whether its engines take turns on their GPUs with other models'."""
        return bool(self.written.get("sleep"))

    @cached_property
    def roles(self) -> dict[str, Role]:
        return {role.name: role for role in self.spec.roles}

    @cached_property
    def bundles(self) -> dict[str, tuple[Bundle, ...]]:
        """For each role, the resources that each process of a replica needs."""
        return {name: role.bundles(self.device) for name, role in self.roles.items()}

    @cached_property
    def role_hashes(self) -> dict[str, str]:
        return {name: _digest(self._launch_settings(role)) for name, role in self.roles.items()}

    @cached_property
    def hash(self) -> str:
        return _digest(self.role_hashes)

    @cached_property
    def weights_id(self) -> str:
        """A text that two revisions share if their engines give the same answers.

        It ignores tuning, so that a stream can be resumed across a rollout that only tunes.
        """
        roles = {_digest(self._answer_settings(role)) for role in self.spec.roles}
        return _digest([self.spec.model, sorted(roles)])

    @cached_property
    def weights(self) -> Weights | None:
        """The weights that its engines load, or None if only the engines can know which."""
        role = next((role for role in self.spec.roles if role.kind == "vllm"), None)
        plugins = self.spec.plugins
        if not (role and self.spec.model) or any(p.name not in PLUGINS.built_in for p in plugins):
            return None
        args = self._tweaked(role, "engineArgs", role.engine_args)
        env = self._tweaked(role, "env", role.model_dump(by_alias=False)["env"])
        revision, folder, load_format = (str(args.get(flag) or "") for flag in _WEIGHTS_FLAGS)
        return Weights(self.spec.model, revision, folder, load_format, env, role.runtime_env)

    def _tweaked(self, role: Role, key: str, own: dict[str, Any]) -> dict[str, Any]:
        """Return an entry's flags or variables, with those that built-in plugins lay over them."""
        for ref in self.spec.plugins:
            if ref.name in PLUGINS.built_in and ref.scope.covers(role.name, is_entry=True):
                tweaks = ref.config.get(key)
                own = own | (tweaks if isinstance(tweaks, dict) else {})
        return own

    def _answer_settings(self, role: Role) -> object:
        """Return the launch settings of a role that may change its answers."""
        if role.kind == "simulated":
            return role.kind
        args = self._tweaked(role, "engineArgs", role.engine_args)
        own_plugins = [
            [p.name, p.config] for p in self.spec.plugins if p.name not in PLUGINS.built_in
        ]
        return [role.command or self.device, without_tuning(args), own_plugins]

    @property
    def rollout_settings(self) -> object:
        """The settings that say how the revision is rolled out. They are not in its hash."""
        by_role = [role.model_dump(include=_ROLLOUT_KEYS) for role in self.spec.roles]
        return self.spec.startup_timeout, self.spec.rollout_strategy, by_role

    def _launch_settings(self, role: Role) -> dict[str, Any]:
        """Return what is hashed for a role.

        Defaults are left out, so that a key added by an upgrade changes no hash.
        """
        entry_or_worker = [True, False] if role.worker_replicas else [True]
        settings: dict[str, Any] = {
            "model": self.spec.model,
            "role": role.model_dump(
                mode="json", exclude_defaults=True, exclude=_UNHASHED_ROLE_KEYS
            ),
            "worker": role.worker.model_dump(
                mode="json", exclude_defaults=True, exclude={"resources"}
            ),
            "bundles": [
                [float(bundle.cpus), float(bundle.gpus), dict(bundle.labels)]
                for bundle in self.bundles[role.name]
            ],
            "plugins": [
                [[p.name, p.config] for p in self.spec.plugins if p.scope.covers(role.name, entry)]
                for entry in entry_or_worker
            ],
        }
        if role.kind == "vllm":
            settings.update(device=self.device, lora=self.lora)
        if self.sleeps:
            settings.update(sleep=True)
        return settings


@dataclass(slots=True)
class ModelState:
    """One model's revisions and role replicas, and how far its rollout and scaling have come."""

    name: str
    revisions: dict[str, Revision]  # by hash
    target: str  # the revision that the config asks for
    stable: str | None = None  # the last revision that worked
    previous: str | None = None  # the one that worked before it
    progressed_at: float = 0.0  # a rollout's wait for resources is timed from here
    halted: str = ""  # why the rollout to `target` has stopped
    blocked: str = ""  # why the rollout cannot take its next step
    released_at: float = 0.0  # when the model last gave resources back to Ray
    removed: bool = False  # it is no longer in the config, and is forgotten once it has drained
    units: dict[str, RoleReplica] = field(default_factory=dict)  # its role replicas, by id
    scaled: Counts | None = None  # the autoscaler's counts; None for a model of fixed size
    in_use: bool = False  # it has had a request lately; kept only if it is autoscaled
    cold_starts: dict[str, float] = field(default_factory=dict)  # measured seconds, by role
    scaling_log: DecisionLog = field(default_factory=DecisionLog)
    usage: Usage = field(default_factory=Usage)  # kept only if it is autoscaled
    handovers: list[Handover] = field(default_factory=list)  # the latest times that it gave way
    handover_counts: dict[str, int] = field(default_factory=dict)  # by reason
    footprint: Footprint | None = None  # as last measured
    swap_seconds: dict[str, float] = field(default_factory=dict)  # measured: "sleep" and "wake"
    spares: int = 0  # sleepers beyond the autoscaler's count, so that it has a choice of GPUs
    crowded_at: float = 0.0  # when it last found another model at work on a GPU of its own
    fetched: dict[str, bool] = field(
        default_factory=dict
    )  # whether a node has the target's weights

    @classmethod
    def of(cls, name: str, revision: Revision) -> "ModelState":
        """Return the state of a model that has just been added to the config."""
        scaled = Counts.first(revision.spec) if revision.spec.autoscaled else None
        return cls(name, {revision.hash: revision}, revision.hash, scaled=scaled)

    @property
    def role_replicas(self) -> Collection[RoleReplica]:
        return self.units.values()

    @property
    def spec(self) -> Model:
        """The model's newest config."""
        return self.revisions[self.target].spec

    @property
    def rolling(self) -> bool:
        """Whether a rollout from a revision that worked to a new one is under way."""
        return self.stable not in (None, self.target) and not self.halted

    @property
    def launch_revision(self) -> str:
        """The revision for new replicas: the target, or the stable one if the rollout halted."""
        return self.stable if self.halted and self.stable else self.target

    @property
    def wanted_groups(self) -> int:
        if self.removed:
            return 0
        if not self.scaled:
            return self.spec.replicas
        return self.scaled.groups + self.spares if self.scaled.groups else 0

    def retarget(self, revision: Revision, now: float) -> None:
        """Make a revision the target, and forget the revisions that nothing uses any more.

        A halted rollout is tried again if its settings change, such as a longer `startupTimeout`.
        """
        counts = self.scaled or Counts.first(self.spec)
        spec = revision.spec
        self.scaled = counts.carried_over(self.spec, spec) if spec.autoscaled else None
        old_settings = self.revisions[self.target].rollout_settings
        if revision.hash != self.target or revision.rollout_settings != old_settings:
            self.target = revision.hash
            self.progressed_at = now
            self.halted = self.blocked = ""
            self.fetched = {}
        self.revisions[revision.hash] = revision
        self.removed = False
        used = {self.target, self.stable, self.previous}
        used.update(replica.revision for replica in self.role_replicas)
        self.revisions = {key: kept for key, kept in self.revisions.items() if key in used}

    def bundles(self, replica: RoleReplica) -> tuple[Bundle, ...]:
        """Return the resources that each of a replica's processes needs."""
        return self.revisions[replica.revision].bundles[replica.role]

    def sleeps(self, replica: RoleReplica) -> bool:
        """Return whether a replica is a sleeper, which takes turns on its GPUs."""
        return self.revisions[replica.revision].sleeps

    def asks_for_node(self, replica: RoleReplica) -> bool:
        """Return whether Ray's autoscaler should be shown a replica. An idle sleeper can wait."""
        return bool(replica.lacks) and (self.in_use or not self.sleeps(replica))

    def note_handover(self, handover: Handover) -> None:
        self.handovers = [*self.handovers, handover][-HANDOVERS_KEPT:]
        self.handover_counts[handover.why] = self.handover_counts.get(handover.why, 0) + 1

    def role_hash(self, revision: str | None, role: str) -> str | None:
        """Return the hash of a role's launch settings, or None if the revision has no such role."""
        return self.revisions[revision].role_hashes.get(role) if revision else None

    def is_on_revision(self, replica: RoleReplica, revision: str | None) -> bool:
        """Return whether a rollout to that revision would leave the replica alone."""
        if replica.revision == revision:
            return True
        role = replica.role
        return self.spec.rolls_by_role and (
            self.role_hash(replica.revision, role) == self.role_hash(revision, role)
        )

    def nodes_lacking_weights(self, nodes: Iterable[str]) -> list[str]:
        """Return those of these nodes that are not known to have the target revision's weights."""
        weights = self.revisions[self.target].weights
        if not (weights and self.rolling):
            return []
        loaded = {
            node
            for replica in self.role_replicas
            if replica.placement and replica.has_worked
            if self.revisions[replica.revision].weights == weights
            for node in replica.placement.nodes
        }
        return [node for node in nodes if node not in loaded and not self.fetched.get(node)]

    def has_just_released(self, now: float) -> bool:
        """Return whether Ray's counts may not yet show resources that the model gave back."""
        return now - self.released_at < RELEASE_LAG

    def is_freeing(self, now: float) -> bool:
        """Return whether resources that the model has held are about to show as free."""
        return self.has_just_released(now) or any(not r.live for r in self.role_replicas)

    def awaits_predecessor(self, replica: RoleReplica) -> bool:
        """Return whether a successor must wait for the replicas that it replaces to be gone."""
        return replica.claim is not None and any(key in self.units for key in replica.claim.after)

    def why_waiting(self, replica: RoleReplica) -> str:
        """Return why a replica has no resources yet, or "" if it has them or has just asked."""
        if self.awaits_predecessor(replica):
            return "waits for the replica that it replaces to finish"
        if replica.refused_on and not replica.lacks and not replica.granted:
            return "Ray has not granted the room that it counts as free"
        if replica.turn == "cold" and replica.granted and not replica.leaving:
            return "waits for its turn on a shared GPU"
        if replica.held:
            return f"{replica.lacks}; room that is coming free is held for it"
        if replica.lacks and replica.no_node_coming:
            why_no_node = NO_NODE_TYPE if replica.too_large else "no node can be added"
            return f"{replica.lacks}; {why_no_node}"
        return replica.lacks

    def adapters_for(self, replica: RoleReplica) -> dict[str, str]:
        """Return the adapters that a replica should have loaded, as sources by name.

        They are those of the newest config, unless that is for another base model.
        """
        own = self.revisions[replica.revision]
        if own.roles[replica.role].kind == "vllm" and not own.lora:
            return {}
        spec = self.spec if self.spec.model == own.spec.model else own.spec
        return {adapter.name: adapter.source for adapter in spec.adapters}

    def name_of(self, replica: RoleReplica, process: EngineProcessState) -> str:
        """Return the name by which users know a process, such as `chat-0-decode-1-0`."""
        return f"{self.name}-{replica.group_index}-{replica.role}-{replica.index}-{process.index}"


@dataclass(frozen=True, slots=True)
class Node:
    """A node of the cluster, as Ray reports it."""

    id: str
    address: str
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float
    labels: dict[str, str]
    draining: bool = False
    memory: float = 0.0  # the bytes of RAM that sleepers may fill; 0 if that is not known


class GroupSize(NamedTuple):
    """How many replicas of each role a group should have, and the fewest that it can start with."""

    wanted: dict[str, int]
    gang: dict[str, int]  # the fewest; they are placed all at once or not at all
    slots: list[tuple[str, int]]  # each wanted replica's role and number, sorted


class Group:
    """One whole copy of a model's roles, worked out from its role replicas for a single pass."""

    def __init__(
        self, replicas: list[RoleReplica], live: list[RoleReplica], revision: str, size: GroupSize
    ) -> None:
        self.id = replicas[0].group
        self.index = replicas[0].group_index
        self.replicas = replicas
        self.live = live  # the replicas that are meant to stay
        self.revision = revision
        self.size = size
        ready_roles = []
        more_coming = False
        for replica in live:
            if replica.ready:
                ready_roles.append(replica.role)
            elif not replica.lacks and replica.role in size.wanted:
                more_coming = True
        # Replicas beyond the gang that could not be placed do not keep a group from being ready.
        self.ready = bool(ready_roles) and not more_coming and self._covers_gang(ready_roles)
        self.available = self.ready or can_answer(ready_roles)  # it takes requests

    @cached_property
    def established(self) -> bool:
        """Whether the replicas that have worked, and are still placed, can answer requests.

        Such a group carries on even if it has lost a part of its gang.
        """
        return can_answer(r.role for r in self.live if r.has_worked and r.granted)

    @cached_property
    def may_start(self) -> bool:
        """Whether the group's processes may start: Ray has granted its gang, or it needs none."""
        return self.established or self._covers_gang([r.role for r in self.live if r.granted])

    @cached_property
    def asking_since(self) -> float | None:
        """When the oldest placement that Ray has yet to grant was asked for."""
        placements = (replica.placement for replica in self.live)
        return min((p.since for p in placements if p and not p.granted), default=None)

    def unplaced_gang(self) -> list[RoleReplica]:
        """Return the replicas that must still be placed to complete the gang."""
        short = dict(self.size.gang)
        for replica in self.live:
            if replica.placement and replica.role in short:
                short[replica.role] -= 1
        missing = []
        for replica in self.live:
            if not replica.placement and short.get(replica.role, 0) > 0:
                short[replica.role] -= 1
                missing.append(replica)
        return missing

    def _covers_gang(self, roles: list[str]) -> bool:
        return all(roles.count(role) >= least for role, least in self.size.gang.items())


def groups_of(model: ModelState) -> list[Group]:
    """Gather a model's role replicas into their groups."""
    by_group: dict[str, list[RoleReplica]] = {}
    for replica in model.role_replicas:
        by_group.setdefault(replica.group, []).append(replica)
    sizes = {revision: size_of(model, revision) for revision in model.revisions}
    # Where roles roll on their own, a group has no revision but the one that it is heading for.
    shared_revision = model.launch_revision if model.spec.rolls_by_role else None
    groups = []
    for replicas in by_group.values():
        live = [replica for replica in replicas if replica.live]
        revision = shared_revision or (live or replicas)[0].revision
        groups.append(Group(replicas, live, revision, sizes[revision]))
    return groups


def size_of(model: ModelState, revision: str) -> GroupSize:
    """Return the size that a group of this revision should have.

    Counts are not part of a revision, so an older group follows the newest config too.
    """
    newest = model.revisions[model.target].roles
    minimums = model.spec.gang_policy.min_role_replicas
    scaled = model.scaled.roles if model.scaled else {}
    wanted = {}
    gang = {}
    for name, role in model.revisions[revision].roles.items():
        spec = newest.get(name, role)
        wanted[name] = scaled.get(name, spec.initial_count)
        fewest = minimums.get(name, spec.replica_range.least)
        if name in SPLIT_ROLES:  # neither can answer without the other
            fewest = max(fewest, 1)
        gang[name] = min(fewest, wanted[name])
    if not any(gang.values()) and any(wanted.values()):
        gang[next(name for name in wanted if wanted[name])] = 1
    slots = [(role, index) for role in sorted(wanted) for index in range(wanted[role])]
    return GroupSize(wanted, gang, slots)


def can_answer(roles: Iterable[str]) -> bool:
    """Return whether replicas of these roles are enough to answer a request."""
    present = set(roles)
    return present == SPLIT_ROLES or not present <= SPLIT_ROLES


def will_not_be_placed(replicas: Sequence[RoleReplica]) -> bool:
    """Return whether none of these replicas is placed, and no node will be added for them."""
    return any(r.no_node_coming for r in replicas) and not any(r.placement for r in replicas)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
