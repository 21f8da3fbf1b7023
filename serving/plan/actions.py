"""The actions that a plan is made of.

An action changes only the records. The reconciler then makes Ray match them. A role replica
usually goes through these, in order:

    Create, Place, Start, Ready     it comes up
    Drain, Stop, Release            it goes, whether it is scaled away, replaced or restarted

In between, a sleeper gives up its GPUs and takes them back any number of times:

    Yield, Sleep, Slept             it drains, is told to sleep, and is seen to have freed them
    Wake, Woke                      it is told to wake, and is seen to answer
"""

import uuid
from dataclasses import dataclass, replace
from typing import NamedTuple

from serving.plan.capacity import Spot
from serving.plan.records import (
    EngineProcessState,
    Handover,
    HandoverReason,
    Leaving,
    LeavingCause,
    ModelState,
    NodeReservation,
    Phase,
    Placement,
    RoleReplica,
    Turn,
)

LONGEST_BACK_OFF = 60.0
# A replica that stays up this long has recovered, and its next failure counts as its first.
RECOVERED_AFTER = 60.0


@dataclass(frozen=True, slots=True)
class Action:
    """One change to a model's records."""

    model: ModelState

    def apply(self, now: float) -> None:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class ReplicaAction(Action):
    """A change to one role replica."""

    replica: RoleReplica


@dataclass(frozen=True, slots=True)
class ProcessAction(ReplicaAction):
    """A change to one process of a role replica."""

    index: int

    @property
    def process(self) -> EngineProcessState:
        return self.replica.processes[self.index]


# Creating and placing


class NewReplica(NamedTuple):
    """A role replica for `Create` to make."""

    role: str
    ordinal: int  # its number within its role
    revision: str
    reservation: NodeReservation | None


@dataclass(frozen=True, slots=True)
class Create(Action):
    """Adds role replicas to a group. They then wait to be placed."""

    group: str | None  # None makes a new group
    group_index: int
    replicas: list[NewReplica]

    def apply(self, now: float) -> None:
        group = self.group or _new_id()
        for new in self.replicas:
            size = len(self.model.revisions[new.revision].bundles[new.role])
            replica = RoleReplica(
                id=_new_id(),
                group=group,
                group_index=self.group_index,
                role=new.role,
                index=new.ordinal,
                revision=new.revision,
                created_at=now,
                replicas=[EngineProcessState(index) for index in range(size)],
                claim=new.reservation,
                ordered_at=now,
                turn="cold" if self.model.revisions[new.revision].sleeps else "awake",
                turn_since=now,
            )
            self.model.units[replica.id] = replica


@dataclass(frozen=True, slots=True)
class Place(ReplicaAction):
    """Gives a replica its nodes. Ray is then asked for a placement group on them."""

    spots: list[Spot]  # by process

    def apply(self, now: float) -> None:
        replica = self.replica
        # A cold start includes the wait for a new node, but not a cloud's outage, nor a wait for
        # GPUs that other replicas had to give up.
        outage = now - replica.ordered_at > self.model.spec.startup_timeout
        if outage or replica.no_node_coming or replica.held or replica.claim:
            replica.ordered_at = now
        nodes = [spot.node for spot in self.spots]
        devices = [spot.device for spot in self.spots]
        replica.placement = Placement(_new_id(), nodes, devices, now)
        replica.lacks = ""
        replica.held = []
        replica.too_large = False
        replica.no_node_coming = False


@dataclass(frozen=True, slots=True)
class Join(Place):
    """Places a sleeper on the GPUs that other sleepers have."""

    shared: Placement

    def apply(self, now: float) -> None:
        Place.apply(self, now)
        self.replica.placement = replace(self.shared)


@dataclass(frozen=True, slots=True)
class Unplace(ReplicaAction):
    """Takes the placement away from a replica that runs nothing, so that it is placed afresh."""

    def apply(self, now: float) -> None:
        replica = self.replica
        if replica.placement and not replica.placement.granted:
            replica.refused_on = sorted({*replica.refused_on, *replica.placement.nodes})
        else:
            self.model.released_at = now
        replica.placement = None
        replica.entry_ports = None


@dataclass(frozen=True, slots=True)
class Wait(ReplicaAction):
    """Records why a replica could not be placed."""

    why: str
    too_large: bool

    def apply(self, now: float) -> None:
        self.replica.lacks = self.why
        self.replica.too_large = self.too_large


