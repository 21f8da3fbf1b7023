"""The HTTP application, which sends each request to the code that serves its path.

An inference request goes straight to `router.api.inference`. Most other `/v1` routes are served by
whichever front end got the request. The rest need the Router: a team's views, admin, health,
metrics and the page.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api import whole_app
from router.api.admin import admin_routes
from router.api.cors import check_origin, with_cors
from router.api.inference import infer
from router.api.reader import FindRefusal, RequestReader, check_header_size
from router.api.views import team_routes
from router.config.admin_token import is_admin, metrics_token, read_token
from router.config.keys import TEAM_VIEWS
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.body import Route
from router.request.caller import Caller, id_from_headers
from router.router import Router

_INFERENCE_ROUTES = {route.value: route for route in Route}
HEALTH_PATHS = ("/health", "/ping")  # the second is SageMaker's, which vLLM has too

_PAGE_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_PAGE_HEADERS = {
    "content-security-policy": _PAGE_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class FrontApp:
    """The ASGI app of a front end. It serves inference and `/v1`, and `fallback` gets the rest."""

    def __init__(
        self,
        front: FrontEnd,
        find_refusal: FindRefusal,
        fallback: ASGIApp,
    ) -> None:
        self.own_routes = _front_routes(front)
        self._reader = RequestReader(front, find_refusal)
        self._front = front
        self._fallback = fallback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._route
        is_from_page = scope["type"] == "http" and b"origin" in dict(scope["headers"])
        if is_from_page and _is_for_clients(route_path(scope)):
            app = self._for_browser(scope)
        await app(scope, receive, send)

    def _for_browser(self, scope: Scope) -> ASGIApp:
        origins = self._front.config.access.origins
        try:
            check_origin(scope, origins)
        except ApiError as error:
            self._front.reject_early(error, id_from_headers(scope["headers"]), None)
            return Response(error.body, error.status, error.headers)
        return with_cors(self._route, origins) if origins else self._route

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_path(scope)
        route = _INFERENCE_ROUTES.get(path.removesuffix("/"))
        if route and scope.get("method") == "POST":
            await infer(self._reader, route, scope, receive, send)
            return
        app = self.own_routes if _is_served_by_front_end(path) else self._fallback
        try:
            if scope["type"] == "http":
                check_header_size(scope, self._front.config.bounds)
        except ApiError as error:
            app = Response(error.body, error.status, error.headers)
        with contextlib.suppress(ClientDisconnect):
            await app(scope, receive, send)


def _is_served_by_front_end(path: str) -> bool:
    return path.startswith("/v1/") and path.split("/")[2] not in TEAM_VIEWS


def _is_for_clients(path: str) -> bool:
    """Return whether another origin's page may be let call a path. The operator's never are."""
    return path.startswith("/v1/") or path in HEALTH_PATHS or path.rstrip("/") in _INFERENCE_ROUTES


def route_path(scope: Scope) -> str:
    """Return a request's path without the app's route prefix."""
    return str(scope.get("path", "")).removeprefix(scope.get("root_path", ""))


def _front_routes(front: FrontEnd) -> FastAPI:
    """Build the `/v1` routes that run no model: the list of models, and stored responses."""

    async def identify(request: Request) -> Caller:
        return front.identify(request.scope["headers"])

    app = _new_app()
    app.router.dependencies.append(Depends(identify))  # so that no route here can forget the key
    started = int(time.time())

    def card(name: str, lengths: dict[str, int]) -> dict[str, Any]:
        known = [lengths[t.model] for t in front.catalog.targets(name) if t.model in lengths]
        shown = {"id": name, "object": "model", "created": started, "owned_by": "sluice"}
        return shown | {"max_model_len": min(known)} if known else shown

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models(caller: Annotated[Caller, Depends(identify)]) -> dict[str, Any]:
        lengths = await front.unqueued.context_lengths()
        names = front.rights.models(caller.tenant)
        return {"object": "list", "data": [card(name, lengths) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, caller: Annotated[Caller, Depends(identify)]) -> dict[str, Any]:
        front.rights.check_model(caller.tenant, name)
        return card(name, await front.unqueued.context_lengths())

    @app.get("/v1/responses/{name}")
    async def response(name: str, caller: Annotated[Caller, Depends(identify)]) -> Response:
        bounds = front.config.bounds
        stored = await front.unqueued.stored_response(name, caller.tenant, front.catalog, bounds)
        return Response(stored, media_type="application/json")

    return app


def router_routes(router: Router, admin_token: str, data_path: str) -> FastAPI:
    """Build the routes that run in the Router, whichever gateway is asked.

    A gateway passes a request's body on to these only if it has the admin token.
    """
    app = _new_app()
    app.include_router(admin_routes(router, admin_token, data_path))
    app.include_router(team_routes(router))
    app.include_router(_page_routes())
    app.include_router(_monitoring_routes(router, admin_token))
    return app


def _monitoring_routes(router: Router, admin_token: str) -> APIRouter:
    """Build the routes for probes and scrapers. With keys, they name nobody to a stranger."""
    routes = APIRouter()
    tokens = (metrics_token(admin_token), read_token(admin_token), admin_token)
    scraping = asyncio.Lock()  # many scrapes at once would together hold the loop

    async def is_trusted(authorization: Annotated[str, Header()] = "") -> bool:
        is_open = router.config.access.owners is None
        return is_open or any(is_admin(authorization, token) for token in tokens)

    async def readiness(trusted: bool, *names: str) -> Response:
        if trusted:
            ready = await whole_app.readiness(router, names)
            return JSONResponse({"ready": ready}, 200 if all(ready.values()) else 503)
        # A name that does not exist is not told from one that is not ready.
        exist = {*names} <= {*router.catalog.names}
        if exist and all((await whole_app.readiness(router, names)).values()):
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "not-ready"}, 503)

    @routes.api_route("/health", methods=["GET", "HEAD"])
    @routes.api_route("/ping", methods=["GET", "POST"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.api_route("/ready", methods=["GET", "HEAD"])
    async def all_ready(trusted: Annotated[bool, Depends(is_trusted)]) -> Response:
        return await readiness(trusted, *router.config.models)

    @routes.api_route("/ready/{name:path}", methods=["GET", "HEAD"])
    async def one_ready(name: str, trusted: Annotated[bool, Depends(is_trusted)]) -> Response:
        return await readiness(trusted, name)

    async def scrape() -> AsyncIterator[bytes]:
        async with scraping:
            async for piece in whole_app.metrics_page(router):
                yield piece

    @routes.get("/metrics")
    async def metrics(trusted: Annotated[bool, Depends(is_trusted)]) -> Response:
        if not trusted:
            message = "Send Authorization: Bearer <token>, with the token in metrics-token."
            raise ApiError.unauthorised("invalid_metrics_token", message)
        return StreamingResponse(scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def _page_routes() -> APIRouter:
    """Build the routes of the live page's files, which hold no data and so need no token.

    Every address in the page is relative to `/ui`, so the page works under any prefix.
    """
    routes = APIRouter(prefix="/ui")
    packaged = {
        file.name: (file.read_bytes(), kind)
        for file in (files("router.telemetry") / "static").iterdir()
        if (kind := _PAGE_MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @routes.get("")
    async def page() -> Response:
        return await asset("index.html")

    @routes.get("/")
    async def without_the_slash() -> Response:
        return RedirectResponse("../ui")

    @routes.get("/{name}")
    async def asset(name: str) -> Response:
        if name not in packaged:
            raise HTTPException(404)
        content, kind = packaged[name]
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return routes


def _new_app() -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """Answer an error, whether Sluice's or FastAPI's own, in OpenAI's form."""
    if isinstance(error, HTTPException):
        path = route_path(request.scope)
        status = 405 if path in _INFERENCE_ROUTES else error.status_code
        error = ApiError.of(status, "unknown_route", f"There is no {request.method} {path}.")
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = ApiError.bad_request(f"{first['loc'][-1]}: {first['msg']}")
    assert isinstance(error, ApiError)
    return Response(error.body, error.status, error.headers)
