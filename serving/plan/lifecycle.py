"""Moves each unit along: start, recover, drain, stop, release."""

from collections.abc import Container, Iterator, Mapping

from policies.units import format_duration
from serving.plan.actions import Action, Drain, Fail, Release, Reset, Start, Stop, Unplace
from serving.plan.groups import Group
from serving.plan.records import Leaving, Node, Serving, Unit

# Ray grants a placement in well under a second, unless someone else took the room first.
GRANT_TIMEOUT = 15.0
STOP_TIMEOUT = 20.0

_RUNNING = ("starting", "ready")


def advance(
    serving: Serving, group: Group, nodes: Mapping[str, Node], busy: Container[str], now: float
) -> Iterator[Action]:
    for unit in group.units:
        if not unit.placement:
            if unit.leaving:
                yield Release(serving, unit)
        elif lost := _lost_with_their_node(unit, nodes):
            yield from (Fail(serving, unit, index, "lost its node") for index in lost)
        elif unit.leaving:
            yield from _leave(serving, unit, unit.leaving, busy, now)
        elif any(node not in nodes or nodes[node].draining for node in unit.placement.nodes):
            yield from _move_away(serving, group, unit, nodes)
        elif not unit.ready:
            yield from _bring_up(serving, group, unit, now)


def _lost_with_their_node(unit: Unit, nodes: Mapping[str, Node]) -> list[int]:
    assert unit.placement
    return [
        replica.index
        for replica, node in zip(unit.replicas, unit.placement.nodes, strict=True)
        if node not in nodes and replica.phase in _RUNNING
    ]


def _leave(
    serving: Serving, unit: Unit, leaving: Leaving, busy: Container[str], now: float
) -> Iterator[Action]:
    entry = unit.replicas[0]
    if leaving.stopping_since is None:
        in_use = entry.phase == "ready" and entry.id in busy
        if not in_use or now - leaving.since >= serving.spec.drain_timeout:
            yield Stop(serving, unit)
    elif now - leaving.stopping_since >= STOP_TIMEOUT or all(
        replica.phase not in _RUNNING for replica in unit.replicas
    ):
        yield Release(serving, unit)


def _move_away(
    serving: Serving, group: Group, unit: Unit, nodes: Mapping[str, Node]
) -> Iterator[Action]:
    """A placement cannot lose one bundle, so the whole unit moves, whatever the policy."""
    if not unit.started:
        yield Unplace(serving, unit)
    elif any(replica.phase == "failed" for replica in unit.replicas):
        yield from _restart(serving, group, unit)
    else:
        yield Drain(serving, unit, "removed")  # its successor can start while it drains


def _bring_up(serving: Serving, group: Group, unit: Unit, now: float) -> Iterator[Action]:
    spec = serving.spec
    failed = [replica.index for replica in unit.replicas if replica.phase == "failed"]
    # In its grace period a replica is restarted alone, as a kubelet would restart its container.
    grace_over = (
        unit.troubled_since is not None
        and now - unit.troubled_since >= spec.restart_grace_period_seconds
    )
    if grace_over and spec.recovery_policy != "None":
        yield from _restart(serving, group, unit)
    elif failed:
        yield from (Reset(serving, unit, index) for index in failed)
    else:
        yield from _start(serving, group, unit, now)
        for replica in unit.replicas:
            if replica.phase == "starting" and now - replica.since > spec.startup_timeout:
                why = (
                    f"was not ready within startupTimeout, {format_duration(spec.startup_timeout)}"
                )
                yield Fail(serving, unit, replica.index, f"{why}\n{replica.message}".strip())


def _restart(serving: Serving, group: Group, unit: Unit) -> Iterator[Action]:
    whole_group = serving.spec.recovery_policy == "ServingGroupRecreate"
    for member in group.live if whole_group else [unit]:
        if member.started or member is unit:
            yield Drain(serving, member, "restarted")


def _start(serving: Serving, group: Group, unit: Unit, now: float) -> Iterator[Action]:
    """Nothing starts until Ray has granted the whole gang."""
    pending = [u.placement for u in group.live if u.placement and not u.placement.granted]
    if pending:
        if not unit.started and now - min(placement.since for placement in pending) > GRANT_TIMEOUT:
            yield Unplace(serving, unit)
        return
    together = group.live if serving.spec.recovery_policy == "ServingGroupRecreate" else [unit]
    due = all(now >= member.not_before and not member.leaving for member in together)
    if due and not group.gang_to_place():
        yield from (Start(serving, unit, r.index) for r in unit.replicas if r.phase == "idle")
