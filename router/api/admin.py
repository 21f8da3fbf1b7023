"""The `/admin` routes. All of them need the admin token, since a config can run commands."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import JSONResponse

from router.api.reader import read_admin_body
from router.config.admin_token import is_admin
from router.errors import ApiError
from router.request.caller import normalise_id
from router.router import Router
from router.telemetry.explain import RequestQuery
from router.telemetry.overview import overview
from router.usage.database import LedgerError
from router.usage.ledger import UsageLedger
from router.usage.report import UsageQuery

DryRun = Annotated[bool, Query(alias="dryRun")]


def admin_routes(router: Router, token: str, data_path: str) -> APIRouter:
    """Build the admin routes. `/admin/status` shows `data_path`, the way that requests come in."""

    async def authorise(authorization: Annotated[str, Header()] = "") -> None:
        if not is_admin(authorization, token):
            message = "Send Authorization: Bearer <token>."
            raise ApiError.unauthorised("invalid_admin_token", message)

    async def json_body(request: Request) -> Any:
        data = await read_admin_body(request.scope, request.receive, router.config.bounds)
        try:
            return msgspec.json.decode(data)
        except (ValueError, RecursionError) as error:
            raise ApiError.bad_request(f"The body is not JSON: {error}") from None

    async def forward(operation: str, *arguments: Any) -> Response:
        """Have the fleet carry out an admin operation, and return its reply."""
        reply = await router.admin(operation, *arguments)
        return JSONResponse(reply.body, reply.status, {"etag": reply.etag} if reply.etag else None)

    routes = APIRouter(prefix="/admin", dependencies=[Depends(authorise)])

    @routes.get("/status")
    async def status() -> Response:
        return _json({"dataPath": data_path, **await router.status()})

    @routes.get("/overview")
    async def get_overview(since: float = 0) -> Response:
        return _json(overview(router.history, router.config, since))

    @routes.get("/usage")
    async def usage(request: Request) -> Response:
        return await _usage_response(router.usage, request)

    @routes.get("/requests")
    async def notable(query: Annotated[RequestQuery, Query()]) -> Response:
        return JSONResponse({"requests": await router.recent.notable(query)})

    @routes.get("/requests/{name:path}")
    async def explain(name: str) -> Response:
        found = await router.recent.find(normalise_id(name))
        if not found:
            count = router.timings.requests_kept
            kept = f"the Router keeps the last {count:,} of each outcome, until it restarts"
            raise ApiError.of(404, "request_not_found", f"No request has this id; {kept}.")
        return JSONResponse({"requests": found})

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
        return await forward("put_config", args, if_match, dry_run, restore or (), file, force)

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


def _json(body: object) -> Response:
    """Return a large body as JSON, in a tenth of the time that `JSONResponse` takes."""
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _usage_response(ledger: UsageLedger | None, request: Request) -> Response:
    """Answer `GET /admin/usage`. The ledger is read in a thread, so that no stream waits for it."""
    if not ledger:
        raise ApiError.of(404, "no_ledger", "This router keeps no usage ledger.")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise ApiError.bad_request("Give each parameter only once.")
    try:
        query = UsageQuery.parse(request.query_params)
    except ValueError as error:
        raise ApiError.bad_request(str(error)) from None
    try:
        report = await asyncio.to_thread(_usage_report, ledger, query)
    except LedgerError as error:
        raise ApiError.of(503, "ledger_unavailable", f"Cannot read the ledger: {error}") from None
    return Response(report, media_type="application/json")


def _usage_report(ledger: UsageLedger, query: UsageQuery) -> bytes:
    report = query.report(ledger.daily_totals(query.selection))
    return msgspec.json.encode(report | {"problem": ledger.problem})
