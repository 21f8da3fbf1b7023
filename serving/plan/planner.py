"""Records, nodes, traffic and time in; actions out. Scaling, rollout and recovery are cases of it.

A pass takes one step for each model, so every decision rests on records that no other action of
that pass has changed. The reconciler applies them and plans again at once. The most urgent first:

1. `lifecycle` and `recovery`: start, restart, stop and release the units that there are.
2. `rollout`: promote the new revision, or halt it.
3. `scaling`: have the right number of groups and units.
4. `placing` and `competing`: find nodes for those that wait, or make way for them.
5. `rolling`: with the room that is left, give outdated ones their successors.
"""

from collections.abc import Collection, Container, Mapping

from serving.plan.actions import Action
from serving.plan.capacity import Capacity
from serving.plan.competing import beyond_minimum
from serving.plan.groups import Group, groups_of
from serving.plan.lifecycle import advance
from serving.plan.occupancy import Occupancy
from serving.plan.placing import Placer
from serving.plan.records import ModelState, Node, out_of_reach
from serving.plan.rollout import judge
from serving.plan.shaping import Shaper


def plan(
    servings: Collection[ModelState], nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    """`busy` holds the ids of the entries that may have a request running."""
    actions, calm, occupancy = [], [], Occupancy(servings)
    for serving in servings:
        shaper = Shaper(serving, groups_of(serving), now, occupancy)
        if step := _urgent_step(shaper, nodes, busy, now):
            actions += step
        else:
            calm.append(shaper)

    capacity = Capacity(nodes.values(), servings)
    actions += Placer(capacity, servings, now).place([(s.serving, s.groups) for s in calm])
    stepped = {action.serving.name for action in actions}
    for shaper in calm:
        if shaper.serving.name not in stepped:
            actions += shaper.roll(capacity)
    return actions


def is_settled(serving: ModelState, nodes: Mapping[str, Node], now: float) -> bool:
    """Whether it is up as its spec says. What is beyond a gang or a minimum may never fit."""
    shaper = Shaper(serving, groups_of(serving), now)
    spare = {unit.id for units in beyond_minimum(serving, shaper.groups) for unit in units}
    owed = (g for g in shaper.groups if not (out_of_reach(g.units) and _within(g, spare)))
    return (
        all(group.ready and len(group.live) == len(group.units) for group in owed)
        and not any(unit.claim and not unit.no_node_coming for unit in serving.units.values())
        and not any(row.outdated() for row in shaper.rows())
        and not _urgent_step(shaper, nodes, (), now)
    )


def _within(group: Group, ids: Container[str]) -> bool:
    return all(unit.id in ids for unit in group.units)


def _urgent_step(
    shaper: Shaper, nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    serving, groups = shaper.serving, shaper.groups
    moves = [action for group in groups for action in advance(serving, group, nodes, busy, now)]
    return moves or judge(serving, groups, now) or shaper.scale()
