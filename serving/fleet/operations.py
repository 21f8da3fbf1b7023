"""The admin operations: status, changes of config and their history, rollback, and logs.

This is the only validator and writer of the live config, so no change can overwrite another unseen.
"""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from ray.exceptions import RayError

from policies.settings import describe, suggest
from router.config.key_list import keys_in_force
from router.config.keys import KeyRecord, RecordError, short_hash
from router.config.routing import Objective
from router.config.state_files import StateError
from router.table import AdminReply
from serving.autoscaler import Counts
from serving.config.file import ConfigError, parse_args
from serving.config.root import Config
from serving.config.secrets import without_secrets
from serving.config.show import abridged, differences
from serving.fleet.history import ROLLBACK
from serving.fleet.key_operations import KeyAdmin
from serving.fleet.preview import NO_EFFECTS, preview
from serving.fleet.rollback import SET_BY_DEPLOY, returned_to, rolled_back, with_model_of
from serving.fleet.stale_files import base_of, undone_changes
from serving.keyring import forbidden_new_keys, keys_to_restore
from serving.plan.planner import is_settled
from serving.plan.records import (
    EngineProcessState,
    ModelState,
    Node,
    RoleReplica,
    groups_of,
)

Json = dict[str, Any]

UNDONE_SHOWN = 20


class Admin(KeyAdmin):
    """Answers the admin routes that need the Fleet. The Router calls its methods by name.

    No method awaits between reading the config and replacing it, so no change can be lost.
    """

    async def status(self) -> AdminReply:
        """Return the Fleet's part of `/admin/status`."""
        fleet = self._fleet
        models = {model.name: describe_model(model, fleet.nodes) for model in fleet.state.models}
        warnings = [*filter(None, [*fleet.notices, fleet.history.problem])]
        warnings += fleet.keyring.warnings(fleet.config, fleet.state.keys)
        return AdminReply(200, {"models": models, "warnings": warnings})

    async def get_config(self) -> AdminReply:
        return AdminReply(200, self._fleet.state.args, _etag(self._fleet.state.args))

    async def history(self) -> AdminReply:
        """Return what changed and when, oldest first."""
        entries = [
            {"number": e.number, "at": f"{e.at:%FT%TZ}", "action": e.action}
            | {"file": e.file, "changes": e.changes}
            for e in self._fleet.history.entries
        ]
        return AdminReply(200, {"entries": entries})

    async def put_config(
        self,
        args: Any,
        if_match: str | None,
        dry_run: bool,
        restore: Sequence[str] = (),
        file: str | None = None,
        force: bool = False,
    ) -> AdminReply:
        """Replace the live config, unless `if_match` is the ETag of another one.

        `restore` has the hashes of keys in `args` that are to work again, though they were revoked.
        `args` from a `file` may undo changes that are later than it only with `force`.
        """
        etag = _etag(self._fleet.state.args)
        if if_match is not None and if_match.strip() not in ("*", etag, etag.strip('"')):
            return _error(412, "config_changed", "The config has changed since it was read.")
        action = "apply --force" if force else "apply"
        return await self._replace_config(
            action, args, dry_run, restore=restore, file=file, force=force
        )

    async def put_objective(self, name: str, fields: Any) -> AdminReply:
        """Add an objective to the live config, or replace the one of that name."""
        if not isinstance(fields, dict) or fields.get("name", name) != name:
            return _invalid('the body should be an object such as {"priority": 10}, for this name')
        objective = {"name": name, **fields}
        try:
            Objective.model_validate(objective)
        except ValidationError as error:
            return _invalid(*describe(error))
        objectives = self._objectives() | {name: objective}
        return await self._replace_objectives("set objective", objectives)

    async def delete_objective(self, name: str) -> AdminReply:
        objectives = self._objectives()
        if objectives.pop(name, None) is None:
            return _error(404, "objective_not_found", f"There is no objective {name!r}.")
        return await self._replace_objectives("delete objective", objectives)

    async def rollback(self, name: str, dry_run: bool = False) -> AdminReply:
        """Put the launch settings that last worked, before the current ones, back in the config."""
        state = self._fleet.state
        model = state.servings.get(name)
        if not model or model.removed:
            hint = suggest(name, state.servings)
            if any(each.name == name for each in self._fleet.config.models):
                hint = "it has `endpoints`, so name an entry of `sluice history` with --to"
            elif name.isdecimal():
                hint = f"did you mean --to {name}?"
            return _error(404, "model_not_found", f"Sluice launches no model {name!r}; {hint}")
        revision = model.previous if model.stable == model.target else model.stable
        if not revision:
            message = f"No earlier revision of {name!r} has worked on this cluster; try --to ENTRY."
            return _error(409, "no_revision", message)
        models = [
            rolled_back(written, model, revision) if str(written["name"]) == name else written
            for written in state.args["models"]
        ]
        reply = await self._replace_config(
            f"{ROLLBACK} {name}", {**state.args, "models": models}, dry_run
        )
        if reply.status == 200 and not reply.body["changes"]:
            message = "The earlier revision differs only in `device`, or in having LoRA off."
            return _error(409, "no_revision", message)
        return reply

    async def rollback_to(self, number: int, model: str | None, dry_run: bool) -> AdminReply:
        """Return the config, or one model's part of it, to what it was after an entry."""
        state = self._fleet.state
        earlier = self._fleet.history.args_at(number)
        if not earlier:
            message = f"There is no entry {number}; `sluice history` lists those that are kept."
            return _error(404, "entry_not_found", message)
        if model is None:
            keyed = {key.tenant for key in keys_in_force(self._fleet.config.tenants, state.keys)}
            args = returned_to(earlier, state.args, keyed)
            return await self._replace_config(f"{ROLLBACK} --to {number}", args, dry_run)
        if one := with_model_of(earlier, state.args, model):
            return await self._replace_config(f"{ROLLBACK} {model} --to {number}", one, dry_run)
        return _error(404, "model_not_found", f"Entry {number} has no model {model!r}.")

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

    async def _replace_objectives(self, action: str, objectives: Json) -> AdminReply:
        args = {**self._fleet.state.args, "objectives": [*objectives.values()]}
        return await self._replace_config(action, args, affects_engines=False)

    async def _replace_config(
        self,
        action: str,
        args: Any,
        dry_run: bool = False,
        *,
        affects_engines: bool = True,
        restore: Sequence[str] = (),
        file: str | None = None,
        force: bool = False,
    ) -> AdminReply:
        """Validate a config and make it the live one. The reply says what that changes."""
        fleet = self._fleet
        try:
            config = parse_args(args)
            fleet.keyring.check_closed(config, fleet.state.keys)
            restored = keys_to_restore(config, restore)
        except ConfigError as error:
            return _invalid(*error.problems)
        for name in SET_BY_DEPLOY:
            if getattr(config, name) != getattr(fleet.config, name):
                return _invalid(f"{to_camel(name)}: cannot be changed live; use `serve deploy`")
        keys = fleet.state.keys.pardoning(restored)
        if refused := forbidden_new_keys(fleet.config, config, keys):
            return _invalid(*refused)
        base = base_of(file, args, fleet.history) if file else None
        undone = undone_changes(base, config, fleet.config, fleet.history) if base else []
        if undone and not force:
            return _stale(undone)
        restorations = [
            f"tenants.{tenant}.keys: restored {short_hash(key)}"
            for key, tenant in restored.items()
            if fleet.state.keys.rejects(key, tenant)
        ]
        changes = differences(fleet.config, config) + restorations
        changes += _resumed_keys(fleet.config, config, keys)
        now = time.time()
        effects = {
            "changes": changes,
            **(preview(fleet.state, config, fleet.nodes, now) if affects_engines else NO_EFFECTS),
            "warnings": list(fleet.keyring.warnings(config, keys)),
        }
        if dry_run:
            return AdminReply(200, effects, _etag(fleet.state.args))
        # A file that changes nothing is still recorded once, as the base of its next edit.
        new_base = base and (base.file, base.args) != (file, args)
        is_news = changes or new_base or args != fleet.state.args
        try:
            fleet.configure(args, config, restored)
        except StateError as error:
            message = f"Nothing was changed, and no key was revoked: {error}"
            of_keys = isinstance(error, RecordError)
            code = "key_record_unavailable" if of_keys else "state_unavailable"
            return _error(503, code, message, type="server_error")
        if is_news:
            fleet.history.record(action, changes, args, file)
        await fleet.publish()
        return AdminReply(200, effects, _etag(args), fleet.publisher.table)

    def _objectives(self) -> Json:
        """Return the live config's objectives, as they were written, by name."""
        return {str(item["name"]): item for item in self._fleet.state.args.get("objectives") or ()}


