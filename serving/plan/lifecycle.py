"""Moves each unit along: start, drain, stop, release. Trouble is handed to `recovery`."""

from collections.abc import Container, Iterator, Mapping

from policies.settings import format_duration
from serving.plan.actions import Action, Drain, Fail, Move, Release, Reset, Start, Stop, Unplace
from serving.plan.records import Group, Leaving, ModelState, Node, RoleReplica

# MERGED recovery:
# MERGED What becomes of a unit that has failed, or whose node is gone or going.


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


# Ray grants a placement in well under a second, unless someone else took the room first.
GRANT_TIMEOUT = 15.0
STOP_TIMEOUT = 20.0


def advance(
    serving: ModelState, group: Group, nodes: Mapping[str, Node], busy: Container[str], now: float
) -> Iterator[Action]:
    uprooted = {unit.id for unit in group.live if _is_uprooted(unit, nodes)}
    for unit in group.units:
        if not unit.placement:
            if unit.leaving:
                yield Release(serving, unit)
        elif unit.leaving:
            lost = fail_lost(serving, unit, nodes)
            yield from lost or _leave(serving, unit, unit.leaving, busy, now)
        elif unit.id in uprooted:
            lost = fail_lost(serving, unit, nodes)
            yield from lost or evacuate(serving, group, unit)
        elif not unit.ready:
            yield from (trouble := recover(serving, group, unit, now))
            if not trouble and (group.established or not uprooted):
                yield from _start(serving, group, unit, now)


def _is_uprooted(unit: RoleReplica, nodes: Mapping[str, Node]) -> bool:
    used = unit.placement.nodes if unit.placement else ()
    return any(node not in nodes or nodes[node].draining for node in used)


def _start(serving: ModelState, group: Group, unit: RoleReplica, now: float) -> Iterator[Action]:
    """Nothing starts until Ray has granted the whole gang, and a gang gives up as a whole."""
    if unit.granted and group.may_start:
        idle = [replica.index for replica in unit.replicas if replica.phase == "idle"]
        if idle and is_due(serving, group, unit, now):
            yield from (Start(serving, unit, index) for index in idle)
    elif not unit.started and now - (group.asking_since or now) > GRANT_TIMEOUT:
        yield Unplace(serving, unit)


def _leave(
    serving: ModelState, unit: RoleReplica, leaving: Leaving, busy: Container[str], now: float
) -> Iterator[Action]:
    if leaving.stopping_since is None:
        entry = unit.replicas[0]
        in_use = entry.phase == "ready" and entry.id in busy
        if not in_use or now - leaving.since >= serving.spec.drain_timeout:
            yield Stop(serving, unit)
    else:
        running = any(replica.running for replica in unit.replicas)
        if not running or now - leaving.stopping_since >= STOP_TIMEOUT:
            yield Release(serving, unit)
