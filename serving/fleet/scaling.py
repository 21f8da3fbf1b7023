"""Gives each model's traffic to its scaler, and writes what that decides into the records."""

import logging
from collections.abc import Iterator, Mapping

from router.flow.traffic import Traffic
from router.table import Scale
from serving.autoscaling.counts import Counts
from serving.autoscaling.loads import ASSUMED_COLD_START, Supply
from serving.autoscaling.scaler import Scaler
from serving.plan.records import Serving

logger = logging.getLogger("sluice")


class Scalers:
    """What they have learned is not kept across a restart of the Fleet. The counts are."""

    def __init__(self) -> None:
        self._scalers: dict[str, Scaler] = {}

    def hear(
        self, servings: Mapping[str, Serving], heard: Mapping[str, Traffic], now: float
    ) -> bool:
        """Whether any count has changed."""
        scaled = {name: s for name, s in servings.items() if s.scaled and not s.removed}
        self._scalers = {name: self._scalers.get(name) or Scaler() for name in scaled}
        changes = [self._decide(scaled[name], heard[name], now) for name in heard if name in scaled]
        return any(changes)

    def _decide(self, serving: Serving, traffic: Traffic, now: float) -> bool:
        assert serving.scaled
        scaler, before = self._scalers[serving.name], serving.scaled
        supplies = {role.name: _supply(serving, role.name, now) for role in serving.spec.roles}
        try:
            serving.scaled, decisions = scaler.decide(serving.spec, before, supplies, traffic)
        except Exception as error:  # a user's policy must not keep the routers from their table
            if (problem := f"{type(error).__name__}: {error}") != serving.scaling_log.problem:
                logger.exception(
                    "The scaling policy of %s failed, so its counts stay", serving.name
                )
            serving.scaling_log.problem = problem
            serving.scaled = _at_least_one(serving, before) if traffic.busy else before
            decisions = []
        else:
            serving.scaling_log.problem = None
        serving.in_use = scaler.in_use
        for decision in decisions:
            logger.info("Scaling %s: %s", serving.name, decision)
            serving.scaling_log.add(decision, now)
        return serving.scaled != before


def scales_of(serving: Serving) -> Iterator[Scale]:
    if serving.scaled and not serving.removed:
        log = serving.scaling_log
        for role in serving.scaled.roles:
            counts, figures = dict(log.counts.get(role, {})), log.figures.get(role, {})
            yield Scale(serving.name, role, serving.scaled.total(role), counts, figures)


def _at_least_one(serving: Serving, counts: Counts) -> Counts:
    roles = {name: max(count, 1) for name, count in counts.roles.items()}
    return Counts(max(counts.groups, 1), roles).within(serving.spec)


def _supply(serving: Serving, role: str, now: float) -> Supply:
    units = [unit for unit in serving.units.values() if unit.role == role and unit.live]
    coming = [u for u in units if not u.ready and (u.placement or not u.no_node_coming)]
    return Supply(
        ready=sum(unit.ready for unit in units),
        starting_for=tuple(now - unit.ordered_at for unit in coming),
        cold_start=serving.cold_starts.get(role, ASSUMED_COLD_START),
    )
