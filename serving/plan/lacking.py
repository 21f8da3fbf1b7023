"""Says why something could not be placed."""

from collections.abc import Sequence

from serving.config.model import NetworkTopology
from serving.config.role import Bundle
from serving.plan.capacity import Capacity, Shape
from serving.plan.room import NodeResources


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