def _resumed_keys(old: Config, new: Config, record: KeyRecord) -> list[str]:
    """Return a line for each added key that works again, as the new config lists its tenant."""
    returning = {tenant.name for tenant in new.tenants} - {tenant.name for tenant in old.tenants}
    keys = (key for key in record.added.values() if key.tenant in returning)
    return [f"tenants.{key.tenant}.keys: {key.name} works again" for key in keys]


def _etag(args: Any) -> str:
    return f'"{hashlib.sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()[:16]}"'


def _invalid(*problems: str) -> AdminReply:
    message = "Nothing was changed. " + "; ".join(problems)
    return _error(422, "invalid_config", message, problems=list(problems))


def _stale(undone: list[str]) -> AdminReply:
    message = (
        "Nothing was changed, because this file would undo later changes:"
        + "".join(f"\n  {line}" for line in abridged(undone, UNDONE_SHOWN))
        + "\nPut them in the file (`sluice config` prints what is live), or undo them with --force."
    )
    return _error(409, "stale_file", message)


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
            "message": without_secrets(model.halted or model.blocked) or None,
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
        "message": model.why_waiting(replica) or without_secrets(process.message),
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
            name: without_secrets(process.adapter_errors[source])
            for name, source in model.adapters_for(replica).items()
            if source in process.adapter_errors and process.adapters.get(name) != source
        },
        "failures": replica.failures,
        "lastFailure": without_secrets(replica.last_failure),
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