@dataclass(frozen=True, slots=True)
class Verdict(ReplicaAction):
    """Records whether Ray's autoscaler will add a node for a waiting replica."""

    no_node_coming: bool

    def apply(self, now: float) -> None:
        self.replica.no_node_coming = self.no_node_coming


@dataclass(frozen=True, slots=True)
class Hold(ReplicaAction):
    """Keeps nodes for a waiting replica while their GPUs come free. An empty list ends that."""

    nodes: list[str]

    def apply(self, now: float) -> None:
        self.replica.held = self.nodes


# Starting and failing


@dataclass(frozen=True, slots=True)
class Start(ProcessAction):
    """Starts a process. It gets a new id, and so a new actor."""

    def apply(self, now: float) -> None:
        process = EngineProcessState(self.index, _new_id(), "starting", now)
        self.replica.processes[self.index] = process
        if self.replica.turn == "cold":
            _set_turn(self.replica, "awake", now)
            self.replica.order = 0
            self.replica.ordered_at = now  # the wait for its turn is no part of a cold start


@dataclass(frozen=True, slots=True)
class Ready(ProcessAction):
    """Marks a process as ready. On a replica's first try, it also records how long that took."""

    def apply(self, now: float) -> None:
        _set_phase(self.process, "ready", now)
        replica = self.replica
        if not replica.ready:
            return
        if not (replica.has_worked or replica.failures):
            took = now - replica.ordered_at
            cold_starts = self.model.cold_starts
            cold_starts[replica.role] = (took + cold_starts.get(replica.role, took)) / 2
        replica.has_worked = True
        replica.refused_on = []
        replica.troubled_since = None
        replica.claim = None


@dataclass(frozen=True, slots=True)
class Fail(ProcessAction):
    """Marks a process as failed, and sets its replica's back-off: 0, 1, 3, 7 s and so on."""

    why: str

    def apply(self, now: float) -> None:
        replica = self.replica
        # Processes that fall with the first, or while the replica is leaving, are not new failures.
        if not replica.leaving and all(other.phase != "failed" for other in replica.processes):
            self._count_failure(now)
        _set_phase(self.process, "failed", now, self.why)

    def _count_failure(self, now: float) -> None:
        replica = self.replica
        if replica.ready and now - max(p.since for p in replica.processes) > RECOVERED_AFTER:
            replica.failures = 0
        replica.not_before = now + min(2 ** min(replica.failures, 16) - 1, LONGEST_BACK_OFF)
        replica.failures += 1
        replica.last_failure = f"{self.model.name_of(replica, self.process)} {self.why}"
        if replica.troubled_since is None:
            replica.troubled_since = now


@dataclass(frozen=True, slots=True)
class Reset(ProcessAction):
    """Clears one failed process, to be started again while the rest of its replica runs on."""

    def apply(self, now: float) -> None:
        self.replica.processes[self.index] = EngineProcessState(self.index)


# Leaving


@dataclass(frozen=True, slots=True)
class Drain(ReplicaAction):
    """Withdraws a replica from the routers, so that it finishes its requests and gets no more."""

    cause: LeavingCause

    def apply(self, now: float) -> None:
        if not self.replica.leaving:
            self.replica.leaving = Leaving(self.cause, now)
        elif self.cause != "restarted":
            self.replica.leaving.cause = self.cause


@dataclass(frozen=True, slots=True, kw_only=True)
class Evict(Drain):
    """Drains a replica for good, because another model needs what it holds."""

    cause: LeavingCause = "removed"
    to: str
    why: HandoverReason

    def apply(self, now: float) -> None:
        Drain.apply(self, now)
        model = self.model
        name = model.name_of(self.replica, self.replica.entry)
        model.note_handover(Handover(now, name, self.to, self.why, ended=True))
        model.spares = max(model.spares - 1, 0)


@dataclass(frozen=True, slots=True)
class Move(Drain):
    """Drains a replica and creates another like it, which can start elsewhere meanwhile."""

    cause: LeavingCause = "moved"

    def apply(self, now: float) -> None:
        Drain.apply(self, now)
        replica = self.replica
        twin = NewReplica(replica.role, replica.index, replica.revision, replica.claim)
        Create(self.model, replica.group, replica.group_index, [twin]).apply(now)


@dataclass(frozen=True, slots=True)
class Stop(ReplicaAction):
    """Ends a replica's drain, so that its processes are told to stop."""

    def apply(self, now: float) -> None:
        assert self.replica.leaving
        self.replica.leaving.stopping_since = now


