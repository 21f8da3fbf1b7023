"""What Ray says about its nodes and our placements. These calls block."""

import json
from collections.abc import Mapping

import ray
from ray._private import state as ray_state
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group_table

from serving.plan.records import Node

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
