"""Reads an HTTP request, and refuses it as early and as cheaply as it can."""

import asyncio
import contextlib
import io
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from router.config.bounds import Bounds, config_bounds, config_problem
from router.errors import ApiError
from router.flow.events import Reject
from router.relay.frontend import FrontEnd
from router.request.body import TOKENIZER_ROUTES, Body, Route
from router.request.caller import Caller, id_from_headers
from router.request.compression import read_encoding
from router.request.parser import QUICK_BYTES, SentBytes
from router.request.prompt import TOKENS_PER_MEDIA_PART
from router.request.rejections import LimitReached
from router.request.uploads import UploadBudget

# Asks the Router how a tenant's limits would answer a prompt, by its objective and weighted tokens.
FindRefusal = Callable[[str, str | None, float], Awaitable[Reject | None]]


class RequestReader:
    """Reads the inference requests of one front end."""

    def __init__(self, front: FrontEnd, find_refusal: FindRefusal) -> None:
        self.front = front
        self._uploads = UploadBudget()
        self._find_refusal = find_refusal

    async def read(self, route: Route, scope: Scope, receive: Receive) -> tuple[Caller, Body]:
        """Identify the caller, and only then read the body. A rejection is told to the Router."""
        bounds = self.front.config.bounds
        caller = None
        try:
            check_header_size(scope, bounds)
            caller = self.front.identify(scope["headers"])
            headers = dict(scope["headers"])
            return caller, await self._read_body(route, caller, headers, receive, bounds)
        except ApiError as error:
            traceback.clear_frames(error.__traceback__)  # or a cycle through them keeps the body
            self.front.reject_early(error, id_from_headers(scope["headers"]), caller)
            raise

    async def _read_body(
        self,
        route: Route,
        caller: Caller,
        headers: dict[bytes, bytes],
        receive: Receive,
        bounds: Bounds,
    ) -> Body:
        encoding = read_encoding(headers.get(b"content-encoding", b"").decode("latin-1"))
        content_type = headers.get(b"content-type", b"").decode("latin-1")
        declared = _declared_size(headers)
        if declared > bounds.max_body_bytes:
            raise bounds.error_for("maxBodyBytes")
        if declared > QUICK_BYTES:
            await self._check_limits(route, caller, declared)
        deadline = asyncio.get_running_loop().time() + bounds.upload_timeout
        first = asyncio.ensure_future(receive())
        if not first.done():  # most bodies come with their headers, and need no timer
            async with _upload_deadline(deadline, bounds):
                await first
        piece, more = _piece_in(first.result())
        sent = SentBytes(route, piece, bounds, encoding, content_type)
        if not more and sent.is_quick:  # as most are, which so never touch the budget
            return sent.parse()
        async with self._uploads.open(caller.tenant, bounds.max_body_bytes) as upload:
            data = io.BytesIO()  # unlike a bytearray, it gives up its bytes with no copy or slack
            self._uploads.count(upload, size := data.write(piece))
            async with _upload_deadline(deadline, bounds):
                while more and size <= bounds.max_body_bytes:
                    if size > QUICK_BYTES:
                        if declared <= QUICK_BYTES:  # it came with no length
                            await self._check_limits(route, caller, declared := size)
                        await self._uploads.wait_for_room(upload)
                    piece, more = _piece_in(await receive())
                    self._uploads.count(upload, len(piece))
                    size += data.write(piece)
            if size > bounds.max_body_bytes:
                raise bounds.error_for("maxBodyBytes")
            sent = SentBytes(route, data.getvalue(), bounds, encoding, content_type)
            return await self.front.parser.parse_bytes(
                sent, caller.tenant, lambda: self._check_limits(route, caller, size)
            )

    async def _check_limits(self, route: Route, caller: Caller, size: float) -> None:
        """Raise if the tenant's limits would refuse a body of this size, whatever is in it."""
        config = self.front.config
        if caller.tenant not in config.limits or route in TOKENIZER_ROUTES:
            return
        # A large body holds at least a picture, or far more than that in text.
        tokens = TOKENS_PER_MEDIA_PART if size > QUICK_BYTES else 0
        costs = [model.token_weights.cost(tokens, 0) for model in config.models.values()]
        objective = self.front.rights.sure_objective(caller)
        if reject := await self._find_refusal(caller.tenant, objective, min(costs, default=0)):
            detail = f"{reject.detail} The body was not parsed, so it may need more."
            error = LimitReached.from_reject(replace(reject, detail=detail))
            error.objective = objective
            raise error


def check_header_size(scope: Scope, bounds: Bounds) -> None:
    """Raise a 431 if the path, query and headers together are over `maxHeaderBytes`."""
    size = len(scope["path"]) + len(scope["query_string"])
    size += sum([len(name) + len(value) for name, value in scope["headers"]])
    if size > bounds.max_header_bytes:
        raise bounds.error_for("maxHeaderBytes")


async def read_admin_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """Return an admin request's body, or raise ApiError if it is too large or too slow.

    Its size is bounded as a config's is, so that a low `maxBodyBytes` can always be raised again.
    """
    most = config_bounds()
    declared = _declared_size(dict(scope["headers"]))
    data = bytearray()
    more = True
    async with _upload_deadline(asyncio.get_running_loop().time() + bounds.upload_timeout, bounds):
        while more and max(declared, len(data)) <= most.size:
            piece, more = _piece_in(await receive())
            data += piece
    if exceeded := "size" if more else most.exceeded_by_json(bytes(data)):
        raise ApiError.of(413, "config_too_large", f"The body {config_problem(exceeded)}.")
    return bytes(data)


def _declared_size(headers: dict[bytes, bytes]) -> float:
    declared = headers.get(b"content-length", b"")
    return float(declared) if declared.isdigit() else 0


def _piece_in(message: Message) -> tuple[bytes, bool]:
    """Return a message's piece of a body, and whether more is to come.

    The server discards what is never read, so the client of a refused body can still read why.
    """
    if message["type"] != "http.request":
        raise ClientDisconnect
    # It is popped, since Serve keeps the last message.
    return message.pop("body", b""), bool(message.get("more_body"))


@contextlib.asynccontextmanager
async def _upload_deadline(deadline: float, bounds: Bounds) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(deadline):
            yield
    except TimeoutError:
        error = bounds.error_for("uploadTimeout")
        error.headers["connection"] = "close"
        raise error from None