@dataclass(frozen=True, slots=True)
class Release(ReplicaAction):
    """Deletes a stopped replica and frees its GPUs, or clears it if it is only restarting.

    One that restarts keeps its placement, so that nothing else can take its GPUs meanwhile.
    """

    def apply(self, now: float) -> None:
        replica = self.replica
        if replica.live:
            replica.replicas = [EngineProcessState(process.index) for process in replica.processes]
            replica.leaving = None
            replica.troubled_since = None
            replica.entry_ports = None
            if self.model.sleeps(replica):
                _set_turn(replica, "cold", now)
            return
        del self.model.units[replica.id]
        if replica.placement:
            self.model.released_at = now
            self.model.progressed_at = now


# Taking turns on a GPU


@dataclass(frozen=True, slots=True)
class Yield(ReplicaAction):
    """Withdraws a sleeper from the routers, so that it finishes its requests and can sleep."""

    to: str  # the model that waits for its GPUs; "" if its own model has too many awake
    why: HandoverReason

    def apply(self, now: float) -> None:
        _set_turn(self.replica, "draining", now)
        if self.to:
            name = self.model.name_of(self.replica, self.replica.entry)
            self.model.note_handover(Handover(now, name, self.to, self.why, ended=False))


@dataclass(frozen=True, slots=True)
class Sleep(ReplicaAction):
    """Orders a drained sleeper's engine to sleep. It holds its GPUs until it has."""

    def apply(self, now: float) -> None:
        _set_turn(self.replica, "falling-asleep", now)
        self.replica.order += 1


@dataclass(frozen=True, slots=True)
class Slept(ReplicaAction):
    """Records that an engine is asleep, and has freed its GPUs."""

    def apply(self, now: float) -> None:
        _time_swap(self.model, "sleep", now - self.replica.turn_since)
        _set_turn(self.replica, "asleep", now)


@dataclass(frozen=True, slots=True)
class Wake(ReplicaAction):
    """Gives a sleeper its GPUs, and orders its engine to wake."""

    def apply(self, now: float) -> None:
        _set_turn(self.replica, "waking", now)
        self.replica.order += 1


@dataclass(frozen=True, slots=True)
class Woke(ReplicaAction):
    """Records that an engine is awake, so that the routers are given it."""

    def apply(self, now: float) -> None:
        _time_swap(self.model, "wake", now - self.replica.turn_since)
        _set_turn(self.replica, "awake", now)


@dataclass(frozen=True, slots=True)
class Kill(ReplicaAction):
    """Ends the actor of a sleeper that was not seen to stop. It holds its GPUs a little longer."""

    def apply(self, now: float) -> None:
        self.replica.replicas = [EngineProcessState(0, since=now)]


@dataclass(frozen=True, slots=True)
class KeepSpares(Action):
    """Sets how many spare sleepers a model has, and begins their `scaleDownDelay` anew."""

    count: int

    def apply(self, now: float) -> None:
        self.model.spares = self.count
        self.model.crowded_at = now


# Rollouts


@dataclass(frozen=True, slots=True)
class Block(Action):
    """Records why a rollout cannot take its next step. An empty reason unblocks it."""

    why: str

    def apply(self, now: float) -> None:
        if not self.model.blocked:
            self.model.progressed_at = now
        self.model.blocked = self.why


@dataclass(frozen=True, slots=True)
class Fetch(Action):
    """Asks for the target revision's weights on these nodes, before an old replica makes way."""

    nodes: list[str]

    def apply(self, now: float) -> None:
        self.model.fetched |= dict.fromkeys(self.nodes, False)


@dataclass(frozen=True, slots=True)
class Halt(Action):
    """Stops a rollout, so that new replicas get the stable revision again."""

    why: str

    def apply(self, now: float) -> None:
        self.model.halted = self.why


@dataclass(frozen=True, slots=True)
class Promote(Action):
    """Makes the target revision the stable one."""

    def apply(self, now: float) -> None:
        model = self.model
        if model.stable != model.target:
            model.previous = model.stable
            model.stable = model.target
        for replica in model.role_replicas:
            if replica.live:  # a role that did not change is the same in both revisions
                replica.revision = model.target


def _set_phase(process: EngineProcessState, phase: Phase, now: float, message: str = "") -> None:
    process.phase = phase
    process.since = now
    process.message = message


def _set_turn(replica: RoleReplica, turn: Turn, now: float) -> None:
    replica.turn = turn
    replica.turn_since = now


def _time_swap(model: ModelState, step: str, took: float) -> None:
    model.swap_seconds[step] = (took + model.swap_seconds.get(step, took)) / 2


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
