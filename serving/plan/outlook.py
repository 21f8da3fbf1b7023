"""What a request should expect of a model that has no ready replica."""

from router.flow.messages import Outlook
from serving.plan.groups import can_answer
from serving.plan.records import ModelState, RoleReplica
from serving.plan.rollout import FAILED_STARTS


def outlook_of(serving: ModelState) -> Outlook:
    live = [unit for unit in serving.units.values() if unit.live]
    stuck = [unit for unit in live if _is_stuck(serving, unit)]
    why = next(filter(None, (_trouble(serving, unit) for unit in (*stuck, *live))), "")
    if not (serving.scaled and _may_grow(serving)):
        return Outlook(why=why)
    # A group needs all of its roles, and a model needs only one of its groups.
    roles = {(unit.group, unit.role) for unit in live}
    coming = {(unit.group, unit.role) for unit in live if not _is_stuck(serving, unit)}
    if not live or {group for group, _ in roles} - {group for group, _ in roles - coming}:
        return Outlook(patience=serving.spec.startup_timeout, why=why)
    return Outlook(hopeless=all(unit.too_large or unit.placement for unit in stuck), why=why)


def _may_grow(serving: ModelState) -> bool:
    """A fixed `replicas: 0` stops a model, whatever else of it is autoscaled."""
    spec = serving.spec
    return spec.range.most > 0 and can_answer(role.name for role in spec.roles if role.range.most)


def _is_stuck(serving: ModelState, unit: RoleReplica) -> bool:
    if unit.placement:
        # A new revision that never starts makes way for the one that worked.
        on_trial = serving.stable and not (unit.has_worked or serving.runs(unit, serving.stable))
        return not (unit.ready or on_trial) and unit.failures >= FAILED_STARTS
    return unit.no_node_coming and not unit.held


def _trouble(serving: ModelState, unit: RoleReplica) -> str:
    """For any caller to read, so without what the engine printed."""
    if unit.placement:
        return f"{unit.last_failure.splitlines()[0]}." if unit.failures and not unit.ready else ""
    if unit.too_large and unit.no_node_coming:
        return f"It cannot be placed: {serving.wait_of(unit)}."
    if unit.lacks and unit.no_node_coming:
        return "The cluster has no room for one, and no node can be added."
    return "It is waiting for a node." if unit.lacks else ""
