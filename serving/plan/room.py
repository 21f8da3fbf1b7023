"""What is free on one node."""

import itertools
import math
from typing import NamedTuple

from serving.config.role import Bundle
from serving.plan.records import Node

_EPSILON = 1e-6


class Spot(NamedTuple):
    node: str
    device: int


class NodeResources:
    """A fraction must come from one GPU, so two of 0.6 leave no room for 0.8 on a node of two."""

    __slots__ = ("_shared", "_unused", "cpus", "gpus", "node")

    def __init__(self, node: Node) -> None:
        self.node, self.cpus, self.gpus = node, node.cpus, node.gpus
        self._unused = node.gpus
        self._shared: dict[int, float] = {}  # how much of each partly used GPU is taken

    def matches(self, bundle: Bundle) -> bool:
        return all(self.node.labels.get(key) == value for key, value in bundle.labels)

    def fits(self, bundle: Bundle) -> bool:
        if self.gpus < bundle.gpus - _EPSILON or self.cpus < bundle.cpus - _EPSILON:
            return False
        if bundle.labels and not self.matches(bundle):
            return False
        return self._unused >= bundle.gpus or bool(self._shared_with_room(bundle))

    def device_for(self, bundle: Bundle) -> int:
        """The fullest GPU that has room, as Ray chooses."""
        if shared := self._shared_with_room(bundle):
            return max(shared, key=self._shared.__getitem__)
        return next(device for device in itertools.count() if device not in self._shared)

    def use(self, bundle: Bundle, device: int, sign: int) -> None:
        """A sign of -1 gives it back."""
        self.cpus -= sign * bundle.cpus
        self.gpus -= sign * bundle.gpus
        if not 0 < bundle.gpus < 1:
            self._unused -= sign * bundle.gpus
            return
        self._unused += device in self._shared
        if (taken := self._shared.pop(device, 0) + sign * bundle.gpus) > _EPSILON:
            self._shared[device] = taken
            self._unused -= 1

    def heed_ray(self) -> None:
        """Ray's own count includes other users of the cluster, but lags our reservations."""
        self.cpus = min(self.cpus, self.node.free_cpus)
        self.gpus = min(self.gpus, self.node.free_gpus)

    def close(self) -> None:
        self.cpus = self.gpus = -math.inf

    def largest_share(self) -> float:
        """The most GPU that one bundle could have."""
        partly_used = (1 - taken for taken in self._shared.values())
        return max(min(self.gpus, max([self._unused, *partly_used])), 0)

    def _shared_with_room(self, bundle: Bundle) -> list[int]:
        return [d for d, taken in self._shared.items() if taken + bundle.gpus <= 1 + _EPSILON]
