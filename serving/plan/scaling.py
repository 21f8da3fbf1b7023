"""Brings a report of a model's traffic into its records, by way of its autoscaler."""

from router.flow.traffic import Traffic
from serving.autoscaler import ASSUMED_COLD_START, Decision, Scaler, Supply
from serving.plan.records import ModelState

# A policy that has yet to learn a replica's capacity asks for all that there are. So a sleeper
# needs a second GPU only if it has also been at work for this share of the last minute.
BUSY_USE = 0.25


def take_traffic(
    model: ModelState,
    scaler: Scaler,
    traffic: Traffic,
    now: float,
    assumed_cold_start: float = ASSUMED_COLD_START,
) -> list[Decision]:
    """Record an autoscaled model's usage and new counts. Return a decision for each change."""
    assert model.scaled
    supplies = {
        role.name: _supply(model, role.name, now, assumed_cold_start) for role in model.spec.roles
    }
    model.scaled, decisions = scaler.decide(model.spec, model.scaled, supplies, traffic)
    model.in_use = scaler.in_use
    usage = model.usage
    usage.note(traffic, now)
    usage.needed = scaler.needed
    if model.spec.sleep and usage.short_use < BUSY_USE:
        usage.needed = {role: min(count, 1) for role, count in usage.needed.items()}
    for decision in decisions:
        model.scaling_log.add(decision, now)
    return decisions


def _supply(model: ModelState, role: str, now: float, assumed_cold_start: float) -> Supply:
    """Count a role's ready and starting replicas. One that will get no node is not starting."""
    replicas = [r for r in model.role_replicas if r.role == role and r.live]
    starting = [r for r in replicas if not r.ready and (r.placement or not r.no_node_coming)]
    return Supply(
        ready=sum(1 for replica in replicas if replica.ready),
        starting_for=tuple(now - replica.ordered_at for replica in starting),
        cold_start=model.cold_starts.get(role, assumed_cold_start),
        unplaceable=sum(1 for r in replicas if r.no_node_coming and not r.placement),
    )
