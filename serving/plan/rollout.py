"""Judges a new revision: it becomes the stable one, or its rollout stops."""

from collections.abc import Iterator, Sequence

from policies.units import format_duration
from serving.plan.actions import Action, Drain, Halt, Promote
from serving.plan.groups import Group
from serving.plan.records import Serving, Unit

# An engine that exits as it starts need not use up the whole `startupTimeout`.
FAILED_STARTS = 3


def is_on_trial(serving: Serving, unit: Unit) -> bool:
    """Whether it runs something that the last revision that worked did not."""
    if serving.stable is None or unit.revision != serving.target:
        return False
    role = unit.role
    if serving.spec.rolls_by_role:
        return serving.role_hash(serving.target, role) != serving.role_hash(serving.stable, role)
    return serving.target != serving.stable


def judge(serving: Serving, groups: Sequence[Group], now: float) -> Iterator[Action]:
    if serving.halted:
        yield from _give_up_on_trials(serving, groups)
    elif serving.rolling and (why := _reason_to_halt(serving, groups, now)):
        yield Halt(serving, why)
    elif _has_rolled_out(serving, groups):
        yield Promote(serving)


def _has_rolled_out(serving: Serving, groups: Sequence[Group]) -> bool:
    units, target = serving.units.values(), serving.target
    if serving.stable == target and all(unit.revision == target for unit in units):
        return False
    if not serving.spec.rolls_by_role:
        updated = all(unit.revision == target and unit.live for unit in units)
    else:
        updated = all(
            serving.role_hash(unit.revision, unit.role) == serving.role_hash(target, unit.role)
            and unit.live
            for unit in units
        )
    needed = {role.name for role in serving.spec.roles if role.replicas}
    return updated and needed <= {unit.role for unit in units if unit.ready}


def _reason_to_halt(serving: Serving, groups: Sequence[Group], now: float) -> str | None:
    timeout = serving.spec.startup_timeout
    late = f"within startupTimeout, {format_duration(timeout)}"
    # While an old unit drains, the GPUs that the new one waits for may be about to come free.
    freeing = any(not unit.live for unit in serving.units.values())
    waited_since = max(serving.changed_at, serving.released_at)
    overdue = not freeing and now - waited_since > timeout
    for group in groups:
        for unit in group.live:
            if unit.has_worked or not is_on_trial(serving, unit):
                continue
            if unit.failures >= FAILED_STARTS or (
                unit.failures and now - unit.created_at > timeout
            ):
                return unit.last_failure
            needed = serving.spec.rolls_by_role or not group.ready
            if unit.lacks and needed and overdue and now - unit.created_at > timeout:
                return f"it was not placed {late}: {unit.lacks}"
    return f"it was not placed {late}: {serving.blocked}" if serving.blocked and overdue else None


def _give_up_on_trials(serving: Serving, groups: Sequence[Group]) -> Iterator[Action]:
    """What is up stays up. The rest makes way for the revision that worked."""
    for group in groups:
        for unit in group.live:
            up = unit.ready if serving.spec.rolls_by_role else group.ready
            if not up and is_on_trial(serving, unit):
                yield Drain(serving, unit, "replaced")
