"""Decides how many replicas an autoscaled model should have, from its traffic.

`Scaler` asks each role's scaling policy, and then applies the rules that hold under any policy:

- Scaling up is immediate.
- Scaling down goes only as far as the highest count wanted during the last `scaleDownDelay`.
- Any request is worth one replica.
- A policy's reserve adds to the count, but not to what is `needed`, by which GPUs are claimed.

Time is counted in seconds of reported traffic, so a router that is down does not look idle. The
Fleet and the simulator both run this code.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from policies.faults import Faults
from policies.guards import GuardedScaling
from policies.views import Load, Tokens
from router.flow.traffic import StageLoad, Traffic
from serving.config.model import SLEEPING_ENGINES, Model
from serving.config.role import Autoscaling, Role, Scalable, stage_of

ASSUMED_COLD_START = 60.0  # until one has been timed
# Unless `scaleDownDelay` is set, it is the longer of these two.
SHORTEST_DEFAULT_DELAY = 300.0
DEFAULT_DELAY_IN_COLD_STARTS = 3
# With `sleep`, an idle engine holds no GPU, and starting it again would keep its neighbours asleep.
SLEEPERS_DELAY = 24 * 3600.0
# A model with a request this recently is in use, and has a claim to one replica.
IN_USE_FOR = 10.0
DECISIONS_KEPT = 20

Reason = Literal["first-request", "more-load", "reserve", "less-load", "idle"]


# The next three classes are stored in the fleet's records, so their fields may not be renamed.


@dataclass(frozen=True, slots=True)
class Counts:
    """How many groups a model has, and how many replicas of each role are in each group."""

    groups: int
    roles: dict[str, int]

    @classmethod
    def first(cls, spec: Model) -> Self:
        """Return the counts that a model starts with."""
        return cls(spec.initial_count, {role.name: role.initial_count for role in spec.roles})

    @classmethod
    def for_totals(cls, spec: Model, totals: Mapping[str, int]) -> Self:
        """Spread this many replicas of each role over the fewest groups that the config allows."""
        roles = [role for role in spec.roles if role.replica_range.most]
        groups_needed = (math.ceil(totals[role.name] / role.replica_range.most) for role in roles)
        groups = spec.replica_range.clamp(max(groups_needed, default=0))
        per_group = {name: math.ceil(total / (groups or 1)) for name, total in totals.items()}
        return cls(groups, per_group)._clamped(spec)

    def carried_over(self, old: Model, new: Model) -> Self:
        """Return the counts to go on with when a model's config changes from `old` to `new`.

        Only a `replicas` that has been edited overrules the scaling so far.
        """
        old_roles = {role.name: role for role in old.roles}
        edited = {r.name: r.replicas for r in new.roles if _count_edited(old_roles.get(r.name), r)}
        groups = new.replicas if _count_edited(old, new) else self.groups
        return type(self)(groups, self.roles | edited)._clamped(new)

    def total(self, role: str) -> int:
        """Return how many replicas of a role there are over all groups."""
        return self.groups * self.roles[role]

    def _clamped(self, spec: Model) -> Self:
        roles = {
            r.name: r.replica_range.clamp(self.roles.get(r.name, r.initial_count))
            for r in spec.roles
        }
        return type(self)(spec.replica_range.clamp(self.groups), roles)


@dataclass(frozen=True, slots=True)
class Decision:
    """A change to a role's number of replicas, with its reason and the policy's figures."""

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
    """A model's scaling decisions so far, for status and the metrics."""

    recent: list[tuple[float, Decision]] = field(default_factory=list)  # each with its time
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by role, then reason
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # each role's latest
    problem: str | None = None  # the policy's error, if it has failed

    def add(self, decision: Decision, now: float) -> None:
        self.recent = [*self.recent, (now, decision)][-DECISIONS_KEPT:]
        counts = self.counts.setdefault(decision.role, {})
        counts[decision.reason] = counts.get(decision.reason, 0) + 1
        self.figures[decision.role] = decision.figures


@dataclass(frozen=True, slots=True)
class Supply:
    """The replicas that one role has, ready or starting, and how long a new one takes to start."""

    ready: int = 0
    starting_for: tuple[float, ...] = ()  # seconds since each starting replica was ordered
    cold_start: float = ASSUMED_COLD_START
    unplaceable: int = 0  # they have no room, and no node is coming


