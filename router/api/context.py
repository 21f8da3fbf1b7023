"""What names a request across systems: its id, and its W3C trace context."""

import re
import secrets
import uuid
from collections.abc import Mapping

import xxhash
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope, Send

REQUEST_ID = "x-request-id"

_PLAIN_ID = re.compile(r"[!-~]{1,200}")
# Some of vLLM's KV connectors read an address out of the id, from between runs of underscores.
_NOT_FOR_ENGINES = re.compile(r"[^A-Za-z0-9._-]|__+")
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(?:(?<!^00.{53})-[!-~]{0,200})?"  # only a later version may have more
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")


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
