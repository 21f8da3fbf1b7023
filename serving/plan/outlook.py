"""What a request should expect of a model that has no replica to take it."""

from router.flow.events import Outlook
from serving.plan.records import ModelState, RoleReplica, can_answer
from serving.plan.rollout import FAILED_STARTS


def outlook_of(model: ModelState) -> Outlook:
    """Return what a request should expect of a model while it has no ready replica."""
    live = [replica for replica in model.role_replicas if replica.live]
    stuck = [replica for replica in live if _is_stuck(model, replica)]
    why = next(filter(None, (_why_not_ready(model, replica) for replica in (*stuck, *live))), "")
    if not (model.scaled and _may_scale_up(model)):
        return Outlook(why=why)
    # A group needs all of its roles, and a model needs only one of its groups.
    roles = {(replica.group, replica.role) for replica in live}
    coming = {(replica.group, replica.role) for replica in live if not _is_stuck(model, replica)}
    stuck_groups = {group for group, _ in roles - coming}
    if not live or any(replica.group not in stuck_groups for replica in live):
        return Outlook(patience=model.spec.startup_timeout, why=why, sleep=_sleep_of(live))
    return Outlook(hopeless=all(r.too_large or r.placement for r in stuck), why=why)


def _sleep_of(live: list[RoleReplica]) -> str:
    """Return "waking" or "asleep" if a model has engines and none is awake, and otherwise ""."""
    turns = {replica.turn for replica in live if replica.ready}
    if not turns or "awake" in turns:
        return ""
    return "waking" if "waking" in turns else "asleep"


def _may_scale_up(model: ModelState) -> bool:
    """Return whether the config allows enough replicas to answer a request.

    A fixed `replicas: 0` stops a model, whatever else of it is autoscaled.
    """
    spec = model.spec
    return spec.replica_range.most > 0 and can_answer(
        role.name for role in spec.roles if role.replica_range.most
    )


def _is_stuck(model: ModelState, replica: RoleReplica) -> bool:
    """Return whether a replica keeps failing to start, or has nowhere to be placed."""
    if not replica.placement:
        return replica.no_node_coming and not replica.held
    # A new revision that never starts is not stuck: it makes way for the one that worked.
    stable = model.stable
    will_fall_back = stable and not (replica.has_worked or model.is_on_revision(replica, stable))
    return not (replica.ready or will_fall_back) and replica.failures >= FAILED_STARTS


def _why_not_ready(model: ModelState, replica: RoleReplica) -> str:
    """Return a sentence that any caller may read, and so without what the engine printed."""
    if replica.placement:
        failing = replica.failures and not replica.ready
        return f"{replica.last_failure.splitlines()[0]}." if failing else ""
    if replica.too_large and replica.no_node_coming:
        return f"It cannot be placed: {model.why_waiting(replica)}."
    if replica.lacks and replica.no_node_coming:
        return "The cluster has no room for one, and no node can be added."
    return "It is waiting for a node." if replica.lacks else ""
