"""The `/admin` routes. All need the admin token, or the read-only one if they reveal no secret."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import JSONResponse

from router.api.lockout import find_lockout
from router.api.reader import read_admin_body
from router.api.views import large_json, view_routes
from router.config.admin_token import is_admin, read_token
from router.config.keys import format_time
from router.errors import ApiError
from router.router import Router
from router.table import AdminReply
from router.usage.database import LedgerError
from router.usage.ledger import UsageLedger

# What the read-only token may GET. The config, its history and engines' logs can hold secrets.
_READABLE = ("status", "overview", "usage", "requests", "keys")
# In these states a replica's `message` may be its engine's last line of output.
_MAY_BE_LOADING = ("starting", "draining", "stopping")

Json = dict[str, Any]
DryRun = Annotated[bool, Query(alias="dryRun")]


def admin_routes(router: Router, token: str, data_path: str) -> APIRouter:
    """Build the admin routes. `/admin/status` shows `data_path`, the way that requests come in."""

    read_only_token = read_token(token)

    async def authorise(request: Request, authorization: Annotated[str, Header()] = "") -> bool:
        """Refuse a caller who may not use this route. Return whether its token is read-only."""
        if is_admin(authorization, token):
            return False
        if not is_admin(authorization, read_only_token):
            message = "Send Authorization: Bearer <token>."
            raise ApiError.unauthorised("invalid_admin_token", message)
        if request.method != "GET" or request.scope["route"].path.split("/")[2] not in _READABLE:
            message = f"The read-only token shows only these: {', '.join(_READABLE)}."
            raise ApiError.of(403, "read_only_token", message)
        return True

    async def json_body(request: Request, if_empty: bytes = b"") -> Any:
        data = await read_admin_body(request.scope, request.receive, router.config.bounds)
        try:
            return msgspec.json.decode(data or if_empty)
        except (ValueError, RecursionError) as error:
            raise ApiError.bad_request(f"The body is not JSON: {error}") from None

    async def key_fields(request: Request) -> Json:
        fields = await json_body(request, if_empty=b"{}")
        if not isinstance(fields, dict):
            raise ApiError.bad_request('The body should be an object, such as {"expires": null}.')
        return fields

    async def forward(operation: str, *arguments: Any) -> Response:
        """Have the fleet carry out an admin operation, and return its reply."""
        return _response(await router.admin(operation, *arguments))

    routes = APIRouter(prefix="/admin", dependencies=[Depends(authorise)])
    routes.include_router(view_routes(router, Depends(_every_tenant)))

    @routes.get("/status")
    async def status(is_read_only: Annotated[bool, Depends(authorise)]) -> Response:
        shown = {"dataPath": data_path, **await router.status()}
        if is_read_only:
            shown |= {part: _without_output(shown[part]) for part in ("models", "warnings")}
        return large_json(shown)

    @routes.get("/keys")
    async def list_keys(tenant: str | None = None) -> Response:
        reply = await router.admin("list_keys", tenant)
        if reply.status == 200:
            listed = await asyncio.to_thread(
                _with_last_uses, reply.body["keys"], router.usage, tenant
            )
            return large_json(listed)
        return _response(reply)

    @routes.post("/keys")
    async def add_key(request: Request, tenant: str, name: str, force: bool = False) -> Response:
        fields = await key_fields(request)
        lockout = await find_lockout(router, None, given_key=[tenant])
        if lockout.problem and not force:
            raise lockout.refusal()
        return _response(await router.admin("add_key", tenant, name, fields), lockout.warnings)

    @routes.patch("/keys")
    async def edit_key(request: Request, tenant: str, name: str) -> Response:
        return await forward("edit_key", tenant, name, await key_fields(request))

    @routes.delete("/keys")
    async def revoke_key(tenant: str, name: str) -> Response:
        return await forward("revoke_key", tenant, name)

    @routes.get("/config")
    async def get_config() -> Response:
        return await forward("get_config")

    @routes.put("/config")
    async def put_config(
        request: Request,
        if_match: Annotated[str | None, Header()] = None,
        dry_run: DryRun = False,
        restore: Annotated[list[str] | None, Query(alias="restoreKey")] = None,
        file: Annotated[str | None, Query(max_length=4096)] = None,
        force: bool = False,
    ) -> Response:
        args = await json_body(request)
        options = restore or (), file, force
        lockout = await find_lockout(router, args)
        if lockout.problem and not (force or dry_run):
            # `force` would override another refusal too, so the user must hear of both.
            preview = await router.admin("put_config", args, if_match, True, *options)
            raise lockout.refusal(preview.body.get("error", {}).get("message", ""))
        reply = await router.admin("put_config", args, if_match, dry_run, *options)
        return _response(reply, lockout.warnings)

    @routes.get("/history")
    async def history() -> Response:
        return await forward("history")

    @routes.post("/history/{number}/rollback")
    async def rollback_to(
        number: int, model: str | None = None, dry_run: DryRun = False
    ) -> Response:
        return await forward("rollback_to", number, model, dry_run)

    @routes.put("/objectives/{name:path}")
    async def put_objective(name: str, request: Request) -> Response:
        return await forward("put_objective", name, await json_body(request))

    @routes.delete("/objectives/{name:path}")
    async def delete_objective(name: str) -> Response:
        return await forward("delete_objective", name)

    @routes.post("/models/{name:path}/rollback")
    async def rollback(name: str, dry_run: DryRun = False) -> Response:
        return await forward("rollback", name, dry_run)

    @routes.get("/replicas/{name:path}/logs")
    async def logs(name: str) -> Response:
        return await forward("logs", name)

    return routes


async def _every_tenant() -> None:
    return None


def _response(reply: AdminReply, warnings: Sequence[str] = ()) -> Response:
    """Return the fleet's reply, with more warnings if it is a success."""
    body = reply.body
    if warnings and reply.status == 200:
        body = body | {"warnings": [*warnings, *body["warnings"]]}
    return JSONResponse(body, reply.status, {"etag": reply.etag} if reply.etag else None)


def _without_output(value: Any) -> Any:
    """Cut each text to its first line. The rest quotes an engine's output or the config."""
    if isinstance(value, dict):
        quoted = "message" if value.get("state") in _MAY_BE_LOADING else None
        return {name: _without_output(item) for name, item in value.items() if name != quoted}
    if isinstance(value, list):
        return [_without_output(item) for item in value]
    return value.partition("\n")[0] if isinstance(value, str) else value


def _with_last_uses(keys: list[Json], ledger: UsageLedger | None, tenant: str | None) -> Json:
    """Return the list of keys, with the last use of each. It reads the ledger, and so blocks."""
    uses, warnings = {}, []
    try:
        uses = ledger.last_uses(tenant) if ledger else {}
    except LedgerError as error:
        warnings.append(f"last uses are not shown, as the ledger cannot be read: {error}")
    for key in keys:
        at = uses.get((key["tenant"], key["name"]))
        used = format_time(datetime.fromtimestamp(at, UTC)) if at else None
        # An earlier use was by a revoked key of the same name.
        key["lastUsed"] = used if used and used >= (key["created"] or "") else None
    return {"keys": keys, "warnings": warnings}
