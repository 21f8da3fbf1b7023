"""The admin operations: status, changes of config and their preview, rollback, and logs.

This is the only validator and writer of the live config, so no change can overwrite another unseen.
"""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from ray.exceptions import RayError

from policies.settings import describe, suggest
from router.config.keys import RecordError, short_hash
from router.config.routing import Objective
from router.config.state_files import StateError
from router.table import AdminReply
from serving.autoscaler import Counts
from serving.config.file import ConfigError, parse_args
from serving.config.role import Role
from serving.config.root import Config
from serving.config.show import differences
from serving.fleet.reconciler import Reconciler
from serving.fleet.state import FleetState
from serving.keyring import forbidden_new_keys, keys_to_restore
from serving.plan.capacity import Capacity, Shape
from serving.plan.planner import ModelLayout, is_settled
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

Json = dict[str, Any]

_SET_BY_DEPLOY = ("state_dir", "gateways", "shutdown_timeout")
_EMPTY_PREVIEW: Mapping[str, list[str]] = {"restarts": [], "unplaceable": []}
# What a rollback restores. The last two are no part of a revision, but must agree with its roles.
_RESTORED_KEYS = ("model", "roles", "plugins", "sleep", "gangPolicy", "rolloutStrategy")
_COUNT_KEYS = {"replicas", "autoscaling"}


