"""What a plan can ask for. Each action says how it changes the records; Ray then follows those."""

import uuid
from dataclasses import dataclass
from typing import NamedTuple

from serving.plan.capacity import Spot
from serving.plan.records import (
    Cause,
    EngineProcessState,
    Leaving,
    ModelState,
    NodeReservation,
    Placement,
    RoleReplica,
)

LONGEST_BACK_OFF = 60.0
# A unit that stays up this long has recovered, and its next failure counts as its first.
RECOVERED_AFTER = 60.0


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True, slots=True)
class Action:
    serving: ModelState

    def apply(self, now: float) -> None:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class UnitAction(Action):
    unit: RoleReplica


@dataclass(frozen=True, slots=True)
class ReplicaAction(UnitAction):
    index: int

    @property
    def replica(self) -> EngineProcessState:
        return self.unit.replicas[self.index]


class NewUnit(NamedTuple):
    role: str
    ordinal: int
    revision: str
    claim: NodeReservation | None


@dataclass(frozen=True, slots=True)
class Create(Action):
    group: str | None  # None makes a new one
    group_index: int
    units: list[NewUnit]

    def apply(self, now: float) -> None:
        group = self.group or _new_id()
        for role, index, revision, claim in self.units:
            size = len(self.serving.revisions[revision].bundles[role])
            replicas = [EngineProcessState(position) for position in range(size)]
            unit = RoleReplica(
                _new_id(), group, self.group_index, role, index, revision, now, replicas
            )
            unit.claim, unit.ordered_at = claim, now
            self.serving.units[unit.id] = unit


@dataclass(frozen=True, slots=True)
class Wait(UnitAction):
    lacks: str
    too_large: bool

    def apply(self, now: float) -> None:
        self.unit.lacks, self.unit.too_large = self.lacks, self.too_large


@dataclass(frozen=True, slots=True)
class Verdict(UnitAction):
    no_node_coming: bool

    def apply(self, now: float) -> None:
        self.unit.no_node_coming = self.no_node_coming


@dataclass(frozen=True, slots=True)
class Hold(UnitAction):
    nodes: list[str]

    def apply(self, now: float) -> None:
        self.unit.held = self.nodes


@dataclass(frozen=True, slots=True)
class Place(UnitAction):
    spots: list[Spot]

    def apply(self, now: float) -> None:
        nodes, devices = [spot.node for spot in self.spots], [spot.device for spot in self.spots]
        unit = self.unit
        # The wait for a new node is part of a cold start. An outage is not, nor others' GPUs.
        outage = now - unit.ordered_at > self.serving.spec.startup_timeout
        if outage or unit.no_node_coming or unit.held or unit.claim:
            unit.ordered_at = now
        unit.placement = Placement(_new_id(), nodes, devices, now)
        unit.lacks, unit.held, unit.too_large, unit.no_node_coming = "", [], False, False


@dataclass(frozen=True, slots=True)
class Unplace(UnitAction):
    """Only for a unit that is running nothing."""

    def apply(self, now: float) -> None:
        unit = self.unit
        if unit.placement and not unit.placement.granted:
            unit.refused_on = sorted({*unit.refused_on, *unit.placement.nodes})
        else:
            self.serving.released_at = now
        unit.placement = unit.entry_ports = None


@dataclass(frozen=True, slots=True)
class Start(ReplicaAction):
    def apply(self, now: float) -> None:
        self.unit.replicas[self.index] = EngineProcessState(self.index, _new_id(), "starting", now)


@dataclass(frozen=True, slots=True)
class Ready(ReplicaAction):
    def apply(self, now: float) -> None:
        unit, replica = self.unit, self.replica
        replica.phase, replica.since, replica.message = "ready", now, ""
        if unit.ready and not (unit.has_worked or unit.failures):
            took, known = now - unit.ordered_at, self.serving.cold_starts
            known[unit.role] = (took + known.get(unit.role, took)) / 2
        if unit.ready:
            unit.has_worked, unit.refused_on = True, []
            unit.troubled_since = unit.claim = None


@dataclass(frozen=True, slots=True)
class Fail(ReplicaAction):
    why: str

    def apply(self, now: float) -> None:
        unit, replica = self.unit, self.replica
        # Replicas that fall with the first, or while the unit is leaving, are not new failures.
        if not unit.leaving and all(other.phase != "failed" for other in unit.replicas):
            if unit.ready and now - max(r.since for r in unit.replicas) > RECOVERED_AFTER:
                unit.failures = 0
            unit.not_before = now + min(2 ** min(unit.failures, 16) - 1, LONGEST_BACK_OFF)
            unit.failures += 1
            unit.last_failure = f"{self.serving.name_of(unit, replica)} {self.why}"
            if unit.troubled_since is None:
                unit.troubled_since = now
        replica.phase, replica.since, replica.message = "failed", now, self.why


@dataclass(frozen=True, slots=True)
class Reset(ReplicaAction):
    """Clears one failed replica, to be started again while the rest of its unit runs on."""

    def apply(self, now: float) -> None:
        self.unit.replicas[self.index] = EngineProcessState(self.index)


@dataclass(frozen=True, slots=True)
class Drain(UnitAction):
    cause: Cause
    to_make_way_for: str = ""  # another model

    def apply(self, now: float) -> None:
        if not self.unit.leaving:
            self.unit.leaving = Leaving(self.cause, now)
        elif self.cause != "restarted":
            self.unit.leaving.cause = self.cause


@dataclass(frozen=True, slots=True)
class Move(Drain):
    """Drains a unit, and makes another like it, which can start elsewhere meanwhile."""

    cause: Cause = "moved"

    def apply(self, now: float) -> None:
        unit = self.unit
        Drain.apply(self, now)
        twin = NewUnit(unit.role, unit.index, unit.revision, unit.claim)
        Create(self.serving, unit.group, unit.group_index, [twin]).apply(now)


@dataclass(frozen=True, slots=True)
class Stop(UnitAction):
    def apply(self, now: float) -> None:
        assert self.unit.leaving
        self.unit.leaving.stopping_since = now


@dataclass(frozen=True, slots=True)
class Release(UnitAction):
    """A unit that restarts keeps its placement, so nothing else can take its GPUs meanwhile."""

    def apply(self, now: float) -> None:
        unit = self.unit
        if unit.live:
            unit.replicas = [EngineProcessState(replica.index) for replica in unit.replicas]
            unit.leaving = unit.troubled_since = unit.entry_ports = None
            return
        del self.serving.units[unit.id]
        if unit.placement:
            self.serving.released_at = self.serving.progressed_at = now


@dataclass(frozen=True, slots=True)
class Block(Action):
    why: str

    def apply(self, now: float) -> None:
        if not self.serving.blocked:
            self.serving.progressed_at = now
        self.serving.blocked = self.why


@dataclass(frozen=True, slots=True)
class Halt(Action):
    why: str

    def apply(self, now: float) -> None:
        self.serving.halted = self.why


@dataclass(frozen=True, slots=True)
class Promote(Action):
    def apply(self, now: float) -> None:
        serving = self.serving
        if serving.stable != serving.target:
            serving.previous, serving.stable = serving.stable, serving.target
        for unit in serving.units.values():
            if unit.live:  # a role that did not change is the same in both revisions
                unit.revision = serving.target