class Scaler:
    """The autoscaler of one model.

    A new one starts from the counts that it is given, and waits the whole delay to lower them.
    """

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._roles: dict[str, _RoleScaler] = {}
        self._now = 0.0  # seconds of traffic reported so far
        self._last_request_at = -math.inf
        self._last_counts: Counts | None = None

    @property
    def in_use(self) -> bool:
        """Whether the model has had a request lately."""
        return self._now - self._last_request_at < IN_USE_FOR

    @property
    def needed(self) -> dict[str, int]:
        """The replicas that each role's load needs now, whatever `scaleDownDelay` keeps."""
        return {name: role.needed for name, role in self._roles.items()}

    def decide(
        self, spec: Model, counts: Counts, supplies: Mapping[str, Supply], traffic: Traffic
    ) -> tuple[Counts, list[Decision]]:
        """Take in one report of traffic. Return the new counts, and a decision for each change."""
        if traffic.seconds <= 0:
            return counts, []
        self._now += traffic.seconds
        if traffic.busy:
            self._last_request_at = self._now
        totals = {role.name: counts.total(role.name) for role in spec.roles}
        for role in spec.roles:
            if settings := role.autoscaling or spec.autoscaling:
                current = totals[role.name]
                scaler = self._role_scaler(role.name, settings, current)
                if counts != self._last_counts:  # the config has changed them
                    scaler.restart_delay(current, self._now)
                load = _load_of(role, current, supplies, traffic, settings, spec.sleep)
                maximum = spec.replica_range.most * role.replica_range.most
                total = scaler.decide(load, traffic.busy, maximum, self._now)
                if spec.sleep and total:
                    total = _sleepers_to_keep(
                        spec, total, current, scaler.needed, supplies[role.name]
                    )
                totals[role.name] = total
        new = self._last_counts = Counts.for_totals(spec, totals)
        changed = [name for name in totals if new.total(name) != counts.total(name)]
        return new, [self._decision(name, counts.total(name), new.total(name)) for name in changed]

    def _role_scaler(self, role: str, settings: Autoscaling, count: int) -> "_RoleScaler":
        """Return a role's scaler, which keeps what it has learned unless its policy changes."""
        scaler = self._roles.get(role)
        if scaler and scaler.settings is settings:
            return scaler
        policy = GuardedScaling(settings.scaling_policy, self._faults)
        if not scaler or scaler.policy != policy:
            scaler = self._roles[role] = _RoleScaler(settings, policy, count, self._now)
        scaler.settings = settings
        return scaler

    def _decision(self, role: str, before: int, after: int) -> Decision:
        scaler = self._roles[role]
        reason: Reason
        if after < before:
            reason = "less-load" if self.in_use else "idle"
        elif scaler.grows_for_reserve:
            reason = "reserve"
        else:
            reason = "more-load" if before else "first-request"
        figures = {"needed": scaler.needed, **scaler.policy.figures(scaler.state)}
        rounded = {name: round(float(value), 2) for name, value in figures.items()}
        return Decision(role, before, after, reason, rounded)


class _RoleScaler:
    """One role's scaling policy and its state, with the delay on scaling down."""

    def __init__(
        self, settings: Autoscaling, policy: GuardedScaling, count: int, now: float
    ) -> None:
        self.settings = settings
        self.policy = policy
        self.state = policy.new_state()
        self.needed = count  # the latest count needed, before any reserve or delay
        self.grows_for_reserve = False
        self.restart_delay(count, now)

    def restart_delay(self, count: int, now: float) -> None:
        """Forget the counts wanted so far, as if this one had just been wanted."""
        # Each is a count and when it was last wanted. The counts fall, so the first is the highest.
        self._recent = deque([(now, count)])

    def decide(self, load: Load, has_requests: bool, maximum: int, now: float) -> int:
        """Return how many replicas the role should have now, over all groups."""
        desired = self.policy.desired(self.state, load, now)
        self.needed = max(math.ceil(min(desired, maximum)), 1 if has_requests else 0)
        reserve = self.policy.reserve(self.state, load, now)
        wanted = max(self.needed, math.ceil(min(reserve, maximum)))
        self.grows_for_reserve = self.needed <= load.current < wanted
        delay = load.scale_down_delay
        if delay is None:
            delay = max(SHORTEST_DEFAULT_DELAY, DEFAULT_DELAY_IN_COLD_STARTS * load.cold_start)
        recent = self._recent
        while recent and recent[-1][1] <= wanted:
            recent.pop()
        recent.append((now, wanted))
        while recent[0][0] < now - delay:
            recent.popleft()
        _, highest = recent[0]
        return min(highest, max(load.current, wanted))


def sleepers_delay(settings: Autoscaling) -> float:
    """Return for how long an engine that sleeps must have been surplus before it is removed."""
    return SLEEPERS_DELAY if settings.scale_down_delay is None else settings.scale_down_delay


def _sleepers_to_keep(spec: Model, total: int, current: int, needed: int, supply: Supply) -> int:
    """Return a sleeping model's count, with the second engine that it has by default if it fits."""
    if spec.autoscaling and spec.autoscaling.scale_down_delay is None:
        total = max(total, min(current, SLEEPING_ENGINES))
    if "replicas" in spec.model_fields_set:
        return total
    return min(total, max(current - supply.unplaceable, needed, 1))


def _load_of(
    role: Role,
    current: int,
    supplies: Mapping[str, Supply],
    traffic: Traffic,
    settings: Autoscaling,
    sleeps: bool,
) -> Load:
    """Return one role's part of its model's traffic, as a scaling policy sees it."""
    stage = stage_of(role.name)
    supply = supplies[role.name]
    use = traffic.stages.get(stage, StageLoad())
    # Roles of one stage share a queue, so its load is divided by how many replicas each has ready.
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
        offered=_share_of(share, [demand.offered for demand in counted]),
        queued=share * sum(demand.queued for demand in counted),
        backlog=_share_of(share, [demand.backlog for demand in counted]),
        running=share * running,
        served=_share_of(share, [traffic.served]),
        fullness=use.fullness,
        engine_waiting=share * use.engine_waiting,
        kv_usage=use.kv_usage,
        jobs=tuple(replace(job, work=_share_of(share, [job.work])) for job in traffic.jobs),
        scale_down_delay=sleepers_delay(settings) if sleeps else settings.scale_down_delay,
    )


def _share_of(share: float, amounts: list[Tokens]) -> Tokens:
    return Tokens(share * sum(a.input for a in amounts), share * sum(a.output for a in amounts))


def _count_edited(old: Scalable | None, new: Scalable) -> bool:
    """Return whether the new config sets `replicas` to something other than the old one did."""
    return "replicas" in new.model_fields_set and (not old or old.initial_count != new.replicas)
