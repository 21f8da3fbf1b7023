"""Gives each autoscaled model's traffic to its scaler, and records what the scaler decides."""

import logging
from collections.abc import Mapping

from router.flow.traffic import Traffic
from serving.autoscaler import Scaler
from serving.fleet.publisher import FleetFaults
from serving.fleet.state import FleetState
from serving.plan.records import ModelState
from serving.plan.scaling import take_traffic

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
        """Scale the models on one report of their traffic. Return whether to plan at once."""
        scaled = {m.name: m for m in state.models if m.scaled and not m.removed}
        self._scalers = {n: self._scalers.get(n) or Scaler(self._faults.of(n)) for n in scaled}
        changes = [self._scale(scaled[n], traffic[n], now) for n in traffic if n in scaled]
        return any(changes)

    def _scale(self, model: ModelState, traffic: Traffic, now: float) -> bool:
        before = model.scaled
        faults = self._faults.of(model.name)
        earlier_faults = set(faults)
        for decision in take_traffic(model, self._scalers[model.name], traffic, now):
            logger.info("Scaling %s: %s", model.name, decision)
        model.scaling_log.problem = next((f.error for f in faults if f not in earlier_faults), None)
        waits_to_wake = bool(model.usage.queued) and model.revisions[model.target].sleeps
        return model.scaled != before or waits_to_wake
