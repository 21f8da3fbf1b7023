"""Counts the free CPUs and GPUs of each node, and packs role replicas onto them.

Sluice chooses the nodes itself. One Ray placement group for a whole gang would be atomic, but it
could not shrink, so it would keep the GPUs of every replica that was scaled away. Instead each
replica has its own placement group, pinned to the nodes chosen here, and `Capacity.take` finds
nodes for all of a gang or for none of it.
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

EPSILON = 1e-6  # sums of GPU fractions are not exact

_TAKE = +1
_GIVE_BACK = -1


class Spot(NamedTuple):
    """Where one process runs: its node and, for a fraction of a GPU, which GPU it shares."""

    node: str
    device: int


Shape = Sequence[Bundle]  # what one role replica needs: a bundle for each of its processes
Packing = list[list[Spot]]  # for each shape, a spot for each bundle


class NodeResources:
    """The free CPUs and GPUs of one node.

    A fraction must come from a single GPU: on a node of two, 0.8 does not fit beside two of 0.6.
    """

    __slots__ = ("_shared", "_whole_gpus", "cpus", "gpus", "node")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.cpus = node.cpus
        self.gpus = node.gpus
        self._whole_gpus = node.gpus  # those of which nothing is taken
        self._shared: dict[int, float] = {}  # how much of each partly used GPU is taken

    def has_labels(self, bundle: Bundle) -> bool:
        """Return whether the node has every label that the bundle asks for."""
        return all(self.node.labels.get(key) == value for key, value in bundle.labels)

    def fits(self, bundle: Bundle) -> bool:
        if self.gpus < bundle.gpus - EPSILON or self.cpus < bundle.cpus - EPSILON:
            return False
        if bundle.labels and not self.has_labels(bundle):
            return False
        return self._whole_gpus >= bundle.gpus or bool(self._shared_that_fit(bundle))

    def device_for(self, bundle: Bundle) -> int:
        """Return the GPU that Ray would give a fraction: the fullest one in which it fits."""
        if shared := self._shared_that_fit(bundle):
            return max(shared, key=self._shared.__getitem__)
        return next(device for device in itertools.count() if device not in self._shared)

    def adjust(self, bundle: Bundle, device: int, sign: int) -> None:
        """Take a bundle's resources if the sign is +1, or give them back if it is -1."""
        self.cpus -= sign * bundle.cpus
        self.gpus -= sign * bundle.gpus
        if not 0 < bundle.gpus < 1:
            self._whole_gpus -= sign * bundle.gpus
            return
        if device in self._shared:
            self._whole_gpus += 1
        taken = self._shared.pop(device, 0) + sign * bundle.gpus
        if taken > EPSILON:
            self._shared[device] = taken
            self._whole_gpus -= 1

    def limit_to_ray_count(self) -> None:
        """Lower the free amounts to Ray's, where those are less.

        Ray's count includes other users of the cluster, but lags our own placements.
        """
        self.cpus = min(self.cpus, self.node.free_cpus)
        self.gpus = min(self.gpus, self.node.free_gpus)

    def close(self) -> None:
        """Let nothing more fit on the node, whatever is given back."""
        self.cpus = self.gpus = -math.inf

    def largest_share(self) -> float:
        """Return the most GPU that one bundle could have."""
        partly_used = (1 - taken for taken in self._shared.values())
        return max(min(self.gpus, max([self._whole_gpus, *partly_used])), 0)

    def _shared_that_fit(self, bundle: Bundle) -> list[int]:
        return [gpu for gpu, taken in self._shared.items() if taken + bundle.gpus <= 1 + EPSILON]


