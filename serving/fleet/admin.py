"""The admin operations. This is the one validator and writer of the live config."""

import hashlib
import json
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from ray.exceptions import RayError

from policies.settings import describe, suggest
from router.access.record import RecordError
from router.config import Objective
from router.table import AdminReply
from serving.config.file import ConfigError, parse_args
from serving.config.root import Config
from serving.config.show import differences
from serving.fleet import status
from serving.fleet.preview import NO_LAUNCH, preview
from serving.fleet.reconciler import Reconciler
from serving.fleet.rollback import rolled_back
from serving.keyring import newly_refused

_SET_BY_DEPLOY = ("state_dir", "gateways", "shutdown_timeout")


class Admin:
    """No operation awaits between reading the config and replacing it, so none can be lost."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._fleet = reconciler

    async def status(self) -> AdminReply:
        servings, nodes = self._fleet.state.servings, self._fleet.nodes
        models = {name: status.describe_model(serving, nodes) for name, serving in servings.items()}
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
