"""The HTTP requests that Sluice makes of one engine: its clients', and its own probes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping

import msgspec

from router.config.secrets import read_value
from router.engine_protocol import RANK_HEADER, Rank
from router.engines.connection import HttpError, NoConnection, Response, Session
from router.engines.health import Health
from router.table import Backend
from router.timings import DEFAULT_TIMINGS, Timings

PROBE_TIMEOUT = 5.0
PACE_WEIGHT = 0.1  # of one answer, in an engine's average pace

# The KV parameters that tell a decode engine to do its own prefill.
COMPUTE_HERE = {"do_remote_prefill": False, "do_remote_decode": False}
# What `read_key` raises if the key's file or variable is missing or malformed.
UNREADABLE_KEY = (OSError, LookupError, ValueError)

_PROBE_ID = "sluice-probe"
_PROBE_ERRORS = (HttpError, *UNREADABLE_KEY)

# The smallest request that makes a model of each kind do some work.
_TRIALS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
}


class EngineClient:
    """Sends requests to one engine, and holds what this process knows of that engine."""

    def __init__(
        self, backend: Backend, session: Session, timings: Timings = DEFAULT_TIMINGS
    ) -> None:
        self.id = backend.endpoint.id
        self.backend = backend
        # The fleet has seen its own engines come up. A probe must reach any other, or read its key.
        needs_probe = backend.external or backend.api_key is not None
        self.health = Health(reachable=not needs_probe, timings=timings)
        self.problem: str | None = None  # why it cannot be reached
        self.pace = 0.0  # tokens a second that one sequence has lately got, its prefill included
        self._session = session
        self._auth: dict[str, str] = {}

    def post(
        self,
        path: str,
        body: bytes,
        request_id: str,
        trace: Mapping[str, str] | None = None,
        rank: Rank | None = None,
    ) -> Awaitable[Response]:
        """Send a request. Its rank goes only to an engine that Sluice has launched."""
        headers = {"content-type": "application/json", "x-request-id": request_id, **self._auth}
        if trace:
            headers |= trace
        if rank and not self.backend.external:
            headers[RANK_HEADER] = msgspec.json.encode(rank).decode()
        return self._session.request("POST", self.backend.url, path, headers, body)

    def get(self, path: str) -> Awaitable[Response]:
        return self._session.request("GET", self.backend.url, path, self._auth)

    def read_key(self) -> None:
        """Read the engine's API key afresh, for the requests that follow."""
        key = self.backend.api_key
        self._auth = {} if key is None else {"authorization": f"Bearer {read_value(key)}"}

    def note_pace(self, tokens: float, seconds: float) -> None:
        """Add one finished sequence to the engine's average pace."""
        if tokens > 0 and seconds > 0:
            weight = PACE_WEIGHT if self.pace else 1
            self.pace += (tokens / seconds - self.pace) * weight

    async def is_up(self) -> bool:
        """Return whether the engine answers `/health`. A 404 will do: not every server has it."""
        try:
            status, _ = await self._probe_get("/health")
            self.problem = f"/health answers {status}" if status >= 500 else None
        except _PROBE_ERRORS as error:
            self.problem = str(error) or type(error).__name__
        return self.problem is None

    async def metrics(self) -> bytes | None:
        """Return the `/metrics` page: empty if there is none, and None if no connection opens."""
        try:
            status, text = await self._probe_get("/metrics")
        except NoConnection:
            return None
        except _PROBE_ERRORS:
            return b""
        return text if status == 200 else b""

    async def trial(self) -> int | None:
        """Ask for one token. Return the status, or None if the connection fails."""
        common: dict[str, object] = {"model": self.backend.served_name}
        if self.backend.endpoint.stage == "decode":
            common["kv_transfer_params"] = COMPUTE_HERE
        for path, fields in _TRIALS.items():
            status = await self._probe_post(path, common | fields)
            if status != 404:
                break
        return status

    async def context_length(self) -> int:
        """Return the `max_model_len` that `/v1/models` gives. Raise if it gives none."""
        with await self.get("/v1/models") as response:
            cards = msgspec.json.decode(await response.read(), type=_ModelList).data
        lengths = (card.max_model_len for card in cards if card.max_model_len)
        return msgspec.convert(min(lengths, default=None), int)

    async def detokenize(self, model: str, ids: list[int]) -> str:
        body = msgspec.json.encode({"model": model, "tokens": ids})
        with await self.post("/detokenize", body, _PROBE_ID) as response:
            return msgspec.json.decode(await response.read(), type=_Detokenized).prompt

    async def free_prefill(self, params: object) -> bool:
        """Have this decode engine free a prefill's KV blocks, and return whether it answered.

        vLLM frees the prefill of a request that it rejects, so this asks for an unknown model.
        """
        fields = {"model": "sluice/no-such-model", "prompt": "Hi", "kv_transfer_params": params}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT):
                status = await self._probe_post("/v1/completions", fields)
            return status is not None and status < 500
        return False

    async def _probe_post(self, path: str, fields: dict[str, object]) -> int | None:
        """Send a request of Sluice's own. Return the status, or None if the connection fails."""
        body = msgspec.json.encode(fields)
        with contextlib.suppress(HttpError), await self.post(path, body, _PROBE_ID) as response:
            await response.read()
            return response.status
        return None

    async def _probe_get(self, path: str) -> tuple[int, bytes]:
        """Return a page's status and body. The key is read first, so a new one needs no restart."""
        self.read_key()
        async with asyncio.timeout(PROBE_TIMEOUT):
            with await self.get(path) as response:
                return response.status, await response.read()


class _ModelCard(msgspec.Struct):
    """One entry of `/v1/models`."""

    max_model_len: int | None = None  # an adapter has none


class _ModelList(msgspec.Struct):
    """The answer of `/v1/models`."""

    data: list[_ModelCard]


class _Detokenized(msgspec.Struct):
    """The answer of `/detokenize`."""

    prompt: str
