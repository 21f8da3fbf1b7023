"""The HTTP application, which sends each request to the code that serves its path.

An inference request goes straight to `router.api.inference`. The other `/v1` routes are served by
whichever front end got the request. The rest need the Router: admin, health, metrics and the page.
"""

import contextlib
import time
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.admin import admin_routes
from router.api.inference import check_header_size, infer
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.body import Route
from router.request.caller import Caller, echo_request_id
from router.router import Router

_INFERENCE_ROUTES = {route.value: route for route in Route}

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

    def __init__(self, front: FrontEnd, fallback: ASGIApp, behind_serve: bool = True) -> None:
        self.own_routes = _front_routes(front)
        self._front = front
        self._fallback = fallback
        self._behind_serve = behind_serve  # Serve's proxy sends the request's id back itself

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._behind_serve and scope["type"] == "http":
            send = echo_request_id(scope, send)
        path = route_path(scope)
        route = _INFERENCE_ROUTES.get(path)
        if route and scope.get("method") == "POST":
            await infer(self._front, route, scope, receive, send)
            return
        app = self.own_routes if path.startswith("/v1/") else self._fallback
        try:
            if scope["type"] == "http":
                check_header_size(scope, self._front.config.bounds)
        except ApiError as error:
            app = Response(error.body, error.status, error.headers)
        with contextlib.suppress(ClientDisconnect):
            await app(scope, receive, send)


class HttpApp(FrontApp):
    """The ASGI app of a Router that has no gateways, and so serves every route itself."""

    def __init__(
        self, router: Router, admin_token: str, data_path: str, behind_serve: bool = True
    ) -> None:
        super().__init__(router.front, router_routes(router, admin_token, data_path), behind_serve)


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

    def card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "sluice"}

    @app.get("/v1/models")
    async def models(caller: Annotated[Caller, Depends(identify)]) -> dict[str, Any]:
        names = front.rights.models(caller.tenant)
        return {"object": "list", "data": [card(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, caller: Annotated[Caller, Depends(identify)]) -> dict[str, Any]:
        front.rights.check_model(caller.tenant, name)
        front.catalog.targets(name)
        return card(name)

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
    app.include_router(_page_routes())

    def readiness(*names: str) -> Response:
        ready = {name: router.is_ready(name) for name in names}
        return JSONResponse({"ready": ready}, 200 if all(ready.values()) else 503)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def all_ready() -> Response:
        return readiness(*router.front.config.models)

    @app.get("/ready/{name:path}")
    async def one_ready(name: str) -> Response:
        return readiness(name)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(router.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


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
