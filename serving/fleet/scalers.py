"""Gives each model's traffic to its scaler, and writes what that decides into the records."""

import logging
from collections.abc import Iterator, Mapping

from router.flow.traffic import Traffic
from router.table import Scale
from serving.autoscaler import ASSUMED_COLD_START, Scaler, Supply
from serving.fleet.hooks import FleetFaults
from serving.plan.records import ModelState

logger = logging.getLogger("sluice")


class Scalers:
    """What they have learned is not kept across a restart of the Fleet. The counts are."""

    def __init__(self, faults: FleetFaults) -> None:
        self._faults = faults
        self._scalers: dict[str, Scaler] = {}

    def hear(
        self, servings: Mapping[str, ModelState], heard: Mapping[str, Traffic], now: float
    ) -> bool:
        """Whether any count has changed."""
        scaled = {name: s for name, s in servings.items() if s.scaled and not s.removed}
        self._scalers = {n: self._scalers.get(n) or Scaler(self._faults.of(n)) for n in scaled}
        changes = [self._decide(scaled[name], heard[name], now) for name in heard if name in scaled]
        return any(changes)

    def _decide(self, serving: ModelState, traffic: Traffic, now: float) -> bool:
        assert serving.scaled
        scaler, before = self._scalers[serving.name], serving.scaled
        supplies = {role.name: _supply(serving, role.name, now) for role in serving.spec.roles}
        faults = self._faults.of(serving.name)
        known = set(faults)
        serving.scaled, decisions = scaler.decide(serving.spec, before, supplies, traffic)
        serving.scaling_log.problem = next((f.error for f in faults if f not in known), None)
        serving.in_use = scaler.in_use
        for decision in decisions:
            logger.info("Scaling %s: %s", serving.name, decision)
            serving.scaling_log.add(decision, now)
        return serving.scaled != before


def scales_of(serving: ModelState) -> Iterator[Scale]:
    if serving.scaled and not serving.removed:
        log = serving.scaling_log
        for role in serving.scaled.roles:
            counts, figures = dict(log.counts.get(role, {})), log.figures.get(role, {})
            yield Scale(serving.name, role, serving.scaled.total(role), counts, figures)


def _supply(serving: ModelState, role: str, now: float) -> Supply:
    units = [unit for unit in serving.units.values() if unit.role == role and unit.live]
    coming = [u for u in units if not u.ready and (u.placement or not u.no_node_coming)]
    return Supply(
        ready=sum(unit.ready for unit in units),
        starting_for=tuple(now - unit.ordered_at for unit in coming),
        cold_start=serving.cold_starts.get(role, ASSUMED_COLD_START),
    )
