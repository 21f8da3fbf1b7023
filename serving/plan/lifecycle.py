"""Moves each unit along: start, drain, stop, release. Trouble is handed to `recovery`."""

from collections.abc import Container, Iterator, Mapping

from serving.plan import recovery
from serving.plan.actions import Action, Release, Start, Stop, Unplace
from serving.plan.groups import Group
from serving.plan.records import Leaving, ModelState, Node, RoleReplica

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
            lost = recovery.fail_lost(serving, unit, nodes)
            yield from lost or _leave(serving, unit, unit.leaving, busy, now)
        elif unit.id in uprooted:
            lost = recovery.fail_lost(serving, unit, nodes)
            yield from lost or recovery.evacuate(serving, group, unit)
        elif not unit.ready:
            yield from (trouble := recovery.recover(serving, group, unit, now))
            if not trouble and (group.established or not uprooted):
                yield from _start(serving, group, unit, now)


def _is_uprooted(unit: RoleReplica, nodes: Mapping[str, Node]) -> bool:
    used = unit.placement.nodes if unit.placement else ()
    return any(node not in nodes or nodes[node].draining for node in used)


def _start(serving: ModelState, group: Group, unit: RoleReplica, now: float) -> Iterator[Action]:
    """Nothing starts until Ray has granted the whole gang, and a gang gives up as a whole."""
    if unit.granted and group.may_start:
        idle = [replica.index for replica in unit.replicas if replica.phase == "idle"]
        if idle and recovery.is_due(serving, group, unit, now):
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
