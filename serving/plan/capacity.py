"""Packs units onto nodes.

Ray's placement groups are atomic but cannot shrink, so one for a whole gang would hold the GPUs of
every role replica that was scaled away. So each unit has its own, pinned to the nodes chosen here,
and all-or-nothing is decided here too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from serving.config.model import NetworkTopology, TopologyPolicy
from serving.config.role import Bundle
from serving.plan.records import Node, Serving, Unit

_EPSILON = 1e-6

Shape = Sequence[Bundle]  # one unit's


@dataclass(slots=True)
class _Room:
    node: Node
    cpus: float
    gpus: float


class Capacity:
    """What is free, less what this pass has promised so far."""

    def __init__(self, nodes: Iterable[Node], servings: Iterable[Serving]) -> None:
        self._rooms = {n.id: _Room(n, n.cpus, n.gpus) for n in nodes if not n.draining}
        self._taken: list[tuple[_Room, Bundle, int]] = []
        for serving in servings:
            for unit in serving.units.values():
                self._shift(serving, unit, -1)
        # Ray's own figure includes other users of the cluster, but lags our reservations.
        for room in self._rooms.values():
            room.cpus = min(room.cpus, room.node.free_cpus)
            room.gpus = min(room.gpus, room.node.free_gpus)
        self._taken.clear()

    def take(
        self,
        shapes: Sequence[Shape],
        topology: NetworkTopology,
        beside: str | None = None,
        freeing: Iterable[tuple[Serving, Unit]] = (),
    ) -> list[list[str]] | None:
        """A node for every bundle of every shape, or None with nothing taken.

        `beside` is a node that the group already uses. `freeing` counts those units as gone.
        """
        mark = len(self._taken)
        for serving, unit in freeing:
            self._shift(serving, unit, +1)
        anchor = self._rooms.get(beside) if beside else None
        placed = self._in_one_domain(
            list(self._rooms.values()),
            topology.group_policy,
            lambda rooms: self._take_all(shapes, rooms, topology.role_policy),
            anchor.node if anchor else None,
        )
        if placed is None:
            self._undo(mark)
        return placed

    def free(self, serving: Serving, unit: Unit) -> None:
        self._shift(serving, unit, +1)

    def lacking(self, shapes: Sequence[Shape], topology: NetworkTopology) -> str:
        bundles = [bundle for shape in shapes for bundle in shape]
        for bundle in bundles:
            if bundle.labels and not any(_matches(r.node, bundle) for r in self._rooms.values()):
                return "no node has " + ", ".join(f"{key}={value}" for key, value in bundle.labels)
        kind = "gpus" if any(bundle.gpus for bundle in bundles) else "cpus"
        needy = [bundle for bundle in bundles if getattr(bundle, kind)]
        rooms = [r for r in self._rooms.values() if any(_matches(r.node, b) for b in set(needy))]
        sizes = [getattr(bundle, kind) for bundle in needy]
        free = [max(getattr(room, kind), 0) for room in rooms]
        text = f"needs {sum(sizes):g} {kind[:3].upper()}s, up to {max(sizes):g} on one node"
        if kind == "gpus" and (cpus := sum(bundle.cpus for bundle in bundles)) >= 1:
            text += f", and {cpus:g} CPUs"
        for policy in (topology.group_policy, topology.role_policy):
            if policy and policy.mode == "hard":
                text += f", within one {policy.highest_tier_name}"
        return f"{text}; {sum(free):g} are free, at most {max(free, default=0):g} on one node"

    def _take_all(
        self, shapes: Sequence[Shape], rooms: list[_Room], policy: TopologyPolicy | None
    ) -> list[list[str]] | None:
        placed: list[list[str]] = [[] for _ in shapes]
        # The hardest first: those that are picky about their node, then the largest.
        for position, shape in sorted(enumerate(shapes), key=lambda item: _ease(item[1][0])):
            one = self._in_one_domain(rooms, policy, partial(self._take_one, shape), None)
            if one is None:
                return None
            placed[position] = one[0]
        return placed

    def _take_one(self, shape: Shape, rooms: list[_Room]) -> list[list[str]] | None:
        nodes = [""] * len(shape)
        for position, bundle in sorted(enumerate(shape), key=lambda item: _ease(item[1])):
            gpus, cpus = bundle.gpus - _EPSILON, bundle.cpus - _EPSILON
            fitting = [r for r in rooms if r.gpus >= gpus and r.cpus >= cpus]
            if bundle.labels:
                fitting = [room for room in fitting if _matches(room.node, bundle)]
            if not fitting:
                return None
            # The tightest fit leaves whole nodes for large gangs, and GPU nodes for GPU work.
            room = min(fitting, key=lambda room: (room.node.gpus > 0, room.gpus, room.cpus))
            self._move(room, bundle, -1)
            nodes[position] = room.node.id
        return [nodes]

    def _in_one_domain(
        self,
        rooms: list[_Room],
        policy: TopologyPolicy | None,
        attempt: Callable[[list[_Room]], list[list[str]] | None],
        anchor: Node | None,
    ) -> list[list[str]] | None:
        mark = len(self._taken)
        for domain in _domains(rooms, policy, anchor):
            if (placed := attempt(domain)) is not None:
                return placed
            self._undo(mark)
        return None

    def _shift(self, serving: Serving, unit: Unit, sign: int) -> None:
        if unit.placement:
            for node, bundle in zip(unit.placement.nodes, serving.bundles(unit), strict=True):
                if room := self._rooms.get(node):
                    self._move(room, bundle, sign)

    def _move(self, room: _Room, bundle: Bundle, sign: int) -> None:
        room.cpus += sign * bundle.cpus
        room.gpus += sign * bundle.gpus
        self._taken.append((room, bundle, sign))

    def _undo(self, mark: int) -> None:
        while len(self._taken) > mark:
            room, bundle, sign = self._taken.pop()
            room.cpus -= sign * bundle.cpus
            room.gpus -= sign * bundle.gpus


def _domains(
    rooms: list[_Room], policy: TopologyPolicy | None, anchor: Node | None
) -> Iterator[list[_Room]]:
    if policy:
        label, by_value = policy.highest_tier_name, defaultdict(list)
        for room in rooms:
            value = room.node.labels.get(label)
            if value is not None and (not anchor or value == anchor.labels.get(label)):
                by_value[value].append(room)
        yield from sorted(by_value.values(), key=lambda domain: sum(room.gpus for room in domain))
    if not policy or policy.mode == "soft":
        yield rooms


def _matches(node: Node, bundle: Bundle) -> bool:
    return all(node.labels.get(key) == value for key, value in bundle.labels)


def _ease(bundle: Bundle) -> tuple[float, ...]:
    return -len(bundle.labels), -bundle.gpus, -bundle.cpus
