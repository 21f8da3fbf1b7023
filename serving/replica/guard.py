"""Keeps everyone but the router out of an engine, on its own machine too.

vLLM's own key guards only `/v1` and three more prefixes, and leaves `/invocations`, `/score`,
`/tokenize` and others open. This guard leaves `/health` open, and closes everything else.
"""

import os
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

KEY_VARIABLE = "SLUICE_ENGINE_KEY"
OPEN_PATH = "/health"


def has_bearer_key(authorization: str, key: str) -> bool:
    """Return whether an `Authorization` header has the key as its bearer token."""
    scheme, _, token = authorization.partition(" ")
    matches = secrets.compare_digest(token.encode(errors="replace"), key.encode())
    return matches and scheme.lower() == "bearer"


class Guard:
    """ASGI middleware that rejects a request without the engine's key, if the engine has one.

    vLLM loads it through `--middleware`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._key = os.environ.get(KEY_VARIABLE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})

    def _admits(self, scope: Scope) -> bool:
        if not self._key or scope["type"] == "lifespan" or scope["path"] == OPEN_PATH:
            return True
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        return has_bearer_key(authorization.decode("latin-1"), self._key)
