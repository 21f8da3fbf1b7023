"""Gives each autoscaled model's traffic to its scaler, and records what the scaler decides."""

import logging
from collections.abc import Mapping

from router.flow.traffic import Traffic
from serving.autoscaler import ASSUMED_COLD_START, Scaler, Supply
from serving.fleet.publisher import FleetFaults
from serving.fleet.state import FleetState
from serving.plan.records import ModelState

logger = logging.getLogger("sluice")


class Scalers:
    """A `Scaler` for each autoscaled model.

    The counts are in the records, and outlast a restart of the Fleet. What the policies have
    learned does not.
    """

    def __init__(self, faults: FleetFaults) -> None:
        self._faults = faults
        self._scalers: dict[str, Scaler] = {}

    def update(self, state: FleetState, traffic: Mapping[str, Traffic], now: float) -> bool:
        """Scale the models on one report of their traffic. Return whether any count changed."""
        scaled = {m.name: m for m in state.models if m.scaled and not m.removed}
        self._scalers = {n: self._scalers.get(n) or Scaler(self._faults.of(n)) for n in scaled}
        changes = [self._scale(scaled[n], traffic[n], now) for n in traffic if n in scaled]
        return any(changes)

    def _scale(self, model: ModelState, traffic: Traffic, now: float) -> bool:
        before = model.scaled
        assert before
        scaler = self._scalers[model.name]
        supplies = {role.name: _supply(model, role.name, now) for role in model.spec.roles}
        faults = self._faults.of(model.name)
        earlier_faults = set(faults)
        model.scaled, decisions = scaler.decide(model.spec, before, supplies, traffic)
        model.scaling_log.problem = next((f.error for f in faults if f not in earlier_faults), None)
        model.in_use = scaler.in_use
        for decision in decisions:
            logger.info("Scaling %s: %s", model.name, decision)
            model.scaling_log.add(decision, now)
        return model.scaled != before


def _supply(model: ModelState, role: str, now: float) -> Supply:
    """Count a role's ready and starting replicas. One that will get no node is not starting."""
    replicas = [r for r in model.role_replicas if r.role == role and r.live]
    starting = [r for r in replicas if not r.ready and (r.placement or not r.no_node_coming)]
    return Supply(
        ready=sum(1 for replica in replicas if replica.ready),
        starting_for=tuple(now - replica.ordered_at for replica in starting),
        cold_start=model.cold_starts.get(role, ASSUMED_COLD_START),
    )
