"""What becomes of a unit that has failed, or whose node is gone or going."""

from collections.abc import Mapping

from policies.units import format_duration
from serving.plan.actions import Action, Drain, Fail, Move, Reset, Unplace
from serving.plan.groups import Group
from serving.plan.records import ModelState, Node, RoleReplica


def recover(serving: ModelState, group: Group, unit: RoleReplica, now: float) -> list[Action]:
    spec = serving.spec
    since, grace = unit.troubled_since, spec.restart_grace_period_seconds
    if since is not None and now - since >= grace and spec.recovery_policy != "None":
        return _restart(serving, group, unit)
    # In its grace period a replica is restarted alone, as a kubelet would restart its container.
    if failed := [replica for replica in unit.replicas if replica.phase == "failed"]:
        return [Reset(serving, unit, replica.index) for replica in failed]
    return _fail_late(serving, unit, now)


def is_due(serving: ModelState, group: Group, unit: RoleReplica, now: float) -> bool:
    """Whether its back-off is over, and all that restarts with it has stopped."""
    return all(now >= u.not_before and not u.leaving for u in _fate_sharers(serving, group, unit))


def fail_lost(serving: ModelState, unit: RoleReplica, nodes: Mapping[str, Node]) -> list[Action]:
    assert unit.placement
    return [
        Fail(serving, unit, replica.index, "lost its node")
        for replica, node in zip(unit.replicas, unit.placement.nodes, strict=True)
        if replica.running and node not in nodes
    ]


def evacuate(serving: ModelState, group: Group, unit: RoleReplica) -> list[Action]:
    """A placement cannot lose one bundle, so the whole unit goes, whatever the policy."""
    if any(replica.phase == "failed" for replica in unit.replicas):
        return _restart(serving, group, unit)
    return [vacate(serving, unit)]


def vacate(serving: ModelState, unit: RoleReplica) -> Action:
    return Move(serving, unit) if unit.started else Unplace(serving, unit)


def _restart(serving: ModelState, group: Group, unit: RoleReplica) -> list[Action]:
    return [
        Drain(serving, other, "restarted")
        for other in _fate_sharers(serving, group, unit)
        if other is unit or (other.started and not other.leaving)
    ]


def _fate_sharers(serving: ModelState, group: Group, unit: RoleReplica) -> list[RoleReplica]:
    return group.live if serving.spec.recovery_policy == "ServingGroupRecreate" else [unit]


def _fail_late(serving: ModelState, unit: RoleReplica, now: float) -> list[Action]:
    timeout = serving.spec.startup_timeout
    failures: list[Action] = []
    for replica in unit.replicas:
        if replica.phase == "starting" and now - replica.since > timeout:
            why = f"was not ready within startupTimeout, {format_duration(timeout)}"
            failures.append(Fail(serving, unit, replica.index, f"{why}\n{replica.message}".strip()))
    return failures
