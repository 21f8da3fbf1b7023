"""The requests that need an engine but not its model, and so can skip the queues.

They are the tokenizer's routes, reading a response that an engine has stored, and asking for a
model's context length.
"""

import asyncio
import contextlib
import dataclasses
import random
import secrets
from collections.abc import Awaitable, Iterator
from weakref import WeakValueDictionary

import msgspec
from msgspec import Raw

from router.clock import now
from router.config.bounds import Bounds
from router.control.interface import Control
from router.engines.connection import HttpError, Response
from router.engines.traits import ModelList
from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.outbox import Sink
from router.relay.response_id import ResponseId, not_found
from router.relay.stream import fields_of, is_answer
from router.request.access import Catalog, Rights, Target
from router.request.body import JSON_ERRORS, Body
from router.request.caller import Caller
from router.table import Backend

# An engine tokenizes every caller's prompts on the same few threads. So tokenizer calls past
# these bounds go through the queues, and reach each engine one at a time for each tenant.
MAX_TOKENIZER_CALLS = 16
MAX_TOKENIZER_CALLS_EACH = 4  # of one tenant
MAX_UNQUEUED_BYTES = 2**18
MAX_TOKENIZER_BYTES = 8 * 2**20  # about two million tokens; vLLM sets these routes no limit
TIMEOUT = 10.0
LENGTH_TIMEOUT = 2.0  # a list of models does not wait longer for an engine
LENGTH_LIFETIME = 30.0


class UnqueuedCalls:
    """Sends such requests straight to an engine, and finds the engine that stored a response."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._tokenizing: list[str] = []  # the tenant of each call
        self._turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._lengths: dict[str, int] = {}  # by model; they outlast a scaling to zero
        self._lengths_read: asyncio.Task[None] | None = None
        self._lengths_expire = 0.0
        self._engines_asked: set[str] = set()

    async def tokenize(self, body: Body, tenant: str, target: Target, sink: Sink) -> bytes | None:
        """Return an engine's answer to a tokenizer call, having sent `sink` its headers.

        Return None to leave the call to the queues, which can wait, retry and reject.
        """
        backends = list(self._backends_for(target))
        if (
            not backends
            or body.size > MAX_UNQUEUED_BYTES
            or len(self._tokenizing) >= MAX_TOKENIZER_CALLS
            or self._tokenizing.count(tenant) >= MAX_TOKENIZER_CALLS_EACH
        ):
            return None
        backend = random.choice(backends)
        engine = self._control.engine(backend.endpoint.id)
        version = target.adapter and backend.endpoint.versions_of(target.adapter)[0]
        data = body.for_engine(version or backend.served_name)
        self._tokenizing.append(tenant)
        try:
            post = engine.post(body.route, data, secrets.token_hex(16))
            status, answer = await _status_and_body(post, body.bounds)
        finally:
            self._tokenizing.remove(tenant)
        if status != 200 or not is_answer(fields_of(answer) or {}):
            return None
        headers = {"content-type": "application/json", "content-length": str(len(answer))}
        await sink.start(headers | {"x-sluice-replica": backend.endpoint.name})
        return answer

    def tokenizer_turn(self, tenant: str, endpoint: str) -> asyncio.Lock:
        """Return what a tenant's queued tokenizer call must hold while an engine has it."""
        return self._turns.setdefault((tenant, endpoint), asyncio.Lock())

    def destination(self, body: Body, caller: Caller, rights: Rights) -> Target:
        """Return where a request goes. One that continues a stored response goes to its engine."""
        if body.previous_response is None:
            return rights.catalog.draw(body.model)
        backend = self._holder(body.previous_response, caller.tenant)
        if backend.draining:
            raise not_found(body.previous_response)
        for target in rights.reachable(caller, body.model):
            if target.model == backend.model:
                return dataclasses.replace(target, endpoint=backend.endpoint.id)
        message = "A stored response can be continued only with the model that wrote it."
        raise ApiError.bad_request(message, param="previous_response_id")

    async def stored_response(
        self, response: str, tenant: str, catalog: Catalog, bounds: Bounds
    ) -> bytes:
        """Fetch a tenant's stored response, under the model name that it was asked for by."""
        backend = self._holder(response, tenant)
        engine = self._control.engine(backend.endpoint.id)
        status, answer = await _status_and_body(engine.get(f"/v1/responses/{response}"), bounds)
        if status == 404:
            raise not_found(response)
        fields = fields_of(answer) if status == 200 else None
        if fields is None:
            message = f"The engine {backend.endpoint.name} did not give the response."
            raise ApiError.of(502, Outcome.ENGINE_ERROR.value, message)
        names = filter(ResponseId.owned(response, tenant).is_of, catalog.names)
        fields["model"] = Raw(msgspec.json.encode(next(names, backend.model)))
        return msgspec.json.encode(fields)

    async def context_lengths(self) -> dict[str, int]:
        """Return the shortest context among each model's engines, where any has told it."""
        backends = [backend for backend in self._control.backends() if not backend.draining]
        engines = {backend.endpoint.id for backend in backends}
        outdated = engines != self._engines_asked or now() >= self._lengths_expire
        if not self._lengths_read or (outdated and self._lengths_read.done()):
            self._engines_asked = engines
            self._lengths_expire = now() + LENGTH_LIFETIME
            self._lengths_read = asyncio.create_task(self._read_lengths(backends))
        await asyncio.shield(self._lengths_read)  # all callers share it
        return self._lengths

    async def _read_lengths(self, backends: list[Backend]) -> None:
        lengths: dict[str, int] = {}

        async def read(backend: Backend) -> None:
            with contextlib.suppress(HttpError, TimeoutError, KeyError, *JSON_ERRORS):
                async with asyncio.timeout(LENGTH_TIMEOUT):
                    with await self._control.engine(backend.endpoint.id).get("/v1/models") as got:
                        cards = msgspec.json.decode(await got.read(), type=ModelList).data
                for card in [each for each in cards if each.id == backend.served_name] or cards:
                    if length := card.max_model_len:
                        lengths[backend.model] = min(length, lengths.get(backend.model, length))

        await asyncio.gather(*map(read, backends))
        self._lengths |= lengths

    def _holder(self, response: str, tenant: str) -> Backend:
        """Return the backend that stored a response. Raise a 404 if that engine has gone."""
        stored = ResponseId.owned(response, tenant)
        for backend in self._control.backends():
            if stored.is_on(backend.endpoint.id):
                return backend
        raise not_found(response)

    def _backends_for(self, target: Target) -> Iterator[Backend]:
        for backend in self._control.backends():
            has_adapter = not target.adapter or target.adapter in backend.endpoint.adapters
            if backend.model == target.model and has_adapter and not backend.draining:
                yield backend


def check_tokenizer_size(body: Body) -> None:
    """Raise a 413 for a tokenizer call that would alone hold up an engine's prompts for long."""
    if body.size > MAX_TOKENIZER_BYTES:
        message = f"A body for {body.route} may have at most {MAX_TOKENIZER_BYTES} bytes."
        raise ApiError.of(413, "body_too_large", message)


async def _status_and_body(
    request: Awaitable[Response], bounds: Bounds
) -> tuple[int | None, bytes]:
    """Return an engine's status and body. The status is None if it fails or takes too long."""
    with contextlib.suppress(HttpError, TimeoutError):
        async with asyncio.timeout(TIMEOUT):
            with await request as response:
                return response.status, await response.read(bounds.max_answer_bytes)
    return None, b""
