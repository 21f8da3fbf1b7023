"""The admin routes. A config can run commands, so all of them need the token."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import JSONResponse

from router.api.inference import read_admin_body
from router.config.admin_token import is_admin
from router.errors import ApiError
from router.request.caller import known_as
from router.router import Router
from router.telemetry.overview import overview
from router.usage.database import LedgerError
from router.usage.ledger import UsageLedger
from router.usage.report import UsageQuery

# MERGED route:
# MERGED `GET /admin/usage`.


async def usage_response(ledger: UsageLedger | None, request: Request) -> Response:
    if not ledger:
        raise ApiError.of(404, "no_ledger", "This router keeps no usage ledger.")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise ApiError.bad_request("Give each parameter only once.")
    try:
        query = UsageQuery.parse(request.query_params)
    except ValueError as error:
        raise ApiError.bad_request(str(error)) from None
    try:
        return Response(
            await asyncio.to_thread(_answer, ledger, query), media_type="application/json"
        )
    except LedgerError as error:
        raise ApiError.of(503, "ledger_unavailable", f"Cannot read the ledger: {error}") from None


def _answer(ledger: UsageLedger, query: UsageQuery) -> bytes:
    report = query.report(ledger.lines(query.selection))
    return msgspec.json.encode(report | {"problem": ledger.problem})


def admin_routes(router: Router, token: str, data_path: str) -> APIRouter:
    async def authorise(authorization: Annotated[str, Header()] = "") -> None:
        if not is_admin(authorization, token):
            message = "Send Authorization: Bearer <token>."
            raise ApiError.unauthorised("invalid_admin_token", message)

    async def json_body(request: Request) -> Any:
        data = await read_admin_body(request.scope, request.receive, router.front.config.bounds)
        try:
            return msgspec.json.decode(data)
        except (ValueError, RecursionError) as error:
            raise ApiError.bad_request(f"The body is not JSON: {error}") from None

    async def forward(operation: str, *arguments: Any) -> Response:
        reply = await router.admin(operation, *arguments)
        return JSONResponse(reply.body, reply.status, {"etag": reply.etag} if reply.etag else None)

    routes = APIRouter(prefix="/admin", dependencies=[Depends(authorise)])

    @routes.get("/status")
    async def status() -> Response:
        return JSONResponse({"dataPath": data_path, **await router.status()})

    @routes.get("/overview")
    async def who_waits(since: float = 0) -> Response:
        shown = overview(router.history, router.front.config, since)
        return Response(msgspec.json.encode(shown), media_type="application/json")

    @routes.get("/usage")
    async def usage(request: Request) -> Response:
        return await usage_response(router.usage, request)

    @routes.get("/requests/{name:path}")
    async def explain(name: str) -> Response:
        if not (found := router.recent.find(known_as(name))):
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
        dry_run: Annotated[bool, Query(alias="dryRun")] = False,
    ) -> Response:
        return await forward("put_config", await json_body(request), if_match, dry_run)

    @routes.put("/objectives/{name:path}")
    async def put_objective(name: str, request: Request) -> Response:
        return await forward("put_objective", name, await json_body(request))

    @routes.delete("/objectives/{name:path}")
    async def delete_objective(name: str) -> Response:
        return await forward("delete_objective", name)

    @routes.post("/models/{name:path}/rollback")
    async def rollback(name: str) -> Response:
        return await forward("rollback", name)

    @routes.get("/replicas/{name:path}/logs")
    async def logs(name: str) -> Response:
        return await forward("logs", name)

    return routes
