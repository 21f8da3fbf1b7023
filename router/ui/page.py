"""Serves the page's files. They hold no data, so they need no token."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException
from fastapi.responses import RedirectResponse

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
        for file in (files("router.ui") / "static").iterdir()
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
