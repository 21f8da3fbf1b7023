"""The fleet's part of `/admin/status`."""

import time
from collections.abc import Mapping
from typing import Any

from serving.plan.groups import Counts, groups_of
from serving.plan.planner import plan
from serving.plan.records import Node, Replica, Serving, Unit

Json = dict[str, Any]


def describe(serving: Serving, nodes: Mapping[str, Node]) -> Json:
    units = sorted(serving.units.values(), key=lambda u: (u.group_index, u.role, u.index))
    groups = groups_of(serving, Counts(serving))
    return {
        "groups": {
            "wanted": 0 if serving.removed else serving.spec.replicas,
            "ready": sum(group.ready for group in groups),
        },
        "rollout": {
            "state": _rollout_state(serving, nodes),
            "revision": serving.target,
            "stableRevision": serving.stable,
            "message": serving.halted or serving.blocked or None,
        },
        "replicas": [_replica(serving, u, replica, nodes) for u in units for replica in u.replicas],
    }


def _rollout_state(serving: Serving, nodes: Mapping[str, Node]) -> str:
    if serving.halted:
        return "stopped"
    # Units beyond a gang may wait for room for ever, so they do not count.
    groups = groups_of(serving, Counts(serving))
    whole = all(group.ready and len(group.live) == len(group.units) for group in groups)
    loaded = all(
        serving.adapters_for(unit).keys() == set(unit.replicas[0].adapters)
        for unit in serving.units.values()
        if unit.ready
    )
    at_rest = whole and not serving.blocked and not plan([serving], nodes, (), time.time())
    return "complete" if loaded and at_rest else "progressing"


def _replica(serving: Serving, unit: Unit, replica: Replica, nodes: Mapping[str, Node]) -> Json:
    node = nodes.get(unit.placement.nodes[replica.index]) if unit.placement else None
    described = {
        "id": replica.id or f"{unit.id}-{replica.index}",
        "name": serving.name_of(unit, replica),
        "state": _state(unit, replica),
        "message": unit.lacks or replica.message,
        "group": unit.group_index,
        "role": unit.role,
        "workerIndex": replica.index,
        "revision": serving.role_hash(unit.revision, unit.role),
        "gpus": serving.bundles(unit)[replica.index].gpus,
        "node": node and node.id,
        "url": replica.url,
        "pid": replica.pid,
        "labels": replica.launch.labels if replica.launch else {},
        "adapters": replica.adapters,
        "adapterErrors": replica.adapter_errors,
        "failures": unit.failures,
        "lastFailure": unit.last_failure,
    }
    return {key: value for key, value in described.items() if value not in (None, "", [], {})}


def _state(unit: Unit, replica: Replica) -> str:
    if unit.leaving and replica.phase != "failed":
        return "stopping" if unit.leaving.stopping_since else "draining"
    if not unit.placement:
        return "pending"
    if replica.phase == "idle":
        return "restarting" if unit.failures else "pending"
    return replica.phase