class Admin:
    """Answers the admin routes that need the Fleet. The Router calls its methods by name.

    No method awaits between reading the config and replacing it, so no change can be lost.
    """

    def __init__(self, reconciler: Reconciler) -> None:
        self._fleet = reconciler

    async def status(self) -> AdminReply:
        """Return the Fleet's part of `/admin/status`."""
        fleet = self._fleet
        models = {model.name: describe_model(model, fleet.nodes) for model in fleet.state.models}
        warnings = [fleet.notice] if fleet.notice else []
        warnings += fleet.keyring.warnings(fleet.config, fleet.state.keys)
        return AdminReply(200, {"models": models, "warnings": warnings})

    async def get_config(self) -> AdminReply:
        return AdminReply(200, self._fleet.state.args, _etag(self._fleet.state.args))

    async def put_config(
        self, args: Any, if_match: str | None, dry_run: bool, *restore: str
    ) -> AdminReply:
        """Replace the live config, unless `if_match` is the ETag of another one.

        `restore` has the hashes of keys in `args` that are to work again, though they were revoked.
        """
        etag = _etag(self._fleet.state.args)
        if if_match is not None and if_match.strip() not in ("*", etag, etag.strip('"')):
            return _error(412, "config_changed", "The config has changed since it was read.")
        return await self._replace_config(args, dry_run, restore=restore)

    async def put_objective(self, name: str, fields: Any) -> AdminReply:
        """Add an objective to the live config, or replace the one of that name."""
        if not isinstance(fields, dict) or fields.get("name", name) != name:
            return _invalid('the body should be an object such as {"priority": 10}, for this name')
        objective = {"name": name, **fields}
        try:
            Objective.model_validate(objective)
        except ValidationError as error:
            return _invalid(*describe(error))
        return await self._replace_objectives(self._objectives() | {name: objective})

    async def delete_objective(self, name: str) -> AdminReply:
        objectives = self._objectives()
        if objectives.pop(name, None) is None:
            return _error(404, "objective_not_found", f"There is no objective {name!r}.")
        return await self._replace_objectives(objectives)

    async def rollback(self, name: str) -> AdminReply:
        """Put the launch settings that last worked, before the current ones, back in the config."""
        state = self._fleet.state
        model = state.servings.get(name)
        if not model or model.removed:
            hint = suggest(name, state.servings)
            return _error(404, "model_not_found", f"Sluice launches no model {name!r}; {hint}")
        revision = model.previous if model.stable == model.target else model.stable
        if not revision:
            return _error(409, "no_revision", f"No earlier revision of {name!r} has worked.")
        models = [
            rolled_back(written, model, revision) if str(written["name"]) == name else written
            for written in state.args["models"]
        ]
        reply = await self._replace_config({**state.args, "models": models})
        if reply.status == 200 and not reply.body["changes"]:
            message = "The earlier revision differs only in `device`, or in having LoRA off."
            return _error(409, "no_revision", message)
        return reply

    async def logs(self, name: str) -> AdminReply:
        """Return the latest output of the process with this name, and its last failure."""
        # During a surge two processes have one name, and the newer is kept.
        named = {
            model.name_of(replica, process): (replica, process)
            for model, replica, process in self._fleet.state.all_processes()
        }
        if name not in named:
            return _error(404, "replica_not_found", f"No replica {name!r}; {suggest(name, named)}")
        replica, process = named[name]
        try:
            actor = self._fleet.keeper.actor(process)
            lines = await actor.logs.remote() if actor else []
        except RayError:
            lines = []
        return AdminReply(200, {"lines": lines, "lastFailure": replica.last_failure or None})

    async def _replace_objectives(self, objectives: Json) -> AdminReply:
        args = {**self._fleet.state.args, "objectives": [*objectives.values()]}
        return await self._replace_config(args, affects_engines=False)

    async def _replace_config(
        self,
        args: Any,
        dry_run: bool = False,
        affects_engines: bool = True,
        restore: Sequence[str] = (),
    ) -> AdminReply:
        """Validate a config and make it the live one. The reply says what that changes."""
        fleet = self._fleet
        try:
            config = parse_args(args)
            fleet.keyring.check_closed(config, fleet.state.keys)
            restored = keys_to_restore(config, restore)
        except ConfigError as error:
            return _invalid(*error.problems)
        for name in _SET_BY_DEPLOY:
            if getattr(config, name) != getattr(fleet.config, name):
                return _invalid(f"{to_camel(name)}: cannot be changed live; use `serve deploy`")
        keys = fleet.state.keys.pardoning(restored)
        if refused := forbidden_new_keys(fleet.config, config, keys):
            return _invalid(*refused)
        restorations = [
            f"tenants.{tenant}.keys: restored {short_hash(key)}"
            for key, tenant in restored.items()
            if fleet.state.keys.rejects(key, tenant)
        ]
        effects = {
            "changes": differences(fleet.config, config) + restorations,
            **(preview(fleet.state, config, fleet.nodes) if affects_engines else _EMPTY_PREVIEW),
            "warnings": list(fleet.keyring.warnings(config, keys)),
        }
        if dry_run:
            return AdminReply(200, effects, _etag(fleet.state.args))
        try:
            await fleet.configure(args, config, restored)
        except StateError as error:
            message = f"Nothing was changed, and no key was revoked: {error}"
            of_keys = isinstance(error, RecordError)
            code = "key_record_unavailable" if of_keys else "state_unavailable"
            return _error(503, code, message, type="server_error")
        return AdminReply(200, effects, _etag(args), fleet.publisher.table)

    def _objectives(self) -> Json:
        """Return the live config's objectives, as they were written, by name."""
        return {str(item["name"]): item for item in self._fleet.state.args.get("objectives") or ()}


def _etag(args: Any) -> str:
    return f'"{hashlib.sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()[:16]}"'


def _invalid(*problems: str) -> AdminReply:
    message = "Nothing was changed. " + "; ".join(problems)
    return _error(422, "invalid_config", message, problems=list(problems))


def _error(status: int, code: str, message: str, **more: Any) -> AdminReply:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return AdminReply(status, {"error": error | more})


# Status


