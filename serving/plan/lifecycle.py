"""Starts, restarts and stops the role replicas that exist.

`advance` takes each replica of a group one step further, and `recover` restarts one that has
failed. A restart takes several passes: `Drain`, `Stop`, `Release`, and after the back-off `Start`.
The replica keeps its placement throughout. A sleeper is started by `turns`, when its GPU is free.
"""

from collections.abc import Container, Iterator, Mapping

from policies.settings import format_duration
from serving.plan.actions import (
    Action,
    Drain,
    Fail,
    Kill,
    Move,
    Release,
    Reset,
    Start,
    Stop,
    Unplace,
)
from serving.plan.records import Group, Leaving, ModelState, Node, RoleReplica

# Ray grants a placement in well under a second, unless someone else took the resources first.
GRANT_TIMEOUT = 15.0
# A replica whose processes have not stopped by then is released anyway, which kills their actors.
STOP_TIMEOUT = 20.0
# An engine ends with its actor, and its memory is free by then.
KILL_WAIT = 2.0


def advance(
    model: ModelState, group: Group, nodes: Mapping[str, Node], busy: Container[str], now: float
) -> Iterator[Action]:
    """Yield the next step for each of a group's replicas that is not simply serving or waiting."""
    losing_a_node = {replica.id for replica in group.live if _is_losing_a_node(replica, nodes)}
    for replica in group.replicas:
        if not replica.placement:
            if replica.leaving:
                yield Release(model, replica)
        elif replica.leaving:
            failures = _fail_on_lost_nodes(model, replica, nodes)
            yield from failures or _leave(model, replica, replica.leaving, busy, now)
        elif replica.id in losing_a_node:
            failures = _fail_on_lost_nodes(model, replica, nodes)
            yield from failures or _evacuate(model, group, replica)
        elif not replica.ready:
            if recovery := recover(model, group, replica, now):
                yield from recovery
            elif group.established or not losing_a_node:
                yield from _start(model, group, replica, now)


def recover(model: ModelState, group: Group, replica: RoleReplica, now: float) -> list[Action]:
    """Restart a replica that has failed, or fail the processes that are too slow to start.

    During the grace period a failed process is restarted alone, as a kubelet would restart its
    container. After it, the model's `recoveryPolicy` says what restarts. A sleeper always goes
    through a whole restart, which sees to it that its GPUs are free.
    """
    spec = model.spec
    since = replica.troubled_since
    grace_is_over = since is not None and now - since >= spec.restart_grace_period_seconds
    sleeper_failed = model.sleeps(replica) and replica.entry.phase == "failed"
    if sleeper_failed or (grace_is_over and spec.recovery_policy != "None"):
        return _restart(model, group, replica)
    if failed := [process for process in replica.processes if process.phase == "failed"]:
        return [Reset(model, replica, process.index) for process in failed]
    return _fail_slow_starts(model, replica, now)


def vacate(model: ModelState, replica: RoleReplica) -> Action:
    """Return the action that takes a replica off its nodes, to be placed again."""
    return Move(model, replica) if replica.started else Unplace(model, replica)


def _start(model: ModelState, group: Group, replica: RoleReplica, now: float) -> Iterator[Action]:
    """Start a replica's idle processes, or give its placement up if Ray does not grant it.

    Nothing starts until Ray has granted the whole gang, and a gang gives up as a whole.
    """
    if replica.granted and group.may_start:
        idle = [process.index for process in replica.processes if process.phase == "idle"]
        if idle and not model.sleeps(replica) and _back_off_is_over(model, group, replica, now):
            yield from (Start(model, replica, index) for index in idle)
    elif not replica.started and now - (group.asking_since or now) > GRANT_TIMEOUT:
        yield Unplace(model, replica)


def _leave(
    model: ModelState, replica: RoleReplica, leaving: Leaving, busy: Container[str], now: float
) -> Iterator[Action]:
    """Stop a draining replica once it is idle, and release it once it has stopped."""
    if leaving.stopping_since is None:
        has_requests = replica.entry.phase == "ready" and replica.entry.id in busy
        if not has_requests or now - leaving.since >= model.spec.drain_timeout:
            yield Stop(model, replica)
    else:
        running = any(process.running for process in replica.processes)
        if running and now - leaving.stopping_since < STOP_TIMEOUT:
            return
        entry = replica.entry
        if not model.sleeps(replica) or entry.phase == "stopped":
            yield Release(model, replica)
        elif entry.id:
            yield Kill(model, replica)
        elif now - entry.since >= KILL_WAIT:
            yield Release(model, replica)


def _restart(model: ModelState, group: Group, replica: RoleReplica) -> list[Action]:
    """Begin the restart of a replica, and of the started ones that restart with it."""
    return [
        Drain(model, other, "restarted")
        for other in _restart_together(model, group, replica)
        if other is replica or (other.started and not other.leaving)
    ]


def _restart_together(model: ModelState, group: Group, replica: RoleReplica) -> list[RoleReplica]:
    """Return the replicas that restart when this one fails, itself included."""
    return group.live if model.spec.recovery_policy == "ServingGroupRecreate" else [replica]


def _back_off_is_over(model: ModelState, group: Group, replica: RoleReplica, now: float) -> bool:
    """Return whether all the replicas that restart together have stopped and backed off."""
    together = _restart_together(model, group, replica)
    return all(now >= other.not_before and not other.leaving for other in together)


def _fail_slow_starts(model: ModelState, replica: RoleReplica, now: float) -> list[Action]:
    timeout = model.spec.startup_timeout
    failures: list[Action] = []
    for process in replica.processes:
        if process.phase == "starting" and now - process.since > timeout:
            why = f"was not ready within startupTimeout, {format_duration(timeout)}"
            with_output = f"{why}\n{process.message}".strip()
            failures.append(Fail(model, replica, process.index, with_output))
    return failures


def _is_losing_a_node(replica: RoleReplica, nodes: Mapping[str, Node]) -> bool:
    """Return whether any of a replica's nodes is gone, or is being drained by Ray."""
    used = replica.placement.nodes if replica.placement else ()
    return any(node not in nodes or nodes[node].draining for node in used)


def _fail_on_lost_nodes(
    model: ModelState, replica: RoleReplica, nodes: Mapping[str, Node]
) -> list[Action]:
    assert replica.placement
    return [
        Fail(model, replica, process.index, "lost its node")
        for process, node in zip(replica.processes, replica.placement.nodes, strict=True)
        if process.running and node not in nodes
    ]


def _evacuate(model: ModelState, group: Group, replica: RoleReplica) -> list[Action]:
    """Take a replica off a node that is gone or going.

    A placement group cannot lose one bundle, so the whole replica goes, whatever the policy.
    """
    if any(process.phase == "failed" for process in replica.processes):
        return _restart(model, group, replica)
    return [vacate(model, replica)]
