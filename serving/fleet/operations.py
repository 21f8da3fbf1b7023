"""The admin operations. This is the one validator and writer of the live config."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from ray.exceptions import RayError

from policies.settings import describe, suggest
from router.config.keys import RecordError
from router.config.routing import Objective
from router.table import AdminReply
from serving.autoscaler import Counts
from serving.config.file import ConfigError, parse_args
from serving.config.role import Role
from serving.config.root import Config
from serving.config.show import differences
from serving.fleet.reconciler import Reconciler
from serving.fleet.state import FleetState
from serving.keyring import newly_refused
from serving.plan.capacity import Capacity, Shape, lacking
from serving.plan.planner import Shaper, is_settled
from serving.plan.records import (
    EngineProcessState,
    ModelState,
    Node,
    Revision,
    RoleReplica,
    groups_of,
    size_of,
)
from serving.plan.replica_set import surplus

# MERGED preview:
# MERGED What applying a config would do to the engines.


NO_LAUNCH: Mapping[str, list[str]] = {"restarts": [], "unplaceable": []}


def preview(state: FleetState, new: Config, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    # Configuring touches no unit, so those can be shared.
    copies = {name: replace(s, revisions=dict(s.revisions)) for name, s in state.servings.items()}
    after = replace(state, servings=copies)
    after.configure({}, new, now=0)
    fates = [_Fate(serving) for serving in after.servings.values()]
    capacity = Capacity(nodes.values(), after.servings.values())
    for fate in fates:
        capacity.free(fate.serving, fate.going())
    return {
        "restarts": [name for fate in fates for name in fate.restarts()],
        "unplaceable": [lack for fate in fates for lack in fate.unplaceable(capacity)],
    }


class _Fate:
    """What would become of one model's units."""

    def __init__(self, serving: ModelState) -> None:
        self.serving = serving
        self._groups = groups_of(serving)
        shaper = Shaper(serving, self._groups, now=0)
        rows = shaper.rows()
        self._removed = {unit.id for row in rows for m in surplus(row) for unit in m.units}
        self._removed |= {unit.id for _, unit in shaper.dropped()}
        self._outdated = {unit.id for row in rows for m in row.outdated() for unit in m.units}

    def restarts(self) -> Iterator[str]:
        for unit in self.serving.units.values():
            if unit.id in self._outdated and unit.id not in self._removed and unit.placement:
                yield from (self.serving.name_of(unit, replica) for replica in unit.replicas)

    def going(self) -> list[RoleReplica]:
        return [unit for unit in self.serving.units.values() if not self._stays(unit)]

    def unplaceable(self, capacity: Capacity) -> Iterator[str]:
        """Packs what is missing from the end state around what stays."""
        serving, topology = self.serving, self.serving.spec.network_topology
        lacks = []
        for staying, shapes in self._missing():
            domain = capacity.domain_of(staying, topology)
            if shapes and capacity.take(shapes, topology, domain) is None:
                lacks.append(lacking(capacity, shapes, topology))
        for lack, groups in Counter(lacks).items():
            yield f"{serving.name}: {groups} of {serving.wanted} groups; each {lack}"

    def _missing(self) -> Iterator[tuple[list[RoleReplica], list[Shape]]]:
        """For each group of the end state, the units that it has and the shapes that it lacks."""
        kept = {}
        for group in self._groups:
            if staying := [unit for unit in group.live if self._stays(unit)]:
                kept[group.index] = group.revision, staying
        new: list[tuple[str, list[RoleReplica]]] = [(self.serving.aim, [])]
        for revision, staying in [*kept.values(), *new * (self.serving.wanted - len(kept))]:
            wanted = Counter(size_of(self.serving, revision).wanted)
            roles = wanted - Counter(unit.role for unit in staying)
            bundles = self.serving.revisions[revision].bundles
            yield staying, [bundles[role] for role in roles.elements()]

    def _stays(self, unit: RoleReplica) -> bool:
        going = unit.id in self._removed or unit.id in self._outdated
        return unit.live and unit.placement is not None and not going


# MERGED rollback:
# MERGED A model's config with the launch settings of an earlier revision.


# The last two are no part of a revision, but must agree with the roles that are.
_RESTORED = ("model", "roles", "plugins", "gangPolicy", "rolloutStrategy")
_COUNTS = {"replicas", "autoscaling"}


def rolled_back(written: dict[str, Any], serving: ModelState, revision: str) -> dict[str, Any]:
    old, new = serving.revisions[revision], serving.revisions[serving.target]
    # Adapters change on their own, unless they belong to another base model or turned LoRA on.
    tied = (old.spec.model, old.lora) != (new.spec.model, new.lora)
    keys = (*_RESTORED, "adapters") if tied else _RESTORED
    kept = {key: value for key, value in written.items() if key not in keys}
    restored = kept | {key: old.written[key] for key in keys if key in old.written}
    return _with_counts_of(new, restored) if old.roles.keys() == new.roles.keys() else restored


def _with_counts_of(current: Revision, written: dict[str, Any]) -> dict[str, Any]:
    """Going back must not undo a scale-up."""
    roles = [
        {key: value for key, value in role.items() if key not in _COUNTS}
        | _counts(current.roles[role.get("name", "server")])
        for role in written.get("roles", [{}])
    ]
    return written | {"roles": roles, "gangPolicy": current.spec.gang_policy.model_dump()}