def describe_model(model: ModelState, nodes: Mapping[str, Node]) -> Json:
    """Return a model's part of `/admin/status`, where each process is listed as a replica."""
    replicas = sorted(model.role_replicas, key=lambda r: (r.group_index, r.role, r.index))
    described = {
        "groups": {
            "wanted": model.wanted_groups,
            "ready": len({group.index for group in groups_of(model) if group.ready}),
        },
        "rollout": {
            "state": _rollout_state(model, nodes),
            "revision": model.target,
            "stableRevision": model.stable,
            "message": model.halted or model.blocked or None,
        },
        "replicas": [
            _describe_process(model, replica, process, nodes)
            for replica in replicas
            for process in replica.processes
        ],
    }
    if model.scaled:
        described["autoscaling"] = _describe_autoscaling(model, model.scaled)
        described["handovers"] = [asdict(each) | {"text": str(each)} for each in model.handovers]
    if model.swap_seconds:
        described["swapSeconds"] = {step: round(s, 2) for step, s in model.swap_seconds.items()}
    return described


def _rollout_state(model: ModelState, nodes: Mapping[str, Node]) -> str:
    if model.halted:
        return "stopped"
    adapters_loaded = all(
        model.adapters_for(replica) == replica.entry.adapters
        for replica in model.role_replicas
        if replica.serving  # a sleeper loads its adapters once it is awake
    )
    complete = adapters_loaded and is_settled(model, nodes, time.time())
    return "complete" if complete else "progressing"


def _describe_process(
    model: ModelState, replica: RoleReplica, process: EngineProcessState, nodes: Mapping[str, Node]
) -> Json:
    node = nodes.get(replica.placement.nodes[process.index]) if replica.placement else None
    described = {
        "id": process.id or f"{replica.id}-{process.index}",
        "name": model.name_of(replica, process),
        "state": _process_state(replica, process),
        "message": model.why_waiting(replica) or process.message,
        "group": replica.group_index,
        "role": replica.role,
        "workerIndex": process.index,
        "revision": model.role_hash(replica.revision, replica.role),
        "outdated": not model.is_on_revision(replica, model.target),
        "gpus": model.bundles(replica)[process.index].gpus,
        "node": node and node.id,
        "sharedGpus": replica.placement.id if replica.placement and model.sleeps(replica) else None,
        "url": process.url,
        "pid": process.pid,
        "labels": process.launch.labels if process.launch else {},
        "adapters": sorted(process.adapters),
        "adapterErrors": {
            name: process.adapter_errors[source]
            for name, source in model.adapters_for(replica).items()
            if source in process.adapter_errors and process.adapters.get(name) != source
        },
        "failures": replica.failures,
        "lastFailure": replica.last_failure,
    }
    return {key: value for key, value in described.items() if value not in (None, "", [], {})}


def _process_state(replica: RoleReplica, process: EngineProcessState) -> str:
    if replica.leaving and process.phase != "failed":
        return "stopping" if replica.stopping else "draining"
    if not replica.placement:
        return "pending"
    if process.phase == "idle":
        return "restarting" if replica.failures else "pending"
    return replica.turn if process.phase == "ready" and replica.turn != "awake" else process.phase


def _describe_autoscaling(model: ModelState, counts: Counts) -> Json:
    roles = {
        role.name: {
            "desired": counts.total(role.name),
            "min": model.spec.replica_range.least * role.replica_range.least,
            "max": model.spec.replica_range.most * role.replica_range.most,
            "coldStart": model.cold_starts.get(role.name),
        }
        for role in model.spec.roles
    }
    decisions = [{"at": at, **asdict(d), "text": str(d)} for at, d in model.scaling_log.recent]
    return {"roles": roles, "decisions": decisions, "problem": model.scaling_log.problem}


# Preview


