"""The routes that say what is going on: status, the overview, usage and requests.

Under `/admin` they show everything. Under `/v1` they show only the tenant of the caller's key, and
never name another.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from router.api import whole_app
from router.errors import ApiError
from router.request.caller import from_headers, normalise_id
from router.router import Router
from router.telemetry.explain import RequestQuery
from router.usage.database import LedgerError
from router.usage.ledger import UsageLedger
from router.usage.report import ReportTooLong, UsageQuery

PIECE_BYTES = 256 * 1024


def team_routes(router: Router) -> APIRouter:
    """Build the routes by which a tenant sees its own part."""
    turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def own_tenant(request: Request) -> AsyncIterator[str]:
        """Identify the caller, whose tenant is served one call at a time and so delays no other."""
        config = router.config
        if config.access.owners is None:  # anyone could claim to be any tenant
            message = "This app has no API keys, so only the routes under /admin show this."
            raise ApiError.unauthorised("invalid_api_key", message)
        headers, now = request.scope["headers"], router.clock.unix_time
        tenant = from_headers(headers, config.access, config.bounds, now).tenant
        if request.query_params.get("tenant", tenant) != tenant:
            message = f"This key shows only its own tenant, {tenant!r}."
            raise ApiError.of(403, "tenant_not_allowed", message, param="tenant")
        async with turns[tenant]:
            yield tenant

    routes = APIRouter(prefix="/v1")
    # The turn ends with the handler, so that a client that does not read holds up no colleague.
    caller = Depends(own_tenant, scope="function")

    @routes.get("/status")
    async def status(tenant: Annotated[str, caller]) -> Response:
        return large_json(await router.team_status(tenant))

    routes.include_router(view_routes(router, caller))
    return routes


def view_routes(router: Router, whose: Any) -> APIRouter:
    """Build the views. The dependency `whose` gives the tenant to show, or None for all."""
    routes = APIRouter()

    @routes.get("/overview")
    async def get_overview(tenant: Annotated[str | None, whose], since: float = 0) -> Response:
        return large_json(await whole_app.overview(router, since, tenant))

    @routes.get("/usage")
    async def usage(tenant: Annotated[str | None, whose], request: Request) -> Response:
        return await _usage(router, request, tenant)

    @routes.get("/requests")
    async def notable(
        own: Annotated[str | None, whose], query: Annotated[RequestQuery, Query()]
    ) -> Response:
        return JSONResponse({"requests": await whole_app.notable_requests(router, query, own)})

    @routes.get("/requests/{name:path}")
    async def explain(tenant: Annotated[str | None, whose], name: str) -> Response:
        found = await whole_app.find_requests(router, normalise_id(name), tenant)
        if not found:
            count = router.timings.requests_kept
            kept = f"the Router keeps the last {count:,} of each outcome, until it restarts"
            raise ApiError.of(404, "request_not_found", f"No request has this id; {kept}.")
        return JSONResponse({"requests": found})

    return routes


def large_json(body: object) -> Response:
    """Return a large body as JSON, in a tenth of the time that `JSONResponse` takes."""
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _usage(router: Router, request: Request, tenant: str | None) -> Response:
    """Report usage. The ledger is read in a thread, so that no stream waits for it."""
    if not router.usage:
        raise ApiError.of(404, "no_ledger", "This router keeps no usage ledger.")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise ApiError.bad_request("Give each parameter only once.")
    try:
        query = UsageQuery.parse({**request.query_params, **({"tenant": tenant} if tenant else {})})
    except ValueError as error:
        raise ApiError.bad_request(str(error)) from None
    more = {}
    if tenant:
        more["limits"] = (await router.team_status(tenant))["limits"].get(tenant, {})
    try:
        report = await asyncio.to_thread(_usage_report, router.usage, query, more)
    except ReportTooLong as error:
        raise ApiError.bad_request(str(error)) from None
    except LedgerError as error:
        raise ApiError.of(503, "ledger_unavailable", f"Cannot read the ledger: {error}") from None
    # In one piece, a long report would hold up this process and the gateway that passes it on.
    pieces = (report[at : at + PIECE_BYTES] for at in range(0, len(report), PIECE_BYTES))
    length = {"content-length": str(len(report))}
    return StreamingResponse(pieces, headers=length, media_type="application/json")


def _usage_report(ledger: UsageLedger, query: UsageQuery, more: dict[str, Any]) -> bytes:
    return msgspec.json.encode(ledger.report(query) | {"problem": ledger.problem} | more)