def _counts(role: Role) -> dict[str, Any]:
    return role.model_dump(
        mode="json", include=_COUNTS, exclude_unset=bool(role.autoscaling), exclude_none=True
    )


# MERGED status:
# MERGED The fleet's part of `/admin/status`.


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


_SET_BY_DEPLOY = ("state_dir", "gateways", "shutdown_timeout")


class Admin:
    """No operation awaits between reading the config and replacing it, so none can be lost."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._fleet = reconciler

    async def status(self) -> AdminReply:
        servings, nodes = self._fleet.state.servings, self._fleet.nodes
        models = {name: describe_model(serving, nodes) for name, serving in servings.items()}
        warnings = self._warnings(self._fleet.config)
        return AdminReply(200, {"models": models, "warnings": warnings})

    async def get_config(self) -> AdminReply:
        return AdminReply(200, self._fleet.state.args, _etag(self._fleet.state.args))

    async def put_config(self, args: Any, if_match: str | None, dry_run: bool) -> AdminReply:
        etag = _etag(self._fleet.state.args)
        if if_match is not None and if_match.strip() not in ("*", etag, etag.strip('"')):
            return _error(412, "config_changed", "The config has changed since it was read.")
        return await self._replace(args, dry_run)

    async def put_objective(self, name: str, fields: Any) -> AdminReply:
        if not isinstance(fields, dict) or fields.get("name", name) != name:
            return _invalid('the body should be an object such as {"priority": 10}, for this name')
        try:
            Objective.model_validate(objective := {"name": name, **fields})
        except ValidationError as error:
            return _invalid(*describe(error))
        return await self._replace_objectives(self._objectives() | {name: objective})

    async def delete_objective(self, name: str) -> AdminReply:
        objectives = self._objectives()
        if objectives.pop(name, None) is None:
            return _error(404, "objective_not_found", f"There is no objective {name!r}.")
        return await self._replace_objectives(objectives)

    async def rollback(self, name: str) -> AdminReply:
        serving = self._fleet.state.servings.get(name)
        if not serving or serving.removed:
            hint = suggest(name, self._fleet.state.servings)
            return _error(404, "model_not_found", f"Sluice launches no model {name!r}; {hint}")
        worked = serving.previous if serving.stable == serving.target else serving.stable
        if not worked:
            return _error(409, "no_revision", f"No earlier revision of {name!r} has worked.")
        args = self._fleet.state.args
        models = [
            rolled_back(model, serving, worked) if str(model["name"]) == name else model
            for model in args["models"]
        ]
        reply = await self._replace({**args, "models": models})
        if reply.status == 200 and not reply.body["changes"]:
            message = "The earlier revision differs only in `device`, or in having LoRA off."
            return _error(409, "no_revision", message)
        return reply

    async def logs(self, name: str) -> AdminReply:
        state = self._fleet.state
        named = {s.name_of(unit, replica): (unit, replica) for s, unit, replica in state.replicas()}
        if name not in named:
            return _error(404, "replica_not_found", f"No replica {name!r}; {suggest(name, named)}")
        unit, replica = named[name]  # during a surge, the newer of the two
        try:
            actor = self._fleet.holdings.actor(replica)
            lines = await actor.logs.remote() if actor else []
        except RayError:
            lines = []
        return AdminReply(200, {"lines": lines, "lastFailure": unit.last_failure or None})

    async def _replace_objectives(self, objectives: dict[str, Any]) -> AdminReply:
        args = {**self._fleet.state.args, "objectives": [*objectives.values()]}
        return await self._replace(args, launches=False)

    async def _replace(self, args: Any, dry_run: bool = False, launches: bool = True) -> AdminReply:
        """`launches` is whether the change could start or stop an engine."""
        fleet = self._fleet
        try:
            config = parse_args(args)
        except ConfigError as error:
            return _invalid(*error.problems)
        for name in _SET_BY_DEPLOY:
            if getattr(config, name) != getattr(fleet.config, name):
                return _invalid(f"{to_camel(name)}: cannot be changed live; use `serve deploy`")
        if refused := newly_refused(fleet.config, config, fleet.state.keys):
            return _invalid(*refused)
        effects = {
            "changes": differences(fleet.config, config),
            **(preview(fleet.state, config, fleet.nodes) if launches else NO_LAUNCH),
            "warnings": self._warnings(config),
        }
        if dry_run:
            return AdminReply(200, effects, _etag(fleet.state.args))
        try:
            await fleet.configure(args, config)
        except RecordError as error:
            message = f"Nothing was changed, and no key was revoked: {error}"
            return _error(503, "key_record_unavailable", message, type="server_error")
        return AdminReply(200, effects, _etag(args), fleet.publisher.table)

    def _warnings(self, config: Config) -> list[str]:
        return list(self._fleet.keyring.warnings(config, self._fleet.state.keys))

    def _objectives(self) -> dict[str, Any]:
        return {str(item["name"]): item for item in self._fleet.state.args.get("objectives") or ()}


def _etag(args: Any) -> str:
    return f'"{hashlib.sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()[:16]}"'


def _invalid(*problems: str) -> AdminReply:
    message = "Nothing was changed. " + "; ".join(problems)
    return _error(422, "invalid_config", message, problems=list(problems))


def _error(status: int, code: str, message: str, **more: Any) -> AdminReply:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return AdminReply(status, {"error": error | more})
