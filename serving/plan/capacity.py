"""Packs units onto nodes.

Ray's placement groups are atomic but cannot shrink, so one for a whole gang would hold the GPUs of
every role replica that was scaled away. So each unit has its own, pinned to the nodes chosen here,
and all-or-nothing is decided here too.
"""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from serving.config.model import NetworkTopology, TopologyPolicy
from serving.config.role import Bundle
from serving.plan.records import ModelState, Node, RoleReplica

# MERGED room:
# MERGED What is free on one node.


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


Shape = Sequence[Bundle]  # one unit's
Packing = list[list[Spot]]  # for each shape, a spot for each bundle


class Capacity:
    """What is free, less what this pass has promised so far."""

    def __init__(self, nodes: Collection[Node], servings: Iterable[ModelState]) -> None:
        self._nodes, self._servings = nodes, servings
        self._journal: list[tuple[NodeResources, Bundle, int, int]] = []

    @cached_property
    def _rooms(self) -> dict[str, NodeResources]:
        """Counted when first needed, which at rest is never."""
        rooms = {node.id: NodeResources(node) for node in self._nodes if not node.draining}
        for serving in self._servings:
            for room, bundle, device in _held(rooms, serving, serving.units.values()):
                room.use(bundle, device, +1)
        for room in rooms.values():
            room.heed_ray()
        return rooms

    def take(
        self,
        shapes: Sequence[Shape],
        topology: NetworkTopology,
        domain: str | None = None,
        avoid: Collection[str] = (),
    ) -> Packing | None:
        """Room for every shape, or None with nothing taken. Nodes to avoid are the last resort."""
        rooms = [room for key, room in self._rooms.items() if key not in avoid]
        pack = partial(self._pack_units, shapes, topology.role_policy)
        packing = self._first_to_fit(_domains(rooms, topology.group_policy, domain), pack)
        return self.take(shapes, topology, domain) if packing is None and avoid else packing

    def take_in_place_of(
        self,
        serving: ModelState,
        units: Iterable[RoleReplica],
        shapes: Sequence[Shape],
        domain: str | None,
    ) -> Packing | None:
        mark = len(self._journal)
        self.free(serving, units)
        if (packing := self.take(shapes, serving.spec.network_topology, domain)) is None:
            self._undo(mark)
        return packing

    def could_hold(self, shapes: Sequence[Shape], topology: NetworkTopology) -> bool:
        """If nothing at all were running."""
        with self._empty.supposing():
            return self._empty.take(shapes, topology) is not None

    @cached_property
    def _empty(self) -> "Capacity":
        return Capacity([replace(n, free_cpus=n.cpus, free_gpus=n.gpus) for n in self._nodes], ())

    @contextlib.contextmanager
    def supposing(self) -> Iterator[None]:
        """What is taken or freed within is undone."""
        mark = len(self._journal)
        yield
        self._undo(mark)

    def free(self, serving: ModelState, units: Iterable[RoleReplica]) -> None:
        for room, bundle, device in _held(self._rooms, serving, units):
            self._use(room, bundle, device, -1)

    def close(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if room := self._rooms.get(node):
                room.close()

    def domain_of(self, units: Iterable[RoleReplica], topology: NetworkTopology) -> str | None:
        """The value of the group policy's label where these units are, which others must join."""
        if policy := topology.group_policy:
            for unit in units:
                if unit.placement and (room := self._rooms.get(unit.placement.nodes[0])):
                    return room.node.labels.get(policy.highest_tier_name)
        return None

    def rooms(self, nodes: Iterable[str] | None = None) -> Collection[NodeResources]:
        known = self._rooms
        return known.values() if nodes is None else [known[n] for n in nodes if n in known]

    def _pack_units(
        self, shapes: Sequence[Shape], policy: TopologyPolicy | None, rooms: list[NodeResources]
    ) -> Packing | None:
        if not policy:
            return self._pack_bundles(shapes, rooms)
        packing: Packing = [[] for _ in shapes]
        for position, shape in sorted(enumerate(shapes), key=lambda item: _ease(item[1][0])):
            one = self._first_to_fit(_domains(rooms, policy), partial(self._pack_bundles, [shape]))
            if one is None:
                return None
            packing[position] = one[0]
        return packing

    def _pack_bundles(self, shapes: Sequence[Shape], rooms: list[NodeResources]) -> Packing | None:
        counts = Counter(bundle for shape in shapes for bundle in shape)
        spots = {}
        for bundle in sorted(counts, key=_ease):
            taken = list(itertools.islice(self._fill(bundle, rooms), counts[bundle]))
            if len(taken) < counts[bundle]:
                return None
            spots[bundle] = iter(taken)
        return [[next(spots[bundle]) for bundle in shape] for shape in shapes]

    def _fill(self, bundle: Bundle, rooms: list[NodeResources]) -> Iterator[Spot]:
        """Takes one spot for each that is asked of it."""
        for room in sorted((room for room in rooms if room.fits(bundle)), key=_tightness):
            while room.fits(bundle):
                self._use(room, bundle, device := room.device_for(bundle), +1)
                yield Spot(room.node.id, device)

    def _first_to_fit(
        self,
        domains: Iterable[list[NodeResources]],
        pack: Callable[[list[NodeResources]], Packing | None],
    ) -> Packing | None:
        mark = len(self._journal)
        for rooms in domains:
            if (packing := pack(rooms)) is not None:
                return packing
            self._undo(mark)
        return None

    def _use(self, room: NodeResources, bundle: Bundle, device: int, sign: int) -> None:
        room.use(bundle, device, sign)
        self._journal.append((room, bundle, device, sign))

    def _undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            room, bundle, device, sign = self._journal.pop()
            room.use(bundle, device, -sign)


def _held(
    rooms: dict[str, NodeResources], serving: ModelState, units: Iterable[RoleReplica]
) -> Iterator[tuple[NodeResources, Bundle, int]]:
    for unit in units:
        if placement := unit.placement:
            for position, bundle in enumerate(serving.bundles(unit)):
                if room := rooms.get(placement.nodes[position]):
                    yield room, bundle, placement.devices[position]


def _domains(
    rooms: list[NodeResources], policy: TopologyPolicy | None, only: str | None = None
) -> Iterator[list[NodeResources]]:
    if policy:
        by_value = defaultdict(list)
        for room in rooms:
            value = room.node.labels.get(policy.highest_tier_name)
            if value is not None and only in (None, value):
                by_value[value].append(room)
        yield from sorted(by_value.values(), key=lambda some: sum(max(r.gpus, 0) for r in some))
    if not policy or policy.mode == "soft":
        yield rooms


def _ease(bundle: Bundle) -> tuple[float, ...]:
    """The hardest go first: those that are picky about their node, then the largest."""
    return -len(bundle.labels), -bundle.gpus, -bundle.cpus


def _tightness(room: NodeResources) -> tuple[float, ...]:
    """The tightest fit leaves whole nodes for large gangs, and GPU nodes for GPU work."""
    return room.node.gpus > 0, room.gpus, room.cpus


# MERGED occupancy:
# MERGED Which nodes are nearest to being empty, so that scaling down lets Ray's autoscaler remove
# one.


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


# MERGED lacking:
# MERGED Says why something could not be placed.


def lacking(capacity: Capacity, shapes: Sequence[Shape], topology: NetworkTopology) -> str:
    bundles = [bundle for shape in shapes for bundle in shape]
    for bundle in dict.fromkeys(bundles):
        if bundle.labels and not any(room.matches(bundle) for room in capacity.rooms()):
            return "no node has " + ", ".join(f"{key}={value}" for key, value in bundle.labels)
    needy = {bundle for bundle in bundles if bundle.gpus} or set(bundles)
    rooms = [room for room in capacity.rooms() if any(map(room.matches, needy))]
    needs, has = (_gpus if any(bundle.gpus for bundle in needy) else _cpus)(bundles, rooms)
    policies = topology.group_policy, topology.role_policy
    within = [f"within one {p.highest_tier_name}" for p in policies if p and p.mode == "hard"]
    return f"{', '.join([needs, *within])}; {has}"


def _gpus(bundles: list[Bundle], rooms: list[NodeResources]) -> tuple[str, str]:
    needs = _needs([bundle.gpus for bundle in bundles], "GPUs")
    if (cpus := sum(bundle.cpus for bundle in bundles)) >= 1:
        needs += f", and {cpus:g} CPUs"
    return needs, _has([room.gpus for room in rooms], [room.largest_share() for room in rooms])


def _cpus(bundles: list[Bundle], rooms: list[NodeResources]) -> tuple[str, str]:
    free = [room.cpus for room in rooms]
    return _needs([bundle.cpus for bundle in bundles], "CPUs"), _has(free, free)


def _needs(sizes: list[float], what: str) -> str:
    return f"needs {sum(sizes):g} {what}, up to {max(sizes):g} on one node"


def _has(free: list[float], pieces: list[float]) -> str:
    total, largest = sum(amount for amount in free if amount > 0), max([0, *pieces])
    return f"{round(total, 4):g} are free, at most {round(largest, 4):g} in one piece"
