"""Records, nodes, traffic and time in; actions out. Scaling, rollout and recovery are cases of it.

A pass takes one step for each model, the most urgent first, so every decision rests on records that
no other action of that pass has changed. The reconciler applies them and plans again at once.
"""

from collections.abc import Collection, Container, Mapping

from serving.plan.actions import Action, Block
from serving.plan.capacity import Capacity
from serving.plan.groups import Counts, groups_of
from serving.plan.lifecycle import advance
from serving.plan.placing import Placer
from serving.plan.records import Node, Serving
from serving.plan.rollout import judge
from serving.plan.shaping import Shaper


def plan(
    servings: Collection[Serving], nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    """`busy` holds the ids of the entries that may have a request running."""
    actions: list[Action] = []
    calm = []
    for serving in servings:
        counts = Counts(serving)
        groups = groups_of(serving, counts)
        step = [action for group in groups for action in advance(serving, group, nodes, busy, now)]
        actions += (step := step or list(judge(serving, groups, now)))
        if not step:
            calm.append((serving, counts, groups))

    capacity = Capacity(nodes.values(), servings)
    placing = list(Placer(capacity).place([(s, g) for s, _, groups in calm for g in groups]))
    actions += placing
    placed = {action.serving.name for action in placing}
    for serving, counts, groups in calm:
        if serving.name not in placed:
            shaper = Shaper(serving, counts, capacity, now)
            actions += shaper.shape(groups)
            if shaper.blocked != serving.blocked:
                actions.append(Block(serving, shaper.blocked))
    return actions
