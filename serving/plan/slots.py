"""Scaling and rolling updates over numbered slots: a model's groups, or a group's units of a role.

A successor takes its predecessor's number, beside it during a surge. So numbers stay dense, and a
partition always means the same slots.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from serving.config.rollout import Budget
from serving.plan.records import Cause, Unit


@dataclass(slots=True)
class Member:
    index: int
    units: Sequence[Unit]
    current: bool
    serving: bool  # it answers requests
    ready: bool  # and is complete enough to take over from another


@dataclass(slots=True)
class Changes:
    fill: list[int] = field(default_factory=list)
    retire: list[tuple[Member, Cause]] = field(default_factory=list)
    blocked: bool = False  # the next step of a rollout cannot be placed


# Whether one more would fit, beside this member or in its place. Yes takes the room.
Fits = Callable[[Member, bool], bool]


def converge(
    members: Sequence[Member], draining: int, wanted: int, budget: Budget, fits: Fits
) -> Changes:
    """`draining` counts members that were replaced and are not yet gone: they use up surge."""
    changes = Changes()
    slots = _pair_up(members, changes)
    surplus = max(len(slots) - wanted, 0)
    for index in heapq.nsmallest(surplus, slots, key=lambda i: _worth(slots[i], budget)):
        changes.retire += [(member, "removed") for member in slots.pop(index)]
    room = wanted + budget.surge - draining - sum(map(len, slots.values()))
    free = (index for index in itertools.count() if index not in slots)
    changes.fill = list(itertools.islice(free, max(min(wanted - len(slots), room), 0)))
    if not changes.retire:
        _roll(slots, draining, wanted, room - len(changes.fill), budget, fits, changes)
    return changes


def _pair_up(members: Sequence[Member], changes: Changes) -> dict[int, list[Member]]:
    """At most one outdated and one current member a slot, in that order."""
    slots: dict[int, list[Member]] = {}
    for member in members:
        slots.setdefault(member.index, []).append(member)
    for index, slot in slots.items():
        if len(slot) > 1:
            best = {m.current: m for m in sorted(slot, key=lambda m: (m.serving, m.ready))}
            changes.retire += [(m, "replaced") for m in slot if m is not best[m.current]]
            slots[index] = [best[current] for current in sorted(best)]
    return slots


def _worth(slot: list[Member], budget: Budget) -> tuple[int, ...]:
    first = slot[0]
    placed = any(unit.placement for unit in first.units)
    serving = any(member.serving for member in slot)
    return serving, first.index < budget.partition, placed, first.current, -first.index


def _roll(
    slots: dict[int, list[Member]],
    draining: int,
    wanted: int,
    room: int,
    budget: Budget,
    fits: Fits,
    changes: Changes,
) -> None:
    outdated = [slot for slot in slots.values() if not slot[0].current]
    if not outdated:
        return
    pending = any(slot[-1].current and not slot[-1].ready for slot in slots.values())
    pending |= bool(changes.fill)
    busy = pending or draining > 0 or any(len(slot) > 1 for slot in outdated)
    available = sum(slot[-1].ready or _still_serves(slot) for slot in slots.values())
    spare = available - (wanted - budget.unavailable)
    for old, *successor in sorted(outdated, key=lambda slot: (slot[0].serving, -slot[0].index)):
        if successor:
            stuck = all(unit.lacks for unit in successor[0].units[:1])
            if successor[0].ready or (stuck and not old.serving):
                changes.retire.append((old, "replaced"))
            elif stuck and spare > 0 and fits(old, True):
                changes.retire.append((old, "replaced"))
                spare -= 1
        elif not old.serving:
            # While the new revision has yet to come up, the old one is still worth recovering.
            if not pending:
                changes.retire.append((old, "replaced"))
        elif not (budget.cautious and (busy or changes.retire)):
            if room > 0 and fits(old, False):
                changes.fill.append(old.index)
                room, busy = room - 1, True
            elif spare > 0 and fits(old, True):
                changes.retire.append((old, "replaced"))
                spare -= 1
            elif not any(len(slot) > 1 for slot in outdated):
                changes.blocked = not (busy or changes.retire)
                return


def _still_serves(slot: list[Member]) -> bool:
    return slot[0].serving and not slot[0].current
