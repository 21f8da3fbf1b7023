"""HTTP to one engine."""

import contextlib
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec

from router.engines.health import Health
from router.secrets import read_value
from router.table import Backend

PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)

# The smallest request that makes a model of each kind do some work.
_TRIALS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
}


def open_session() -> aiohttp.ClientSession:
    # No cap on connections: all waiting belongs in our queues. Idle ones are dropped before vLLM's
    # 5 s keep-alive can close one under a request.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding",),
    )


class EngineClient:
    def __init__(self, backend: Backend, session: aiohttp.ClientSession) -> None:
        self.backend = backend
        self.health = Health(reachable=not backend.external)
        self.problem: str | None = None  # why it cannot be reached
        self._session = session
        self._auth: dict[str, str] = {}

    def post(
        self, path: str, body: bytes, request_id: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {"content-type": "application/json", "x-request-id": request_id, **self._auth}
        return self._session.post(
            self.backend.url + path, data=body, headers=headers, allow_redirects=False
        )

    async def is_up(self) -> bool:
        """Not every server has `/health`, and a 404 shows as well that it is there."""
        try:
            if self.backend.api_key is not None:
                self._auth = {"authorization": f"Bearer {read_value(self.backend.api_key)}"}
            status, _ = await self._get("/health")
            self.problem = f"/health answers {status}" if status >= 500 else None
        except (aiohttp.ClientError, OSError, LookupError, ValueError) as error:
            self.problem = str(error) or type(error).__name__
        return self.problem is None

    async def metrics(self) -> bytes | None:
        """Empty if it has none to give, and None if it takes no connection."""
        try:
            status, text = await self._get("/metrics")
        except aiohttp.ClientConnectorError:
            return None
        except (aiohttp.ClientError, TimeoutError):
            return b""
        return text if status == 200 else b""

    async def trial(self) -> int | None:
        """The status of a one-token request, or None if the connection fails."""
        with contextlib.suppress(aiohttp.ClientError):
            for path, fields in _TRIALS.items():
                body = msgspec.json.encode({"model": self.backend.served_name, **fields})
                async with self.post(path, body, "sluice-trial") as response:
                    await response.read()
                if response.status != 404:
                    break
            return response.status
        return None

    async def _get(self, path: str) -> tuple[int, bytes]:
        async with self._session.get(
            self.backend.url + path,
            headers=self._auth,
            timeout=PROBE_TIMEOUT,
            allow_redirects=False,
        ) as response:
            return response.status, await response.read()