class Capacity:
    """The cluster's free resources during one pass, less what the pass has promised so far."""

    def __init__(self, nodes: Collection[Node], models: Iterable[ModelState]) -> None:
        self._nodes = nodes
        self._models = models
        self._journal: list[Callable[[], None]] = []  # the way to undo each change

    def take(
        self,
        shapes: Sequence[Shape],
        topology: NetworkTopology,
        domain: str | None = None,
        avoid: Collection[str] = (),
    ) -> Packing | None:
        """Choose nodes for every shape and take their resources, or take nothing and return None.

        `domain` is the rack, or the like, that they must join. Nodes to avoid are the last resort.
        """
        nodes = [free for key, free in self._by_node.items() if key not in avoid]
        pack = partial(self._pack_replicas, shapes, topology.role_policy)
        packing = self._first_to_fit(_domains(nodes, topology.group_policy, domain), pack)
        if packing is None and avoid:
            return self.take(shapes, topology, domain)
        return packing

    def take_in_place_of(
        self,
        model: ModelState,
        replicas: Iterable[RoleReplica],
        shapes: Sequence[Shape],
        domain: str | None,
    ) -> Packing | None:
        """Free the replicas' resources and `take` the shapes. If they do not fit, do neither."""
        mark = len(self._journal)
        self.free(model, replicas)
        packing = self.take(shapes, model.spec.network_topology, domain)
        if packing is None:
            self._undo(mark)
        return packing

    def free(self, model: ModelState, replicas: Iterable[RoleReplica]) -> None:
        """Count these replicas as gone. Shared resources are free once all their users are."""
        for replica in replicas:
            users = self._users[replica.placement.id] if replica.placement else set()
            if replica.id in users:
                users.remove(replica.id)
                self._journal.append(partial(users.add, replica.id))
                if not users:
                    for free, bundle, device in _placed_bundles(self._by_node, model, replica):
                        self._adjust(free, bundle, device, _GIVE_BACK)

    def close(self, node_ids: Iterable[str]) -> None:
        """Let nothing more be placed on these nodes in this pass."""
        for free in self.resources(node_ids):
            free.close()

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undo whatever is taken or freed inside the `with` block."""
        mark = len(self._journal)
        yield
        self._undo(mark)

    def fits_when_empty(self, shapes: Sequence[Shape], topology: NetworkTopology) -> bool:
        """Return whether the shapes would fit if nothing at all ran on the cluster."""
        with self._empty_cluster.tentatively():
            return self._empty_cluster.take(shapes, topology) is not None

    def domain_of(self, replicas: Iterable[RoleReplica], topology: NetworkTopology) -> str | None:
        """Return the topology domain, such as a rack, that this group already occupies, if any."""
        if policy := topology.group_policy:
            for replica in replicas:
                if replica.placement and (free := self._by_node.get(replica.placement.nodes[0])):
                    return free.node.labels.get(policy.highest_tier_name)
        return None

    def resources(self, node_ids: Iterable[str] | None = None) -> Collection[NodeResources]:
        """Return what is free on these nodes, or on all. Lost and draining nodes are left out."""
        if node_ids is None:
            return self._by_node.values()
        return [self._by_node[key] for key in node_ids if key in self._by_node]

    def describe_shortage(self, shapes: Sequence[Shape], topology: NetworkTopology) -> str:
        """Return a message that says why the shapes do not fit: what they need and what is free."""
        bundles = [bundle for shape in shapes for bundle in shape]
        for bundle in dict.fromkeys(bundles):
            if bundle.labels and not any(free.has_labels(bundle) for free in self.resources()):
                return "no node has " + ", ".join(f"{key}={value}" for key, value in bundle.labels)
        with_gpus = {bundle for bundle in bundles if bundle.gpus}
        scarce = with_gpus or set(bundles)
        nodes = [free for free in self.resources() if any(map(free.has_labels, scarce))]
        describe = _describe_gpus if with_gpus else _describe_cpus
        needed, available = describe(bundles, nodes)
        policies = topology.group_policy, topology.role_policy
        within = [f"within one {p.highest_tier_name}" for p in policies if p and p.mode == "hard"]
        return f"{', '.join([needed, *within])}; {available}"

    @cached_property
    def _by_node(self) -> dict[str, NodeResources]:
        """What is free on each node. It is counted on first use, which a fleet at rest skips."""
        by_node = {node.id: NodeResources(node) for node in self._nodes if not node.draining}
        placed = {
            replica.placement.id: (model, replica)
            for model in self._models
            for replica in model.role_replicas
            if replica.placement
        }
        for model, replica in placed.values():
            for free, bundle, device in _placed_bundles(by_node, model, replica):
                free.adjust(bundle, device, _TAKE)
        for free in by_node.values():
            free.limit_to_ray_count()
        return by_node

    @cached_property
    def _users(self) -> dict[str, set[str]]:
        """The ids of the replicas that have each placement, by its id."""
        users = defaultdict(set)
        for model in self._models:
            for replica in model.role_replicas:
                if replica.placement:
                    users[replica.placement.id].add(replica.id)
        return users

    @cached_property
    def _empty_cluster(self) -> "Capacity":
        return Capacity([replace(n, free_cpus=n.cpus, free_gpus=n.gpus) for n in self._nodes], ())

    def _first_to_fit(
        self,
        domains: Iterable[list[NodeResources]],
        pack: Callable[[list[NodeResources]], Packing | None],
    ) -> Packing | None:
        """Try `pack` on each set of nodes in turn, undoing each try that fails."""
        mark = len(self._journal)
        for nodes in domains:
            packing = pack(nodes)
            if packing is not None:
                return packing
            self._undo(mark)
        return None

    def _pack_replicas(
        self, shapes: Sequence[Shape], policy: TopologyPolicy | None, nodes: list[NodeResources]
    ) -> Packing | None:
        """Pack the shapes onto the nodes, each within one domain of the role policy, if any."""
        if not policy:
            return self._pack_bundles(shapes, nodes)
        packing: Packing = [[] for _ in shapes]
        for position in sorted(range(len(shapes)), key=lambda i: _hardest_first(shapes[i][0])):
            pack = partial(self._pack_bundles, [shapes[position]])
            packed = self._first_to_fit(_domains(nodes, policy), pack)
            if packed is None:
                return None
            packing[position] = packed[0]
        return packing

    def _pack_bundles(self, shapes: Sequence[Shape], nodes: list[NodeResources]) -> Packing | None:
        """Pack the shapes' bundles anywhere on the nodes. The caller undoes a failure."""
        counts = Counter(bundle for shape in shapes for bundle in shape)
        spots = {}
        for bundle in sorted(counts, key=_hardest_first):
            taken = list(itertools.islice(self._take_spots(bundle, nodes), counts[bundle]))
            if len(taken) < counts[bundle]:
                return None
            spots[bundle] = iter(taken)
        return [[next(spots[bundle]) for bundle in shape] for shape in shapes]

    def _take_spots(self, bundle: Bundle, nodes: list[NodeResources]) -> Iterator[Spot]:
        """Yield spots for copies of a bundle. Each is taken only when it is asked for."""
        for free in sorted((free for free in nodes if free.fits(bundle)), key=_tightest_first):
            while free.fits(bundle):
                device = free.device_for(bundle)
                self._adjust(free, bundle, device, _TAKE)
                yield Spot(free.node.id, device)

    def _adjust(self, free: NodeResources, bundle: Bundle, device: int, sign: int) -> None:
        free.adjust(bundle, device, sign)
        self._journal.append(partial(free.adjust, bundle, device, -sign))

    def _undo(self, mark: int) -> None:
        """Reverse the latest changes, until the journal is `mark` entries long."""
        while len(self._journal) > mark:
            self._journal.pop()()


