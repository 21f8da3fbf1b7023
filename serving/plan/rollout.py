"""Judges a new revision: it becomes the stable one, or its rollout stops."""

from collections.abc import Iterator, Sequence

from policies.units import format_duration
from serving.plan.actions import Action, Halt, Promote
from serving.plan.groups import Group
from serving.plan.records import ModelState, RoleReplica

# An engine that exits as it starts need not use up the whole `startupTimeout`.
FAILED_STARTS = 3


def judge(serving: ModelState, groups: Sequence[Group], now: float) -> list[Action]:
    if serving.halted:
        return []
    if _has_rolled_out(serving, groups):
        return [Promote(serving)]
    if serving.rolling and (why := next(_reasons_to_halt(serving, groups, now), None)):
        return [Halt(serving, why)]
    return []


def _has_rolled_out(serving: ModelState, groups: Sequence[Group]) -> bool:
    units, target = [unit for group in groups for unit in group.live], serving.target
    if serving.stable == target and all(unit.revision == target for unit in units):
        return False
    updated = all(serving.runs(unit, target) for unit in units)
    return updated and any(group.ready for group in groups)


def _reasons_to_halt(serving: ModelState, groups: Sequence[Group], now: float) -> Iterator[str]:
    timeout = serving.spec.startup_timeout
    not_placed = f"it was not placed within startupTimeout, {format_duration(timeout)}"
    # While an old unit drains, the GPUs that the new one waits for may be about to come free.
    draining = any(not unit.live for unit in serving.units.values())
    stalled = not draining and now - serving.progressed_at > timeout
    for group, unit in _on_trial(serving, groups):
        if _keeps_failing(unit, timeout, now):
            yield unit.last_failure
        overdue = stalled and not group.ready and now - unit.created_at > timeout
        if overdue and (wait := serving.wait_of(unit)):
            yield f"{not_placed}: {wait}"
    if stalled and serving.blocked:
        yield f"{not_placed}: {serving.blocked}"


def _on_trial(serving: ModelState, groups: Sequence[Group]) -> Iterator[tuple[Group, RoleReplica]]:
    """Units that have yet to work, and run something that the stable revision did not."""
    for group in groups:
        for unit in group.live:
            new = not unit.has_worked and serving.runs(unit, serving.target)
            if new and not serving.runs(unit, serving.stable):
                yield group, unit


def _keeps_failing(unit: RoleReplica, timeout: float, now: float) -> bool:
    out_of_time = unit.placement is not None and now - unit.placement.since > timeout
    return unit.failures >= (1 if out_of_time else FAILED_STARTS)
