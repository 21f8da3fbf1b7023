"""Which nodes are nearest to being empty, so that scaling down lets Ray's autoscaler remove one."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property

from serving.plan.records import ModelState, RoleReplica


class Occupancy:
    """Lasts one pass."""

    def __init__(self, servings: Collection[ModelState]) -> None:
        self._servings = servings

    def around(self, units: Iterable[RoleReplica]) -> tuple[float, str]:
        """The least goes first. The node's id keeps ties on one node."""
        nodes = {node for unit in units if unit.placement for node in unit.placement.nodes}
        return max(((self._held[node], node) for node in nodes), default=(0, ""))

    @cached_property
    def _held(self) -> Counter[str]:
        held = Counter[str]()
        for serving in self._servings:
            # A node with a model of fixed size will not empty, whatever the others do.
            weight = 1 if serving.scaled else 1000
            for unit in serving.units.values():
                if unit.live and unit.placement:
                    held.update(dict.fromkeys(unit.placement.nodes, weight))
        return held
