"""The fleet's part of `/admin/status`."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from serving.autoscaling.counts import Counts
from serving.plan.groups import groups_of
from serving.plan.planner import is_settled
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica

Json = dict[str, Any]


def describe_model(serving: ModelState, nodes: Mapping[str, Node]) -> Json:
    units = sorted(serving.units.values(), key=lambda u: (u.group_index, u.role, u.index))
    return {
        "groups": {
            "wanted": serving.wanted,
            "ready": len({group.index for group in groups_of(serving) if group.ready}),
        },
        "rollout": {
            "state": _rollout_state(serving, nodes),
            "revision": serving.target,
            "stableRevision": serving.stable,
            "message": serving.halted or serving.blocked or None,
        },
        "replicas": [_replica(serving, u, replica, nodes) for u in units for replica in u.replicas],
        **({"autoscaling": _autoscaling(serving, serving.scaled)} if serving.scaled else {}),
    }


def _autoscaling(serving: ModelState, counts: Counts) -> Json:
    roles = {
        role.name: {
            "desired": counts.total(role.name),
            "min": serving.spec.range.least * role.range.least,
            "max": serving.spec.range.most * role.range.most,
            "coldStart": serving.cold_starts.get(role.name),
        }
        for role in serving.spec.roles
    }
    decisions = [{"at": at, **asdict(d), "text": str(d)} for at, d in serving.scaling_log.recent]
    return {"roles": roles, "decisions": decisions, "problem": serving.scaling_log.problem}


def _rollout_state(serving: ModelState, nodes: Mapping[str, Node]) -> str:
    if serving.halted:
        return "stopped"
    loaded = all(
        serving.adapters_for(unit) == unit.replicas[0].adapters
        for unit in serving.units.values()
        if unit.ready
    )
    return "complete" if loaded and is_settled(serving, nodes, time.time()) else "progressing"


def _replica(
    serving: ModelState, unit: RoleReplica, replica: EngineProcessState, nodes: Mapping[str, Node]
) -> Json:
    node = nodes.get(unit.placement.nodes[replica.index]) if unit.placement else None
    described = {
        "id": replica.id or f"{unit.id}-{replica.index}",
        "name": serving.name_of(unit, replica),
        "state": _state(unit, replica),
        "message": serving.wait_of(unit) or replica.message,
        "group": unit.group_index,
        "role": unit.role,
        "workerIndex": replica.index,
        "revision": serving.role_hash(unit.revision, unit.role),
        "outdated": not serving.runs(unit, serving.target),
        "gpus": serving.bundles(unit)[replica.index].gpus,
        "node": node and node.id,
        "url": replica.url,
        "pid": replica.pid,
        "labels": replica.launch.labels if replica.launch else {},
        "adapters": sorted(replica.adapters),
        "adapterErrors": {
            name: replica.adapter_errors[source]
            for name, source in serving.adapters_for(unit).items()
            if source in replica.adapter_errors and replica.adapters.get(name) != source
        },
        "failures": unit.failures,
        "lastFailure": unit.last_failure,
    }
    return {key: value for key, value in described.items() if value not in (None, "", [], {})}


def _state(unit: RoleReplica, replica: EngineProcessState) -> str:
    if unit.leaving and replica.phase != "failed":
        return "stopping" if unit.stopping else "draining"
    if not unit.placement:
        return "pending"
    if replica.phase == "idle":
        return "restarting" if unit.failures else "pending"
    return replica.phase
