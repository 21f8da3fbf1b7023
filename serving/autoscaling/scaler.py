"""Asks each role's policy, and keeps the rules that hold whatever the policy.

Up is at once. Down is to the most that was wished for during the delay. Any request is worth one
replica. Time is counted in traffic that has been reported, so a router that is down is not idle.
"""

import math
from collections import deque
from collections.abc import Mapping

from policies.faults import Faults
from policies.guards.scaling import GuardedScaling
from policies.views import Load
from router.flow.traffic import Traffic
from serving.autoscaling.counts import Counts
from serving.autoscaling.decisions import Decision, Reason
from serving.autoscaling.loads import Supply, load_of
from serving.config.autoscaling import Autoscaling
from serving.config.model import Model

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
