"""HTTP to one engine."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from router.config.secrets import read_value
from router.engines.connection import HttpError, NoConnection, Response, Session
from router.table import Backend
from router.timings import DEFAULT_TIMINGS, Timings

# MERGED health:
# MERGED Whether an engine deserves requests, going by how it has treated them.
# MERGED
# MERGED An engine that hangs is ejected. So is one that fails several distinct requests in a row,
# but never
# MERGED on one tenant's word, since its requests may be such as fail anywhere. After a pause it
# gets a trial
# MERGED request. Each ejection or failed trial is a strike, a real answer clears them all, and at
# `STRIKES`
# MERGED the engine is condemned: the fleet replaces it.


DISTINCT_FAILURES = 3  # so that one poisonous request, however often it is sent, ejects nothing
STRIKES = 3


@dataclass
class Health:
    reachable: bool
    timings: Timings = DEFAULT_TIMINGS
    lost: bool = False  # hung or stopped: what it holds will never finish
    ejected_for: str | None = None
    trial_at: float = 0.0
    strikes: int = 0
    _failed: set[int] = field(default_factory=set)
    _first_tenant: str = ""  # of those failures
    _at_fault: bool = False

    @property
    def usable(self) -> bool:
        return self.reachable and not self.ejected_for

    @property
    def condemned(self) -> bool:
        return self.ejected_for is not None and self.strikes >= STRIKES

    @property
    def failing(self) -> bool:
        return self._at_fault and len(self._failed) >= DISTINCT_FAILURES

    def succeeded(self) -> None:
        self._failed.clear()
        self.strikes = 0

    def failed(self, fingerprint: int, tenant: str) -> None:
        if not self._failed:
            self._first_tenant, self._at_fault = tenant, False
        self._at_fault |= tenant != self._first_tenant
        if len(self._failed) < DISTINCT_FAILURES:
            self._failed.add(fingerprint)

    def blame(self) -> None:
        self._at_fault = True

    def eject(self, why: str, now: float) -> None:
        self.ejected_for = why
        delay = self.timings.first_trial_delay * 2 ** min(self.strikes, 16)
        self.trial_at = now + min(delay, self.timings.max_trial_delay)
        self.strikes += 1

    def lose(self, why: str, now: float) -> None:
        self.lost = True
        self.eject(why, now)

    def reinstate(self) -> None:
        self.ejected_for, self.lost = None, False
        self._failed.clear()


PROBE_TIMEOUT = 5.0
PACE_WEIGHT = 0.1
_PROBE_ERRORS = (HttpError, OSError, LookupError, ValueError)  # a key's, too

# The KV parameters that tell a decode engine to do its own prefill.
COMPUTE_HERE = {"do_remote_prefill": False, "do_remote_decode": False}

# The smallest request that makes a model of each kind do some work.
_TRIALS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
}


class _Card(msgspec.Struct):
    max_model_len: int | None = None  # an adapter has none


class _Cards(msgspec.Struct):
    data: list[_Card]


class _Detokenized(msgspec.Struct):
    prompt: str


class EngineClient:
    def __init__(
        self, backend: Backend, session: Session, timings: Timings = DEFAULT_TIMINGS
    ) -> None:
        self.id = backend.endpoint.id
        self.backend = backend
        self.health = Health(
            reachable=not backend.external and backend.api_key is None, timings=timings
        )
        self.problem: str | None = None  # why it cannot be reached
        self.pace = 0.0  # tokens a second that one sequence has lately got, its prefill included
        self._session = session
        self._auth: dict[str, str] = {}

    def post(
        self, path: str, body: bytes, request_id: str, trace: Mapping[str, str] | None = None
    ) -> Awaitable[Response]:
        headers = {"content-type": "application/json", "x-request-id": request_id, **self._auth}
        if trace:
            headers |= trace
        return self._session.request("POST", self.backend.url, path, headers, body)

    def get(self, path: str) -> Awaitable[Response]:
        return self._session.request("GET", self.backend.url, path, self._auth)

    def read_key(self) -> None:
        key = self.backend.api_key
        self._auth = {} if key is None else {"authorization": f"Bearer {read_value(key)}"}

    def wrote(self, tokens: float, seconds: float) -> None:
        if tokens > 0 and seconds > 0:
            self.pace += (tokens / seconds - self.pace) * (PACE_WEIGHT if self.pace else 1)

    async def is_up(self) -> bool:
        """Not every server has `/health`, and a 404 shows as well that it is there."""
        try:
            status, _ = await self._get("/health")
            self.problem = f"/health answers {status}" if status >= 500 else None
        except _PROBE_ERRORS as error:
            self.problem = str(error) or type(error).__name__
        return self.problem is None

    async def metrics(self) -> bytes | None:
        """Empty if it has none to give, and None if it takes no connection."""
        try:
            status, text = await self._get("/metrics")
        except NoConnection:
            return None
        except _PROBE_ERRORS:
            return b""
        return text if status == 200 else b""

    async def trial(self) -> int | None:
        """The status of a one-token request, or None if the connection fails."""
        base: dict[str, object] = {"model": self.backend.served_name}
        if self.backend.endpoint.stage == "decode":
            base["kv_transfer_params"] = COMPUTE_HERE
        for path, fields in _TRIALS.items():
            if (status := await self._ask(path, base | fields)) != 404:
                break
        return status

    async def context_length(self) -> int:
        with await self.get("/v1/models") as response:
            cards = msgspec.json.decode(await response.read(), type=_Cards).data
        lengths = (card.max_model_len for card in cards if card.max_model_len)
        return msgspec.convert(min(lengths, default=None), int)

    async def detokenize(self, model: str, ids: list[int]) -> str:
        body = msgspec.json.encode({"model": model, "tokens": ids})
        with await self.post("/detokenize", body, "sluice-probe") as response:
            return msgspec.json.decode(await response.read(), type=_Detokenized).prompt

    async def refuse_prefill(self, params: object) -> bool:
        """vLLM frees the prefill of a request that it refuses, such as one for an unknown model."""
        fields = {"model": "sluice/no-such-model", "prompt": "Hi", "kv_transfer_params": params}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT):
                status = await self._ask("/v1/completions", fields)
            return status is not None and status < 500
        return False

    async def _ask(self, path: str, fields: dict[str, object]) -> int | None:
        body = msgspec.json.encode(fields)
        with (
            contextlib.suppress(HttpError),
            await self.post(path, body, "sluice-probe") as response,
        ):
            await response.read()
            return response.status
        return None

    async def _get(self, path: str) -> tuple[int, bytes]:
        """Each probe reads the key again, so a new one needs no restart."""
        self.read_key()
        async with asyncio.timeout(PROBE_TIMEOUT):
            with await self.get(path) as response:
                return response.status, await response.read()


# MERGED prefills:
# MERGED Frees the KV blocks of a prefill that no decode took. Only a decode engine can ask for
# that.


LEASE = 30.0  # after which vLLM frees them by itself


async def free_prefill(
    engines: Iterable[EngineClient], meant: EngineClient, params: object, interval: float
) -> None:
    """`meant` is the decode engine that should have taken it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LEASE):
            while True:
                for engine in _decoders(engines, meant):
                    if await engine.refuse_prefill(params):
                        return
                await asyncio.sleep(interval)


def _decoders(engines: Iterable[EngineClient], meant: EngineClient) -> list[EngineClient]:
    """Its peers come first, as it may just have failed."""
    able = [e for e in engines if _place(e) == _place(meant) and e.health.reachable]
    return sorted(able, key=lambda engine: (engine.health.lost, engine is meant))


def _place(engine: EngineClient) -> tuple[str, str, str]:
    return engine.backend.model, engine.backend.endpoint.group, engine.backend.endpoint.stage
