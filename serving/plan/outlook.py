"""What a request should expect of a model that has no ready replica."""

from router.flow.messages import Outlook
from serving.plan.records import Serving, Unit
from serving.plan.rollout import FAILED_STARTS


def outlook_of(serving: Serving) -> Outlook:
    live = [unit for unit in serving.units.values() if unit.live]
    stuck = [unit for unit in live if _is_stuck(unit)]
    why = next(filter(None, (_trouble(serving, unit) for unit in (*stuck, *live))), "")
    if not serving.scaled:
        return Outlook(why=why)
    # A group needs all of its roles, and a model needs only one of its groups.
    roles = {(unit.group, unit.role) for unit in live}
    coming = {(unit.group, unit.role) for unit in live if not _is_stuck(unit)}
    if not live or {group for group, _ in roles} - {group for group, _ in roles - coming}:
        return Outlook(patience=serving.spec.startup_timeout, why=why)
    return Outlook(hopeless=all(unit.too_large or unit.placement for unit in stuck), why=why)


def _is_stuck(unit: Unit) -> bool:
    if unit.placement:
        return not unit.ready and unit.failures >= FAILED_STARTS
    return unit.no_node_coming and not unit.held


def _trouble(serving: Serving, unit: Unit) -> str:
    """For any caller to read, so without what the engine printed."""
    if unit.placement:
        return f"{unit.last_failure.splitlines()[0]}." if unit.failures and not unit.ready else ""
    if unit.too_large and unit.no_node_coming:
        return f"It cannot be placed: {serving.wait_of(unit)}."
    if unit.lacks and unit.no_node_coming:
        return "The cluster has no room for one, and no node can be added."
    return "It is waiting for a node." if unit.lacks else ""
