"""The HTTP application."""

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
from router.api.inference import check_head, infer
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.body import Route
from router.request.caller import Caller, echoing_request_id
from router.router import Router

# MERGED page:
# MERGED Serves the page's files. They hold no data, so they need no token.


_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    """Every address in the page is relative to `/ui`, so it works under any prefix."""
    routes = APIRouter(prefix="/ui")
    packaged = {
        file.name: (file.read_bytes(), kind)
        for file in (files("router.telemetry") / "static").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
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
        return Response(content, headers=_HEADERS, media_type=kind)

    return routes


_INFERENCE = {route.value: route for route in Route}


class FrontApp:
    """`/v1`, which every front end serves itself. Any other path goes to `rest`."""

    def __init__(self, front: FrontEnd, rest: ASGIApp, behind_serve: bool = True) -> None:
        self.own_routes = _front_routes(front)
        self._front, self._rest = front, rest
        self._behind_serve = behind_serve  # which sends the request's id itself

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._behind_serve and scope["type"] == "http":
            send = echoing_request_id(scope, send)
        path = route_path(scope)
        if scope.get("method") == "POST" and (route := _INFERENCE.get(path)):
            return await infer(self._front, route, scope, receive, send)
        app = self.own_routes if path.startswith("/v1/") else self._rest
        try:
            if scope["type"] == "http":
                check_head(scope, self._front.config.bounds)
        except ApiError as error:
            app = Response(error.body, error.status, error.headers)
        with contextlib.suppress(ClientDisconnect):
            await app(scope, receive, send)
        return None


class HttpApp(FrontApp):
    """With no gateways."""

    def __init__(
        self, router: Router, admin_token: str, data_path: str, behind_serve: bool = True
    ) -> None:
        super().__init__(router.front, router_routes(router, admin_token, data_path), behind_serve)


def route_path(scope: Scope) -> str:
    return str(scope.get("path", "")).removeprefix(scope.get("root_path", ""))


def _front_routes(front: FrontEnd) -> FastAPI:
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
        stored = await front.errands.stored_response(name, caller.tenant, front.catalog, bounds)
        return Response(stored, media_type="application/json")

    return app


def router_routes(router: Router, admin_token: str, data_path: str) -> FastAPI:
    """These run in the Router, whichever gateway is asked. Only an admin's body gets here."""
    app = _new_app()
    app.include_router(admin_routes(router, admin_token, data_path))
    app.include_router(page_routes())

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


def _new_app() -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _in_openai_form)
    return app


async def _in_openai_form(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = route_path(request.scope)
        status = 405 if path in _INFERENCE else error.status_code
        error = ApiError.of(status, "unknown_route", f"There is no {request.method} {path}.")
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = ApiError.bad_request(f"{first['loc'][-1]}: {first['msg']}")
    assert isinstance(error, ApiError)
    return Response(error.body, error.status, error.headers)
