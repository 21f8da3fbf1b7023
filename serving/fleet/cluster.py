"""What Ray says about its nodes and our placements. These calls block."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import ray
from ray._private import state as ray_state
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group_table

from serving.config.role import Bundle
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Verdict
from serving.plan.placement import requests_of
from serving.plan.records import RELEASE_LAG, ModelState, Node, RoleReplica, groups_of, size_of

NODE_ID_LABEL = "ray.io/node-id"
GCS_TIMEOUT = 10
# By then the autoscaler has seen a new placement group, and reported on it.
VERDICT_WAIT = 2 * AUTOSCALER_UPDATE_INTERVAL_S + 2.0


def read_nodes() -> dict[str, Node]:
    # Ray has no public view of free resources by node, or of draining. Serve reads the same two.
    free = ray_state.available_resources_per_node()
    draining = ray_state.state.get_draining_nodes()
    alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    return {
        node_id: Node(
            id=node_id,
            address=node["NodeManagerAddress"],
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            free_cpus=free.get(node_id, {}).get("CPU", 0),
            free_gpus=free.get(node_id, {}).get("GPU", 0),
            labels=node["Labels"],
            draining=node_id in draining,
        )
        for node_id, node in alive.items()
    }


def granted(placements: Mapping[str, PlacementGroup]) -> set[str]:
    tables = {key: placement_group_table(group) for key, group in placements.items()}
    return {key for key, table in tables.items() if table.get("state") == "CREATED"}


def refused_nodes(asks: Mapping[str, PlacementGroup]) -> set[str]:
    """The pending groups for which no node will be added."""
    gcs = internal_kv_get_gcs_client()
    if is_autoscaler_v2():
        reply = gcs.get_cluster_status(timeout_s=GCS_TIMEOUT)
        status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
        gangs = status.autoscaling_state.infeasible_gang_resource_requests
        infeasible = {gang.details.partition(":")[0] for gang in gangs}
        return {key for key, group in asks.items() if group.id.hex() in infeasible}
    # The older autoscaler, which also watches a cluster of fixed size, says only what it launches.
    written = gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, GCS_TIMEOUT)
    report = json.loads(written or "{}").get("autoscaler_report", {})
    return set() if report.get("pending_nodes") or report.get("pending_launches") else set(asks)


# MERGED demand:
# MERGED Shows Ray's autoscaler what is waiting for room, and hears whether a node will come for it.
# MERGED
# MERGED A unit's own placement group is pinned to nodes, so it is no use as demand. Each waiting
# gang gets a
# MERGED stand-in that may go anywhere. A stand-in must never keep room from the planner, so all are
# MERGED withdrawn as soon as one is granted or any room comes free, and asked for again a moment
# later.


ASK = "ask-"
MOST_ASKS = 256  # the longest waits
LONGEST_BACK_OFF = 60.0


@dataclass(frozen=True, slots=True)
class Ask:
    serving: ModelState
    units: list[RoleReplica]  # those that wait for its verdict
    bundles: list[Bundle]
    since: float


class NodeDemand:
    def __init__(self, verdict_wait: float) -> None:
        self._verdict_wait = verdict_wait
        self.asks: dict[str, Ask] = {}
        self._asked_at: dict[str, float] = {}
        self._not_before = 0.0
        # Ray may grant what the planner cannot use, such as room in two racks.
        self._grants = Counter[str]()
        self._rest_until: dict[str, float] = {}

    def update(self, state: FleetState, now: float) -> None:
        waiting = sorted(_waiting(state), key=lambda item: item[1].since)
        wanted = dict(waiting[:MOST_ASKS])
        self._grants = Counter({key: n for key, n in self._grants.items() if key in wanted})
        self._rest_until = {key: t for key, t in self._rest_until.items() if t > now}
        if now < self._not_before or (wanted and _is_in_flux(state, now)):
            wanted = {}
        self.asks = {key: ask for key, ask in wanted.items() if key not in self._rest_until}
        self._asked_at = {key: self._asked_at.get(key, now) for key in self.asks}

    def granted(self, keys: Collection[str], now: float) -> None:
        for key in keys:
            self._grants[key] += 1
            rest = min(RELEASE_LAG * 2 ** min(self._grants[key] - 1, 8), LONGEST_BACK_OFF)
            self._rest_until[key], self._not_before = now + rest, now + RELEASE_LAG

    def verdicts(self, refused: Collection[str], now: float) -> Iterator[Action]:
        """`refused` are the asks for which no node will be added."""
        for key, ask in self.asks.items():
            if now - self._asked_at[key] > self._verdict_wait:
                for unit in ask.units:
                    if unit.no_node_coming != (key in refused) and not unit.placement:
                        yield Verdict(ask.serving, unit, key in refused)


def _waiting(state: FleetState) -> Iterator[tuple[str, Ask]]:
    for serving in state.servings.values():
        if any(unit.lacks for unit in serving.units.values()):
            requests = (r for group in groups_of(serving) for r in requests_of(serving, group))
            for units in (request.units for request in requests if request.units[0].lacks):
                bundles = [bundle for unit in units for bundle in serving.bundles(unit)]
                key = f"{ASK}{units[0].id}-{len(units)}"
                yield key, Ask(serving, units, bundles, units[0].created_at)
        for unit in serving.units.values():
            if unit.refused:
                yield f"{ASK}{unit.id}", Ask(serving, [], [*serving.bundles(unit)], unit.created_at)
        if serving.blocked and serving.rolling:
            shapes = serving.revisions[serving.target].bundles
            gang = Counter(size_of(serving, serving.target).gang)
            bundles = [bundle for role in gang.elements() for bundle in shapes[role]]
            yield (
                f"{ASK}{serving.name}-{serving.target}",
                Ask(serving, [], bundles, serving.progressed_at),
            )


def _is_in_flux(state: FleetState, now: float) -> bool:
    """A placement that Ray has refused before may never be granted, so nothing waits for it."""
    return any(serving.has_just_released(now) for serving in state.servings.values()) or any(
        unit.placement and not (unit.granted or unit.refused) for _, unit in state.units()
    )