class Occupancy:
    """How many replicas each node runs, during one pass.

    Scaling down takes replicas from the emptiest nodes, so that Ray's autoscaler can remove those.
    """

    def __init__(self, models: Collection[ModelState]) -> None:
        self._models = models

    def fullest_node(self, replicas: Iterable[RoleReplica]) -> tuple[float, str]:
        """Return the count and the id of the fullest node that these replicas run on.

        As a sort key, the id makes ties empty one node before the next.
        """
        nodes = {node for r in replicas if r.placement for node in r.placement.nodes}
        return max(((self._counts[node], node) for node in nodes), default=(0, ""))

    @cached_property
    def _counts(self) -> Counter[str]:
        counts = Counter[str]()
        for model in self._models:
            # A node with a model of fixed size will not empty, whatever the others do.
            weight = 1 if model.scaled else 1000
            for replica in model.role_replicas:
                if replica.live and replica.placement:
                    counts.update(dict.fromkeys(replica.placement.nodes, weight))
        return counts


def _placed_bundles(
    by_node: dict[str, NodeResources], model: ModelState, replica: RoleReplica
) -> Iterator[tuple[NodeResources, Bundle, int]]:
    """Yield the node, the bundle and the GPU of each process of a replica, if it is placed."""
    if placement := replica.placement:
        for position, bundle in enumerate(model.bundles(replica)):
            if free := by_node.get(placement.nodes[position]):
                yield free, bundle, placement.devices[position]


def _domains(
    nodes: list[NodeResources], policy: TopologyPolicy | None, only: str | None = None
) -> Iterator[list[NodeResources]]:
    """Yield the sets of nodes that a topology policy allows, in the order to try them.

    A domain is the nodes with one value of the policy's label, such as a rack. The one with the
    fewest free GPUs comes first. All the nodes together come last, unless the policy is hard.
    """
    if policy:
        by_value = defaultdict(list)
        for free in nodes:
            value = free.node.labels.get(policy.highest_tier_name)
            if value is not None and only in (None, value):
                by_value[value].append(free)
        yield from sorted(by_value.values(), key=lambda domain: sum(max(n.gpus, 0) for n in domain))
    if not policy or policy.mode == "soft":
        yield nodes


def _hardest_first(bundle: Bundle) -> tuple[float, ...]:
    """Return a sort key for bundles: those that need the most labels, and then the largest."""
    return -len(bundle.labels), -bundle.gpus, -bundle.cpus


def _tightest_first(free: NodeResources) -> tuple[float, ...]:
    """Return a sort key for nodes that keeps whole ones for large gangs, and GPUs for GPU work."""
    return free.node.gpus > 0, free.gpus, free.cpus


def _describe_gpus(bundles: list[Bundle], nodes: list[NodeResources]) -> tuple[str, str]:
    needed = _describe_need([bundle.gpus for bundle in bundles], "GPUs")
    cpus = sum(bundle.cpus for bundle in bundles)
    if cpus >= 1:
        needed += f", and {cpus:g} CPUs"
    return needed, _describe_free([n.gpus for n in nodes], [n.largest_share() for n in nodes])


def _describe_cpus(bundles: list[Bundle], nodes: list[NodeResources]) -> tuple[str, str]:
    cpus = [free.cpus for free in nodes]
    return _describe_need([bundle.cpus for bundle in bundles], "CPUs"), _describe_free(cpus, cpus)


def _describe_need(sizes: list[float], what: str) -> str:
    return f"needs {sum(sizes):g} {what}, up to {max(sizes):g} on one node"


def _describe_free(amounts: list[float], pieces: list[float]) -> str:
    total = sum(amount for amount in amounts if amount > 0)
    largest = max([0, *pieces])
    return f"{round(total, 4):g} are free, at most {round(largest, 4):g} in one piece"
