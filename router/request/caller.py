"""Who is calling and for what, read from HTTP headers or from a handle call's arguments.

This includes what names a request across systems: its id and its W3C trace context. EPP is llm-d's
Endpoint Picker, whose headers are read as well as Sluice's own.
"""

import contextlib
import math
import re
import secrets
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

import xxhash

from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.config.keys import format_time, hash_of
from router.config.routing import MAX_NAME_LENGTH, Access, check_name
from router.errors import ApiError
from router.flow.events import JobLeft
from router.request.agents import Agent, agent_of, hash_session, session_in_headers

# In each, Sluice's own header comes first, then EPP's current name and its older one.
TENANT_HEADERS = (
    "x-sluice-tenant",
    "x-llm-d-inference-fairness-id",
    "x-gateway-inference-fairness-id",
)
OBJECTIVE_HEADERS = (
    "x-sluice-objective",
    "x-llm-d-inference-objective",
    "x-gateway-inference-objective",
)
TTFT_HEADERS = ("x-sluice-ttft-ms", "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms")
MODEL_HEADER = "x-llm-d-model-name-rewrite"
OLD_MODEL_HEADER = "x-gateway-model-name-rewrite"
TTL_HEADER = "x-llm-d-inference-ttl"
REQUEST_ID_HEADER = "x-request-id"

_PLAIN_ID = re.compile(r"[!-~]{1,200}")
# Some of vLLM's KV connectors read an address out of the id, from between runs of underscores.
_UNSAFE_IN_ENGINE_ID = re.compile(r"[^A-Za-z0-9._-]|__+")
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(?:(?<!^00.{53})-[!-~]{0,200})?"  # only a version after 00 may have more fields
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")

_GO_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_GO_UNIT_SECONDS |= {"s": 1.0, "m": 60.0, "h": 3600.0}
_GO_DURATION_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_GO_UNIT_SECONDS)})")
_MAX_DURATION_LENGTH = 64  # characters
_OPEN = Access()

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request, and what they asked for outside its body."""

    request_id: str
    tenant: str = "default"
    objective: str | None = None
    objective_must_exist: bool = True  # with EPP's header, an unknown one means the default
    ttft: float | None = None  # the target for the first token, in seconds
    in_cluster: bool = False  # whether the call came through a Ray handle
    key_hash: str = field(default="", repr=False)
    model: str | None = None  # named by a header, in place of the body's
    max_wait: float | None = None  # the TTL that a header asked for, in seconds
    trace: dict[str, str] = field(default_factory=dict)  # trace headers, to pass to the engine
    session: int | None = None  # a hash of the name that it gave its conversation
    agent: Agent | None = None
    key: str | None = None  # the name of its API key
    batch: str | None = None  # the id of the job, if the request is one of its lines
    job_left: JobLeft | None = None  # tells the autoscaler what that job has yet to do


def from_headers(
    raw: Collection[tuple[bytes, bytes]],
    access: Access = _OPEN,
    bounds: Bounds = DEFAULT_BOUNDS,
    unix_time: float = 0,
) -> Caller:
    """Identify the caller of an HTTP request. Raises ApiError for a bad key or header.

    If `access` requires keys, the key alone decides the tenant, and must not expire by `unix_time`.
    """
    headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in raw}
    if access.owners is None:
        key_hash, key = "", None
        tenant = _read_header(headers, TENANT_HEADERS, _tenant_parser(bounds)) or "default"
    else:
        key_hash = _authenticate(headers, access.owners, access.expiries, unix_time)
        key = access.key_names.get(key_hash)
        tenant = access.owners[key_hash]
    return Caller(
        request_id=normalise_id(headers.get(REQUEST_ID_HEADER)),
        tenant=tenant,
        objective=_read_header(headers, OBJECTIVE_HEADERS, _parse_name),
        objective_must_exist=OBJECTIVE_HEADERS[0] in headers,
        ttft=_read_header(headers, TTFT_HEADERS, _parse_milliseconds),
        key_hash=key_hash,
        model=headers.get(MODEL_HEADER) or headers.get(OLD_MODEL_HEADER),
        max_wait=_parse_go_duration(headers[TTL_HEADER]) if TTL_HEADER in headers else None,
        trace=_trace_headers(headers),
        session=session_in_headers(headers),
        agent=agent_of(raw),
        key=key,
    )


def from_arguments(
    bounds: Bounds,
    /,
    tenant: object = None,
    objective: object = None,
    ttft_ms: object = None,
    request_id: object = None,
    session: object = None,
) -> Caller:
    """Identify the caller of a handle's method. Raises ApiError for a bad argument."""
    sent_id = None if request_id is None else _checked("request_id", request_id, _parse_name)
    return Caller(
        request_id=normalise_id(sent_id),
        tenant="default" if tenant is None else _checked("tenant", tenant, _tenant_parser(bounds)),
        objective=None if objective is None else _checked("objective", objective, _parse_name),
        ttft=None if ttft_ms is None else _checked("ttft_ms", ttft_ms, _parse_milliseconds),
        in_cluster=True,
        session=None
        if session is None
        else hash_session(_checked("session", session, _parse_name)),
    )