def preview(state: FleetState, new: Config, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    """Return which processes a new config would restart, and which groups would not fit."""
    # Configuring touches no replica, so the copy can share those.
    copies = {name: replace(m, revisions=dict(m.revisions)) for name, m in state.servings.items()}
    after = replace(state, servings=copies)
    after.configure({}, new, now=0)
    previews = [_ModelPreview(model) for model in after.models]
    capacity = Capacity(nodes.values(), after.models)
    for each in previews:
        capacity.free(each.model, each.leaving())
    return {
        "restarts": [name for each in previews for name in each.restarts()],
        "unplaceable": [message for each in previews for message in each.unplaceable(capacity)],
    }


class _ModelPreview:
    """What would become of one model's replicas, now that it has its new config."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        layout = ModelLayout(model, now=0)
        sets = layout.replica_sets()
        self._groups = layout.groups
        self._removed = {r.id for each in sets for member in surplus(each) for r in member.replicas}
        self._removed |= {replica.id for _, replica in layout.dropped_replicas()}
        self._outdated = {r.id for each in sets for m in each.outdated() for r in m.replicas}

    def restarts(self) -> Iterator[str]:
        """Yield the names of the processes that a rollout would replace."""
        for replica in self.model.role_replicas:
            replaced = replica.id in self._outdated and replica.id not in self._removed
            if replaced and replica.placement:
                yield from (self.model.name_of(replica, process) for process in replica.processes)

    def leaving(self) -> list[RoleReplica]:
        """Return the replicas that would hold no resources in the end."""
        return [replica for replica in self.model.role_replicas if not self._stays(replica)]

    def unplaceable(self, capacity: Capacity) -> Iterator[str]:
        """Pack the new replicas around those that stay, and yield why any do not fit."""
        model = self.model
        topology = model.spec.network_topology
        shortages = Counter[str]()
        if model.revisions[model.launch_revision].sleeps:
            return  # it needs no GPUs of its own, and takes its turn on those that there are
        for staying, shapes in self._final_groups():
            domain = capacity.domain_of(staying, topology)
            if shapes and capacity.take(shapes, topology, domain) is None:
                shortages[capacity.describe_shortage(shapes, topology)] += 1
        for shortage, groups in shortages.items():
            yield f"{model.name}: {groups} of {model.wanted_groups} groups; each {shortage}"

    def _final_groups(self) -> Iterator[tuple[list[RoleReplica], list[Shape]]]:
        """Yield, for each group in the end, the replicas that stay and the shapes to be added."""
        model = self.model
        kept = {}
        for group in self._groups:
            if staying := [replica for replica in group.live if self._stays(replica)]:
                kept[group.index] = group.revision, staying
        groups = list(kept.values())
        groups += [(model.launch_revision, [])] * (model.wanted_groups - len(kept))
        for revision, staying in groups:
            wanted = Counter(size_of(model, revision).wanted)
            missing = wanted - Counter(replica.role for replica in staying)
            bundles = model.revisions[revision].bundles
            yield staying, [bundles[role] for role in missing.elements()]

    def _stays(self, replica: RoleReplica) -> bool:
        leaves = replica.id in self._removed or replica.id in self._outdated
        return replica.live and replica.placement is not None and not leaves


# Rollback


def rolled_back(written: Json, model: ModelState, revision: str) -> Json:
    """Return a model's config, as written, with the launch settings of an earlier revision."""
    old = model.revisions[revision]
    current = model.revisions[model.target]
    # Keep today's adapters, unless the base model or the LoRA setting differs.
    with_adapters = (old.spec.model, old.lora) != (current.spec.model, current.lora)
    keys = (*_RESTORED_KEYS, "adapters") if with_adapters else _RESTORED_KEYS
    kept = {key: value for key, value in written.items() if key not in keys}
    restored = kept | {key: old.written[key] for key in keys if key in old.written}
    if old.roles.keys() == current.roles.keys():
        return _with_counts_of(current, restored)
    return restored


def _with_counts_of(current: Revision, written: Json) -> Json:
    """Return a model's config with today's counts, so that going back undoes no scale-up."""
    roles = [
        {key: value for key, value in role.items() if key not in _COUNT_KEYS}
        | _written_counts(current.roles[role.get("name", "server")])
        for role in written.get("roles", [{}])
    ]
    return written | {"roles": roles, "gangPolicy": current.spec.gang_policy.model_dump()}


def _written_counts(role: Role) -> Json:
    return role.model_dump(
        mode="json", include=_COUNT_KEYS, exclude_unset=bool(role.autoscaling), exclude_none=True
    )
