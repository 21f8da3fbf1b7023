"""The HTTP requests that Sluice makes of one engine: its clients', and its own probes."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Mapping

import msgspec

from router.clock import now
from router.config.secrets import SecretRef, read_value
from router.engine_protocol import RANK_HEADER, Rank
from router.engines.connection import HttpError, NoConnection, Response, Session
from router.engines.health import Health
from router.engines.traits import Detokenized, ModelList, Traits, discover
from router.table import Backend
from router.timings import DEFAULT_TIMINGS, Timings

PROBE_TIMEOUT = 5.0
# How long an engine's traits are trusted: if it gave them all, and if not.
TRAITS_LIFETIME = 300.0
PARTIAL_TRAITS_LIFETIME = 30.0
KEY_CHECK_LIFETIME = 30.0  # so that no caller can have many trials sent
PACE_WEIGHT = 0.1  # of one answer, in an engine's average pace

# The KV parameters that tell a decode engine to do its own prefill.
COMPUTE_HERE = {"do_remote_prefill": False, "do_remote_decode": False}
# What `read_key` raises if the key's file or variable is missing or malformed.
UNREADABLE_KEY = (OSError, LookupError, ValueError)

KEY_REFUSED = (401, 403, 407)
TRAITS_ID = "sluice-traits"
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
        needs_probe = backend.external or isinstance(backend.api_key, SecretRef)
        self.health = Health(reachable=not needs_probe, timings=timings)
        self.problem: str | None = None  # why it cannot be reached
        self.pace = 0.0  # tokens a second that one sequence has lately got, its prefill included
        # Of the fields that Sluice adds, by route and name: see `router.relay.additions`.
        self.accepted_fields: set[tuple[str, str]] = set()
        self.refused_fields: dict[tuple[str, str], float] = {}  # each until it is tried again
        self._session = session
        self._auth: dict[str, str] = {}
        self._traits = Traits()
        self._traits_expire = -math.inf
        self._discovery: asyncio.Task[None] | None = None
        self._key_check: asyncio.Task[bool] | None = None
        self._key_check_expires = -math.inf
        if not needs_probe:
            self.read_key()

    def post(
        self,
        path: str,
        body: bytes,
        request_id: str,
        trace: Mapping[str, str] | None = None,
        rank: Rank | None = None,
        content_type: str = "application/json",
    ) -> Awaitable[Response]:
        """Send a request. Its rank goes only to an engine that Sluice has launched."""
        headers = {"content-type": content_type, "x-request-id": request_id, **self._auth}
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
        for path, fields in _TRIALS.items():
            status = await self._probe_post(path, self._probe_fields() | fields)
            if status != 404:
                break
        return status

    async def takes_key(self) -> bool:
        """Return False if the engine has lately refused even a harmless request with our key."""
        if not self._key_check or now() >= self._key_check_expires:
            self._key_check = asyncio.create_task(self._check_key())
            self._key_check_expires = now() + KEY_CHECK_LIFETIME
        return await asyncio.shield(self._key_check)

    async def why_unfit(self) -> str | None:
        """Return why its list of models suggests that the engine will refuse our requests."""
        name = self.backend.served_name
        with contextlib.suppress(*_PROBE_ERRORS, msgspec.DecodeError, RecursionError):
            status, text = await self._probe_get("/v1/models")
            if status in KEY_REFUSED:
                return f"it {refuses_key(status)}"
            if status == 404:
                return "it answers 404 to /v1/models; check its address"
            listed = [card.id for card in msgspec.json.decode(text, type=ModelList).data]
            if name not in listed:
                return f"it does not list the model {name!r}, but {str(listed[:5])[:200]}"
        return None

    async def traits(self, even_if_down: bool = True) -> Traits:
        """Return the engine's traits. They are asked for only when needed, and then kept."""
        if now() >= self._traits_expire or (self._traits.down and even_if_down):
            self._discovery = self._discovery or asyncio.create_task(self._discover())
            await asyncio.shield(self._discovery)
        return self._traits

    async def detokenize(self, model: str, ids: list[int]) -> str:
        body = msgspec.json.encode({"model": model, "tokens": ids})
        with await self.post("/detokenize", body, _PROBE_ID) as response:
            return msgspec.json.decode(await response.read(), type=Detokenized).prompt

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

    async def _check_key(self) -> bool:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.trial(), PROBE_TIMEOUT) not in KEY_REFUSED
        return True

    async def _discover(self) -> None:
        try:
            found = await discover(self._ask, PROBE_TIMEOUT)
        finally:
            self._discovery = None
        if found.can_resume or not self._traits.can_resume:  # a paused stream counts on the old
            self._traits = found
        lifetime = TRAITS_LIFETIME if found.can_resume else PARTIAL_TRAITS_LIFETIME
        self._traits_expire = now() + lifetime

    def _ask(self, path: str, fields: dict[str, object] | None) -> Awaitable[Response]:
        if fields is None:
            return self.get(path)
        return self.post(path, msgspec.json.encode(self._probe_fields() | fields), TRAITS_ID)

    def _probe_fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"model": self.backend.served_name}
        if self.backend.endpoint.stage == "decode":
            fields["kv_transfer_params"] = COMPUTE_HERE
        return fields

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


def refuses_key(status: int) -> str:
    return f"refused the router's key with {status}; check its apiKey"
