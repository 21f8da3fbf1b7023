"""The fields that Sluice adds to a body, which it takes back if an engine refuses them.

So a request that works on an endpoint directly works through Sluice. What an endpoint has refused
is remembered for a while, and costs it a second request only the first time.
"""

import logging
import re
from typing import Any

from router.clock import now
from router.engines.client import EngineClient
from router.errors import ApiError
from router.request.body import CHUNKED_ROUTES, Body, Route
from router.request.resumable import output_limit

logger = logging.getLogger("sluice")

REFUSAL_REMEMBERED = 600.0  # seconds, so that an endpoint's upgrade is noticed

# In the order in which they are given up. The salt goes alone, and so only if it is the cause.
_TIERS = (
    ("continuous_usage_stats", "return_token_ids", "request_id"),
    ("cache_salt",),
    ("include_usage",),
)
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")
_LIMIT_FIELD = {
    Route.COMPLETIONS: "max_tokens",
    Route.MESSAGES: "max_tokens",
    Route.RESPONSES: "max_output_tokens",
}
_PAST_CONTEXT = re.compile(rb"context (length|window|size)|max_model_len")
_NAMES_LIMIT = re.compile(rb"max_\w{0,12}tokens")
_MAX_ERROR_BYTES = 2**16  # that are searched; an error may quote the whole prompt


class Additions:
    """What Sluice adds to one body for one engine."""

    def __init__(
        self, engine: EngineClient, body: Body, wanted: dict[str, Any], salted: bool
    ) -> None:
        self._engine = engine
        self._body = body
        self._salted = salted
        self._limit: dict[str, int] = {}
        self._limit_refusals: tuple[re.Pattern[bytes], ...] = ()
        self._withdrawn: list[str] = []
        if salted:
            wanted["cache_salt"] = body.fields.get("cache_salt")
        if body.streamed and body.route in CHUNKED_ROUTES:
            # With usage in every event, a stream can be billed wherever it ends.
            wanted |= dict.fromkeys(_STREAM_OPTIONS, True)
        if refused := engine.refused_fields:
            at = now()
            wanted = {k: v for k, v in wanted.items() if refused.get((body.route, k), at) <= at}
        self._added = wanted

    @property
    def fields(self) -> dict[str, Any]:
        """The arguments for `Body.for_engine`, in which None leaves a field out."""
        body = self._body
        fields = self._added | self._limit
        if self._salted:
            fields.setdefault("cache_salt", None)
        if body.streamed and body.route in CHUNKED_ROUTES:
            ours = {name: fields.pop(name) for name in _STREAM_OPTIONS if name in fields}
            fields["stream_options"] = body.stream_options | ours or None
        return fields

    async def limit_output(self, most: int) -> None:
        """Have each sequence end after `most` tokens, unless it would have ended by then anyway."""
        body = self._body
        if body.max_output_tokens == 0:
            return
        limit = output_limit(body)
        if not limit:
            # An engine refuses a limit that its context would never let the answer reach.
            traits = await self._engine.traits()
            limit = traits.default_limit or traits.context_length
            self._limit_refusals = (_PAST_CONTEXT,) if limit else (_PAST_CONTEXT, _NAMES_LIMIT)
        if limit and limit <= most:
            return
        if body.route in _LIMIT_FIELD:
            names = [_LIMIT_FIELD[body.route]]
        else:
            given = body.fields.keys() & {"max_tokens", "max_completion_tokens"}
            names = list(given or ["max_completion_tokens"])
        if body.min_tokens > most:
            names.append("min_tokens")
        self._limit = dict.fromkeys(names, most)

    async def fit_limit(self) -> None:
        """Lower `max_tokens` to the engine's context length, since vLLM refuses more."""
        asked = self._limit.get("max_tokens") or self._body.max_output_tokens or 0
        context = (await self._engine.traits()).context_length
        if context and context < asked:
            self._limit["max_tokens"] = context

    def withdraw_after(self, refusal: ApiError) -> bool:
        """Take back some fields that may have caused an engine's refusal. Return whether any."""
        if refusal.status not in (400, 422):
            return False
        text = refusal.body[:_MAX_ERROR_BYTES]
        if self._limit and any(each.search(text) for each in self._limit_refusals):
            self._limit = {}
            return True
        external = self._engine.backend.external
        tiers = [[name for name in tier if name in self._added] for tier in _TIERS]
        # An endpoint may be any server, and may be replaced by another at the same address.
        named = (
            [name for name in tier if _names(text, name) and (external or self._is_untried(name))]
            for tier in tiers
        )
        untried = ([name for name in tier if external and self._is_untried(name)] for tier in tiers)
        doubted = next(filter(None, (*named, *untried)), [])
        for name in doubted:
            del self._added[name]
        self._withdrawn += doubted
        return bool(doubted)

    def accepted(self) -> None:
        """Note that the engine has taken the body, as it now is."""
        engine, route = self._engine, self._body.route
        engine.accepted_fields.update([(route, name) for name in self._added])
        for name in filter(self._is_untried, self._withdrawn):
            if (route, name) not in engine.refused_fields:
                endpoint = engine.backend.endpoint.name
                logger.warning("%s is sent no %s on %s, as it refuses it.", endpoint, name, route)
            engine.refused_fields[route, name] = now() + REFUSAL_REMEMBERED

    def _is_untried(self, name: str) -> bool:
        return (self._body.route, name) not in self._engine.accepted_fields


def _names(error: bytes, field: str) -> bool:
    return field.encode() in error or (field in _STREAM_OPTIONS and b"stream_options" in error)