def normalise_id(sent: str | None) -> str:
    """Return the id under which a request is recorded, which is a new one if none was sent.

    An id that is too long or odd to keep is replaced by its hash, so it can still be looked up.
    """
    if not sent:
        return uuid.uuid4().hex
    if _PLAIN_ID.fullmatch(sent):
        return sent
    return xxhash.xxh3_128_hexdigest(sent.encode(errors="replace"))


def id_from_headers(raw: Iterable[tuple[bytes, bytes]]) -> str:
    """Return the id of a request whose caller could not be identified."""
    return normalise_id(dict(raw).get(REQUEST_ID_HEADER.encode(), b"").decode(errors="replace"))


def id_for_engine(request_id: str) -> str:
    """Return the id to give an engine. It has a random ending, as two tenants may send one id."""
    return f"{_UNSAFE_IN_ENGINE_ID.sub('-', request_id[:64])}-{secrets.token_hex(8)}"


def _authenticate(
    headers: dict[str, str], owners: Mapping[str, str], expiries: Mapping[str, float], now: float
) -> str:
    """Return the hash of the valid API key in the headers, or raise a 401.

    Both headers are tried, as Anthropic's clients may send both. The look-up need not take
    constant time, since timing it reveals at most a hash.
    """
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    keys = [key for key in (bearer, headers.get("x-api-key")) if key]
    expired = None
    for key in keys:
        key_hash = hash_of(key.strip().encode())
        if key_hash in owners:
            if now < expiries.get(key_hash, math.inf):
                return key_hash
            expired = datetime.fromtimestamp(expiries[key_hash], UTC)
    if expired:
        problem = f"The API key expired at {format_time(expired)}."
    elif not owners:
        problem = "Keys are required, and none is in force; see `sluice status`."
    elif keys:
        problem = "The API key is not valid, or has been revoked."
    else:
        problem = "Send an API key, as Authorization: Bearer <key> or x-api-key: <key>."
    raise ApiError.unauthorised("invalid_api_key", problem)


def _trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the well-formed trace headers. `tracestate` means nothing without `traceparent`."""
    parent = headers.get("traceparent")
    if not (parent and _TRACEPARENT.fullmatch(parent)):
        return {}
    state = headers.get("tracestate")
    if state and _TRACESTATE.fullmatch(state):
        return {"traceparent": parent, "tracestate": state}
    return {"traceparent": parent}


def _read_header(
    headers: dict[str, str], names: tuple[str, ...], parse: Callable[[object], Value]
) -> Value | None:
    """Parse the first of the named headers that was sent.

    A bad value is an error in Sluice's own header. In one of EPP's it is ignored, as EPP does.
    """
    own_name, *epp_names = names
    if own_name in headers:
        return _checked(own_name, headers[own_name], parse)
    for name in epp_names:
        if headers.get(name):
            with contextlib.suppress(ValueError):
                return parse(headers[name])
            break
    return None


def _checked(source: str, value: object, parse: Callable[[object], Value]) -> Value:
    """Parse a value, or raise a 400 that names the header or argument that it came from."""
    try:
        return parse(value)
    except ValueError as error:
        raise ApiError.bad_request(f"{source} {error}.", param=source) from None


def _tenant_parser(bounds: Bounds) -> Callable[[object], str]:
    return lambda value: _parse_name(value, bounds.max_tenant_name_length)


def _parse_name(value: object, max_length: float = MAX_NAME_LENGTH) -> str:
    if not isinstance(value, str):
        raise ValueError("should be text")
    return check_name(value, max_length)


def _parse_milliseconds(value: object) -> float:
    """Return a positive number of milliseconds as seconds."""
    with contextlib.suppress(ValueError):
        seconds = float(str(value)) / 1000
        if 0 < seconds < math.inf:
            return seconds
    raise ValueError("should be a number of milliseconds above 0")


def _parse_go_duration(text: str) -> float | None:
    """Return the seconds in a Go duration, such as `1m30s`, or None if it is invalid or 0."""
    text = text.removeprefix("+")
    if len(text) > _MAX_DURATION_LENGTH or _GO_DURATION_PART.sub("", text):
        return None
    parts = _GO_DURATION_PART.findall(text)
    return sum(float(amount) * _GO_UNIT_SECONDS[unit] for amount, unit in parts) or None
