"""Who is calling and for what, from headers or from a handle call's arguments."""

import contextlib
import math
import re
import secrets
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import xxhash
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope, Send

from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.config.keys import hash_of
from router.config.routing import MAX_NAME_LENGTH, check_name
from router.errors import ApiError
from router.request.rejections import TTL_HEADER

# MERGED context:
# MERGED What names a request across systems: its id, and its W3C trace context.


REQUEST_ID = "x-request-id"

_PLAIN_ID = re.compile(r"[!-~]{1,200}")
# Some of vLLM's KV connectors read an address out of the id, from between runs of underscores.
_NOT_FOR_ENGINES = re.compile(r"[^A-Za-z0-9._-]|__+")
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(?:(?<!^00.{53})-[!-~]{0,200})?"  # only a later version may have more
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")


@dataclass(frozen=True, slots=True)
class Caller:
    request_id: str
    tenant: str = "default"
    objective: str | None = None
    objective_must_exist: bool = True  # EPP's header gives the default for an unknown one
    ttft: float | None = None
    in_cluster: bool = False
    key_hash: str = field(default="", repr=False)
    model: str | None = None  # in place of the body's
    max_wait: float | None = None
    trace: dict[str, str] = field(default_factory=dict)  # headers, for the engine


def known_as(sent: str | None) -> str:
    """An id that is too long or odd to keep is known by its hash, so it can still be asked for."""
    if not sent:
        return uuid.uuid4().hex
    if _PLAIN_ID.fullmatch(sent):
        return sent
    return xxhash.xxh3_128_hexdigest(sent.encode(errors="replace"))


def id_for_engine(request_id: str) -> str:
    """With an ending of ours, since a caller's id could be the same as another tenant's."""
    return f"{_NOT_FOR_ENGINES.sub('-', request_id[:64])}-{secrets.token_hex(8)}"


def trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Those that are well formed. A state means nothing without its parent."""
    parent, state = headers.get("traceparent"), headers.get("tracestate")
    if not (parent and _TRACEPARENT.fullmatch(parent)):
        return {}
    if state and _TRACESTATE.fullmatch(state):
        return {"traceparent": parent, "tracestate": state}
    return {"traceparent": parent}


def echoing_request_id(scope: Scope, send: Send) -> Send:
    """Gives the request an id if it has none, and the answer the same one, as Serve does."""
    sent = MutableHeaders(scope=scope)
    sent[REQUEST_ID] = name = sent.get(REQUEST_ID) or known_as(None)

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)[REQUEST_ID] = name
        await send(message)

    return send_with_id


Value = TypeVar("Value")

# Ours first, then EPP's current and older names.
TENANT = ("x-sluice-tenant", "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
OBJECTIVE = ("x-sluice-objective", "x-llm-d-inference-objective", "x-gateway-inference-objective")
TTFT = ("x-sluice-ttft-ms", "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms")
MODEL, OLD_MODEL = "x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"

_GO_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_GO_UNITS |= {"s": 1.0, "m": 60.0, "h": 3600.0}
_GO_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_GO_UNITS)})")
_LONGEST_DURATION = 64  # characters


def from_headers(
    raw: Iterable[tuple[bytes, bytes]],
    owners: Mapping[str, str] | None = None,
    bounds: Bounds = DEFAULT_BOUNDS,
) -> Caller:
    """With `owners`, the key alone decides the tenant."""
    headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in raw}
    if owners is None:
        key_hash, tenant = "", _header(headers, TENANT, _tenant(bounds)) or "default"
    else:
        tenant = owners[key_hash := _valid_key(headers, owners)]
    return Caller(
        request_id=known_as(headers.get(REQUEST_ID)),
        tenant=tenant,
        objective=_header(headers, OBJECTIVE, _name),
        objective_must_exist=OBJECTIVE[0] in headers,
        ttft=_header(headers, TTFT, _seconds),
        key_hash=key_hash,
        model=headers.get(MODEL) or headers.get(OLD_MODEL),
        max_wait=_go_duration(headers[TTL_HEADER]) if TTL_HEADER in headers else None,
        trace=trace_headers(headers),
    )


def id_among(raw: Iterable[tuple[bytes, bytes]]) -> str:
    """For a caller that could not be identified."""
    return known_as(dict(raw).get(REQUEST_ID.encode(), b"").decode(errors="replace"))


def from_arguments(
    bounds: Bounds,
    /,
    tenant: object = None,
    objective: object = None,
    ttft_ms: object = None,
    request_id: object = None,
) -> Caller:
    return Caller(
        request_id=known_as(
            None if request_id is None else _checked("request_id", request_id, _name)
        ),
        tenant="default" if tenant is None else _checked("tenant", tenant, _tenant(bounds)),
        objective=None if objective is None else _checked("objective", objective, _name),
        ttft=None if ttft_ms is None else _checked("ttft_ms", ttft_ms, _seconds),
        in_cluster=True,
    )


def _valid_key(headers: dict[str, str], owners: Mapping[str, str]) -> str:
    """Anthropic's clients may send both headers. Timing the look-up reveals at most a hash."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    sent = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    for key in sent:
        if key and (key_hash := hash_of(key.strip().encode())) in owners:
            return key_hash
    if not owners:
        problem = "Keys are required, and none is in force; see `sluice status`."
    elif any(sent):
        problem = "The API key is not valid, or has been revoked."
    else:
        problem = "Send an API key, as Authorization: Bearer <key> or x-api-key: <key>."
    raise ApiError.unauthorised("invalid_api_key", problem)


def _header(
    headers: dict[str, str], names: tuple[str, ...], parse: Callable[[object], Value]
) -> Value | None:
    """A bad value is an error in our header, and ignored in EPP's, as it is there."""
    ours, *theirs = names
    if ours in headers:
        return _checked(ours, headers[ours], parse)
    for name in theirs:
        if headers.get(name):
            with contextlib.suppress(ValueError):
                return parse(headers[name])
            break
    return None


def _checked(source: str, value: object, parse: Callable[[object], Value]) -> Value:
    try:
        return parse(value)
    except ValueError as error:
        raise ApiError.bad_request(f"{source} {error}.", param=source) from None


def _tenant(bounds: Bounds) -> Callable[[object], str]:
    return lambda value: _name(value, bounds.max_tenant_name_length)


def _name(value: object, longest: float = MAX_NAME_LENGTH) -> str:
    if not isinstance(value, str):
        raise ValueError("should be text")
    return check_name(value, longest)


def _go_duration(text: str) -> float | None:
    """None unless it is above 0, and written as Go would read it."""
    text = text.removeprefix("+")
    if len(text) > _LONGEST_DURATION or _GO_PART.sub("", text):
        return None
    return sum(float(amount) * _GO_UNITS[unit] for amount, unit in _GO_PART.findall(text)) or None


def _seconds(milliseconds: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(str(milliseconds)) / 1000) < math.inf:
            return seconds
    raise ValueError("should be a number of milliseconds above 0")
