"""The Ray cluster as the fleet sees it: the nodes that it has, and our demand for more.

The functions call Ray, and block. `NodeDemand` only keeps records.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ray.util.placement_group import PlacementGroup

from router import ray_compat
from serving.config.role import Bundle
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Verdict
from serving.plan.placement import requests_of
from serving.plan.records import RELEASE_LAG, ModelState, Node, RoleReplica, groups_of, size_of

NODE_ID_LABEL = "ray.io/node-id"
# Seconds by which the autoscaler has seen a new placement group, and reported on it.
VERDICT_WAIT = 2 * ray_compat.autoscaler_interval() + 2.0

STAND_IN_PREFIX = "ask-"  # begins the key of every stand-in
MAX_STAND_INS = 256  # those that have waited longest are shown to Ray's autoscaler
MAX_BACK_OFF = 60.0


def read_nodes() -> dict[str, Node]:
    """Return the live nodes, by id."""
    return {
        node.id: Node(
            id=node.id,
            address=node.address,
            cpus=node.resources.get("CPU", 0),
            gpus=node.resources.get("GPU", 0),
            free_cpus=node.free.get("CPU", 0),
            free_gpus=node.free.get("GPU", 0),
            labels=node.labels,
            draining=node.draining,
            memory=node.resources.get("memory", 0),
        )
        for node in ray_compat.live_nodes()
    }


def granted_groups(groups: Mapping[str, PlacementGroup]) -> set[str]:
    """Return the keys of the placement groups whose resources Ray has reserved."""
    return {key for key, group in groups.items() if ray_compat.is_granted(group)}


def with_no_node_coming(stand_ins: Mapping[str, PlacementGroup]) -> set[str]:
    """Return the keys of the pending stand-ins for which no node will be added."""
    return ray_compat.groups_with_no_node_coming(stand_ins)


@dataclass(frozen=True, slots=True)
class StandIn:
    """A stand-in: a placement group that only shows Ray's autoscaler what we are waiting for."""

    model: ModelState
    replicas: list[RoleReplica]  # those that wait to hear whether a node will come
    bundles: list[Bundle]
    since: float


class NodeDemand:
    """Shows Ray's autoscaler what waits for resources, and learns whether a node will come for it.

    A replica's own placement group is pinned to nodes, so it cannot ask for a new node. Each gang
    that waits therefore gets a stand-in, which may go anywhere. A stand-in must never keep
    resources from the planner. So all are withdrawn as soon as one is granted or any resources come
    free, and put back a moment later.
    """

    def __init__(self, verdict_wait: float) -> None:
        self.stand_ins: dict[str, StandIn] = {}  # the stand-ins that should exist now
        self._verdict_wait = verdict_wait
        self._shown_at: dict[str, float] = {}
        self._all_withdrawn_until = 0.0
        # Ray may grant what the planner cannot use, such as GPUs in two racks. So a stand-in backs
        # off for longer each time that it is granted.
        self._grants = Counter[str]()
        self._back_off_until: dict[str, float] = {}

    def update(self, state: FleetState, now: float) -> None:
        """Work out which stand-ins should exist now."""
        oldest_first = sorted(_stand_ins_for(state), key=lambda item: item[1].since)
        wanted = dict(oldest_first[:MAX_STAND_INS])
        self._grants = Counter({key: n for key, n in self._grants.items() if key in wanted})
        self._back_off_until = {key: at for key, at in self._back_off_until.items() if at > now}
        if now < self._all_withdrawn_until or (wanted and _resources_are_moving(state, now)):
            wanted = {}
        self.stand_ins = {
            key: each for key, each in wanted.items() if key not in self._back_off_until
        }
        self._shown_at = {key: self._shown_at.get(key, now) for key in self.stand_ins}

    def note_granted(self, keys: Collection[str], now: float) -> None:
        """Note that Ray has granted these stand-ins, so that the next update withdraws them all."""
        for key in keys:
            self._grants[key] += 1
            doublings = min(self._grants[key] - 1, 8)
            self._back_off_until[key] = now + min(RELEASE_LAG * 2**doublings, MAX_BACK_OFF)
            self._all_withdrawn_until = now + RELEASE_LAG

    def verdicts(self, refused: Collection[str], now: float) -> Iterator[Action]:
        """Yield an action for each waiting replica whose prospect of a new node has changed.

        `refused` has the keys of the stand-ins for which no node will be added.
        """
        for key, stand_in in self.stand_ins.items():
            if now - self._shown_at[key] > self._verdict_wait:
                no_node_coming = key in refused
                for replica in stand_in.replicas:
                    if replica.no_node_coming != no_node_coming and not replica.placement:
                        yield Verdict(stand_in.model, replica, no_node_coming)


def _stand_ins_for(state: FleetState) -> Iterator[tuple[str, StandIn]]:
    """Yield a key and a stand-in for everything that waits for resources."""
    for model in state.models:
        yield from _for_unplaced_gangs(model)
        for replica in model.role_replicas:
            if replica.refused:  # it has been placed, but Ray does not grant the placement
                bundles = list(model.bundles(replica))
                yield (
                    f"{STAND_IN_PREFIX}{replica.id}",
                    StandIn(model, [], bundles, replica.created_at),
                )
        if model.blocked and model.rolling:
            yield _for_blocked_rollout(model)


def _for_unplaced_gangs(model: ModelState) -> Iterator[tuple[str, StandIn]]:
    if not any(replica.lacks for replica in model.role_replicas):
        return
    for group in groups_of(model):
        for request in requests_of(model, group):
            gang = request.replicas
            if model.asks_for_node(gang[0]):
                bundles = [bundle for replica in gang for bundle in model.bundles(replica)]
                yield (
                    f"{STAND_IN_PREFIX}{gang[0].id}-{len(gang)}",
                    StandIn(model, gang, bundles, gang[0].created_at),
                )


def _for_blocked_rollout(model: ModelState) -> tuple[str, StandIn]:
    """Return the key and the stand-in for one gang of the revision that is being rolled out."""
    bundles_by_role = model.revisions[model.target].bundles
    gang = Counter(size_of(model, model.target).gang)
    bundles = [bundle for role in gang.elements() for bundle in bundles_by_role[role]]
    return f"{STAND_IN_PREFIX}{model.name}-{model.target}", StandIn(
        model, [], bundles, model.progressed_at
    )


def _resources_are_moving(state: FleetState, now: float) -> bool:
    """Return whether resources have just been released, or a placement waits for Ray's grant.

    A placement that Ray has refused before does not count, since it may never be granted.
    """
    if any(model.has_just_released(now) for model in state.models):
        return True
    return any(
        replica.placement and not (replica.granted or replica.refused)
        for _, replica in state.all_replicas()
    )
