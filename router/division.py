"""How an app's models are divided among its Routers.

The first Router is the one that gateways find through Serve. It gives them the config and the other
Routers' addresses, and answers the admin routes.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

FIRST = 0


@dataclass(frozen=True)
class Division:
    """Which Router has each model's queues. Only a deploy, which replaces them all, changes it."""

    routers: int = 1
    placed: dict[str, int] = field(default_factory=dict)  # the models of the deployed file

    @classmethod
    def balanced(cls, routers: int, sizes: Mapping[str, int]) -> "Division":
        """Give each model, the largest first, to the Router that has the least so far."""
        if routers == 1:
            return cls()
        loads = [0] * routers
        placed = {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            placed[name] = lightest = loads.index(min(loads))
            loads[lightest] += max(sizes[name], 1)
        return cls(routers, placed)

    def router_of(self, model: str) -> int:
        """Return the index of a model's Router. One that was added live goes by its name."""
        return self.placed.get(model, zlib.crc32(model.encode()) % self.routers)


@dataclass(frozen=True)
class Seat:
    """One Router's place in a division."""

    index: int = FIRST
    division: Division = field(default_factory=Division)

    def has(self, model: str) -> bool:
        return self.division.router_of(model) == self.index


ALONE = Seat()
