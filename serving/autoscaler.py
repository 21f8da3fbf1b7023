"""Asks each role's policy, and keeps the rules that hold whatever the policy.

Up is at once. Down is to the most that was wished for during the delay. Any request is worth one
replica. Time is counted in traffic that has been reported, so a router that is down is not idle.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from policies.faults import Faults
from policies.guards import GuardedScaling
from policies.views import Load, Tokens
from router.flow.traffic import Traffic, Use
from serving.config.model import Model
from serving.config.role import Autoscaling, Role, Scalable, stage_of

# MERGED counts:
# MERGED How many groups a model has, and how many replicas of each role are in a group.


@dataclass(frozen=True, slots=True)
class Counts:
    groups: int
    roles: dict[str, int]

    @classmethod
    def first(cls, spec: Model) -> Self:
        return cls(spec.first_count, {role.name: role.first_count for role in spec.roles})

    @classmethod
    def holding(cls, spec: Model, totals: Mapping[str, int]) -> Self:
        """The fewest groups that hold this many of each role, as far as the spec allows."""
        roles = [role for role in spec.roles if role.range.most]
        filled = (math.ceil(totals[role.name] / role.range.most) for role in roles)
        groups = spec.range.clamp(max(filled, default=0))
        each = {name: math.ceil(total / (groups or 1)) for name, total in totals.items()}
        return cls(groups, each).within(spec)

    def carried_over(self, old: Model, new: Model) -> Self:
        """To a new spec. Only a `replicas` that has been edited overrules the scaling so far."""
        known = {role.name: role for role in old.roles}
        edited = {r.name: r.replicas for r in new.roles if _edited(known.get(r.name), r)}
        groups = new.replicas if _edited(old, new) else self.groups
        return type(self)(groups, self.roles | edited).within(new)

    def within(self, spec: Model) -> Self:
        roles = {r.name: r.range.clamp(self.roles.get(r.name, r.first_count)) for r in spec.roles}
        return type(self)(spec.range.clamp(self.groups), roles)

    def total(self, role: str) -> int:
        return self.groups * self.roles[role]


def _edited(old: Scalable | None, new: Scalable) -> bool:
    return "replicas" in new.model_fields_set and (not old or old.first_count != new.replicas)


# MERGED decisions:
# MERGED A change to a role's count, with its reason and numbers.


REMEMBERED = 20

Reason = Literal["first-request", "more-load", "less-load", "idle"]


@dataclass(frozen=True, slots=True)
class Decision:
    role: str
    before: int  # over all groups
    after: int
    reason: Reason
    figures: dict[str, float]

    def __str__(self) -> str:
        numbers = ", ".join(f"{name} {value:g}" for name, value in self.figures.items())
        return f"{self.role} from {self.before} to {self.after}, {self.reason} ({numbers})"


@dataclass(slots=True)
class DecisionLog:
    recent: list[tuple[float, Decision]] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by role, then reason
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # each role's last
    problem: str | None = None  # why no decision can be made

    def add(self, decision: Decision, now: float) -> None:
        self.recent = [*self.recent, (now, decision)][-REMEMBERED:]
        counts = self.counts.setdefault(decision.role, {})
        counts[decision.reason] = counts.get(decision.reason, 0) + 1
        self.figures[decision.role] = decision.figures


# MERGED loads:
# MERGED One role's part of its model's traffic, as a scaling policy sees it.


ASSUMED_COLD_START = 60.0  # until one has been timed


@dataclass(frozen=True, slots=True)
class Supply:
    ready: int = 0
    starting_for: tuple[float, ...] = ()  # seconds since each of the others was ordered
    cold_start: float = ASSUMED_COLD_START


def load_of(
    role: Role,
    current: int,
    supplies: Mapping[str, Supply],
    traffic: Traffic,
    settings: Autoscaling,
) -> Load:
    stage, supply = stage_of(role.name), supplies[role.name]
    use = traffic.stages.get(stage, Use())
    # Roles of one stage share a queue, and so its load.
    peers = [other.ready for name, other in supplies.items() if stage_of(name) == stage]
    share = supply.ready / sum(peers) if any(peers) else 1 / len(peers)
    counted = [traffic.firm, traffic.sheddable] if settings.scale_for_sheddable else [traffic.firm]
    running = use.running - (0 if settings.scale_for_sheddable else use.sheddable)
    return Load(
        seconds=traffic.seconds,
        stage=stage,
        current=current,
        ready=round(share * use.ready),
        starting=tuple(max(supply.cold_start - age, 0) for age in supply.starting_for),
        cold_start=supply.cold_start,
        arrivals=share * sum(demand.arrivals for demand in counted),
        offered=_part(share, [demand.offered for demand in counted]),
        queued=share * sum(demand.queued for demand in counted),
        backlog=_part(share, [demand.backlog for demand in counted]),
        running=share * running,
        served=_part(share, [traffic.served]),
        fullness=use.fullness,
        engine_waiting=share * use.engine_waiting,
        kv_usage=use.kv_usage,
    )


def _part(share: float, amounts: list[Tokens]) -> Tokens:
    return Tokens(share * sum(a.input for a in amounts), share * sum(a.output for a in amounts))


LEAST_DELAY = 300.0
DELAY_IN_COLD_STARTS = 3
# A model this recently in use keeps one replica, whoever else is waiting for its GPUs.
IN_USE_FOR = 10.0


class _RoleScaler:
    def __init__(
        self, settings: Autoscaling, policy: GuardedScaling, count: int, now: float
    ) -> None:
        self.settings, self.policy = settings, policy
        self.state = self.policy.new_state()
        self.wish = count
        self.begin_at(count, now)

    def begin_at(self, count: int, now: float) -> None:
        self._wishes = deque([(now, count)])  # falling, each with when it was last made

    def needs(self, load: Load, in_use: bool, most: int, now: float) -> int:
        wish = self.policy.desired(self.state, load, now)
        self.wish = max(math.ceil(min(wish, most)), int(in_use))
        wishes, delay = self._wishes, self.settings.scale_down_delay
        if delay is None:
            delay = max(LEAST_DELAY, DELAY_IN_COLD_STARTS * load.cold_start)
        while wishes and wishes[-1][1] <= self.wish:
            wishes.pop()
        wishes.append((now, self.wish))
        while wishes[0][0] < now - delay:
            wishes.popleft()
        return min(wishes[0][1], max(load.current, self.wish))


class Scaler:
    """One model's. A new one starts from the counts that it finds, with the whole delay ahead."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._roles: dict[str, _RoleScaler] = {}
        self._now = 0.0
        self._used_at = -math.inf
        self._counts: Counts | None = None

    @property
    def in_use(self) -> bool:
        return self._now - self._used_at < IN_USE_FOR

    def decide(
        self, spec: Model, counts: Counts, supplies: Mapping[str, Supply], traffic: Traffic
    ) -> tuple[Counts, list[Decision]]:
        if traffic.seconds <= 0:
            return counts, []
        self._now += traffic.seconds
        if traffic.busy:
            self._used_at = self._now
        totals = {role.name: counts.total(role.name) for role in spec.roles}
        for role in spec.roles:
            if settings := role.autoscaling or spec.autoscaling:
                scaler = self._scaler(role.name, settings, totals[role.name])
                if counts != self._counts:  # the config has changed them
                    scaler.begin_at(totals[role.name], self._now)
                load = load_of(role, totals[role.name], supplies, traffic, settings)
                most = spec.range.most * role.range.most
                totals[role.name] = scaler.needs(load, traffic.busy, most, self._now)
        new = self._counts = Counts.holding(spec, totals)
        changed = [name for name in totals if new.total(name) != counts.total(name)]
        return new, [self._explain(name, counts.total(name), new.total(name)) for name in changed]

    def _scaler(self, role: str, settings: Autoscaling, count: int) -> _RoleScaler:
        scaler = self._roles.get(role)
        if scaler and scaler.settings is settings:
            return scaler
        policy = GuardedScaling(settings.scaling_policy, self._faults)
        if not scaler or scaler.policy != policy:
            scaler = self._roles[role] = _RoleScaler(settings, policy, count, self._now)
        scaler.settings = settings
        return scaler

    def _explain(self, role: str, before: int, after: int) -> Decision:
        reason: Reason = "more-load" if before else "first-request"
        if after < before:
            reason = "less-load" if self.in_use else "idle"
        scaler = self._roles[role]
        figures = {"needed": scaler.wish, **scaler.policy.figures(scaler.state)}
        rounded = {name: round(float(n), 2) for name, n in figures.items()}
        return Decision(role, before, after, reason, rounded)
