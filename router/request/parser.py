"""Parses requests' bodies, and keeps the event loop free while it does.

A small, simple body is parsed at once. Any other waits for its tenant's turn. One that is mostly
long texts is then parsed here, since sending it elsewhere would take as long. The rest go to a
child process, which is this module run as a program. A thread would not do: it would hold the GIL,
and so stop every stream. A large unstreamed answer goes the same way.
"""

import asyncio
import contextlib
import fcntl
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec
from msgspec import Raw

from router.config.bounds import Bounds, JsonBounds
from router.errors import ApiError
from router.request.body import AUDIO_ROUTES, Body, Route
from router.request.compression import decompress
from router.request.form import Form
from router.request.memory import map_large_blocks_apart
from router.request.outline import outline_of

# A body within all of these takes about a millisecond at most.
QUICK_BYTES = 2**17
QUICK_NESTS = 128  # lists and objects
QUICK_VALUES = 1024
# One within these, whose outline is within `QUICK_BYTES`, takes two or three, and ten at worst.
MODERATE_BYTES = 2**19
MODERATE_NESTS = 512
MODERATE_VALUES = 2048

MAX_PROCESSES = 4  # a tenant uses one at a time
PIPE_BYTES = 2**20  # so that most bodies pass in one write

_QUICK = JsonBounds(QUICK_BYTES, QUICK_NESTS, QUICK_VALUES, QUICK_NESTS)
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b"[{,"))


@dataclass(slots=True)
class SentBytes:
    """A body as it came over HTTP."""

    route: Route
    data: bytes
    bounds: Bounds
    encoding: str = ""
    content_type: str = ""
    _outline: bytes = b""

    @property
    def is_quick(self) -> bool:
        is_small = len(self.data) <= QUICK_BYTES and self._is_json
        return is_small and _has_at_most(self._outlined(), QUICK_NESTS, QUICK_VALUES)

    @property
    def is_moderate(self) -> bool:
        if len(self.data) > MODERATE_BYTES or not self._is_json:
            return False
        outline = self._outlined()
        return len(outline) <= QUICK_BYTES and _has_at_most(
            outline, MODERATE_NESTS, MODERATE_VALUES
        )

    def parse(self) -> Body:
        data = decompress(self.data, self.encoding, self.bounds) if self.encoding else self.data
        if self.route in AUDIO_ROUTES:
            return Form(self.route, data, self.content_type, self.bounds)
        return Body(self.route, data, self.bounds, self._outline)

    @property
    def _is_json(self) -> bool:
        return not self.encoding and self.route not in AUDIO_ROUTES

    def _outlined(self) -> bytes:
        self._outline = self._outline or outline_of(self.data)
        return self._outline


def _has_at_most(json: bytes, nests: int, values: int) -> bool:
    marks = json.translate(None, _ALL_BUT_MARKS)
    commas = marks.count(b",")
    return commas <= values and len(marks) - commas <= nests


@dataclass(frozen=True, slots=True)
class SentObject:
    """A body as it came through a Ray handle, whose method says whether to stream."""

    route: Route
    body: Any
    stream: bool
    bounds: Bounds

    @property
    def is_quick(self) -> bool:
        return not _QUICK.exceeded_by(self.body)

    def parse(self) -> Body:
        self.bounds.check_body_object(self.body)  # first: `[text] * n` is small until it is encoded
        try:
            fields = {**self.body, "stream": True}
            if not self.stream:
                fields = {k: v for k, v in fields.items() if k not in ("stream", "stream_options")}
            data = msgspec.json.encode(fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise _not_json(error) from None
        return Body(self.route, data, self.bounds)


Parsed = TypeVar("Parsed")
Parsed_co = TypeVar("Parsed_co", covariant=True)
Check = Callable[[], Awaitable[None]]


class Sent(Protocol[Parsed_co]):
    """A body, or an engine's answer, that can be pickled and then parsed."""

    def parse(self) -> Parsed_co: ...


class BodyParser:
    """Parses the bodies of one front end. Tenants take turns with those that are not quick."""

    def __init__(self) -> None:
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # by tenant, while it has any

    async def parse_object(
        self, route: Route, body: Any, stream: bool, bounds: Bounds, tenant: str
    ) -> Body:
        """Parse the body of a handle's call. Raise ApiError if it is invalid or over a bound."""
        sent = SentObject(route, body, stream, bounds)
        return sent.parse() if sent.is_quick else await self.parse_apart(sent, tenant)

    async def parse_bytes(self, sent: SentBytes, tenant: str, check: Check | None = None) -> Body:
        """Parse a body that came as bytes. `check` may refuse it when its turn has come."""
        if sent.is_quick:
            return sent.parse()
        turn = await self._take_turn(tenant, check)
        if not sent.is_moderate:
            return await self._parse_apart(sent, turn)
        # So that the loop serves its sockets between two bodies of one tenant.
        asyncio.get_running_loop().call_soon(turn.release)
        return sent.parse()

    async def parse_apart(self, sent: Sent[Parsed], tenant: str) -> Parsed:
        """Parse a body or an answer in a child process."""
        return await self._parse_apart(sent, await self._take_turn(tenant))

    async def _take_turn(self, tenant: str, check: Check | None = None) -> asyncio.Lock:
        turn = self._turns.setdefault(tenant, asyncio.Lock())
        await turn.acquire()
        try:
            if check:
                await check()
        except BaseException:
            turn.release()
            raise
        return turn

    async def _parse_apart(self, sent: Sent[Parsed], turn: asyncio.Lock) -> Parsed:
        parsing = asyncio.wrap_future(_threads.submit(_parse_in_a_child, sent))
        # The turn outlasts a caller that leaves, or a tenant could fill every process by leaving.
        parsing.add_done_callback(lambda _: turn.release())
        parsed = await asyncio.shield(parsing)
        if isinstance(parsed, ApiError):
            raise parsed
        return parsed


def _parse_in_a_child(sent: Sent[Parsed]) -> Parsed | ApiError:
    """Use the child that worked last, so that another starts only if all before it are busy."""
    child = _idle_children.get_nowait()
    try:
        return child.parse(sent)
    finally:
        _idle_children.put(child)


class _ChildProcess:
    """A child process, which starts when first needed, and ends when we do."""

    _process: subprocess.Popen[bytes] | None = None

    def parse(self, sent: Sent[Parsed]) -> Parsed | ApiError:
        """Have the process parse a body. This thread only waits on its pipes."""
        try:
            process = self._running()
            assert process.stdin and process.stdout
            pickle.dump(sent, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            parsed: Parsed | ApiError = _Unpickler(process.stdout, _data_of(sent)).load()
        except (OSError, EOFError, pickle.UnpicklingError):
            failure = ApiError.of(503, "parser_failed", "The body's parser has failed.")
        except RecursionError:
            failure = cast(SentObject, sent).bounds.error_for("maxBodyDepth")
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            failure = _not_json(error)
        else:
            return parsed
        self._stop()  # it may be in the middle of a body
        return failure

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that it outlasts a Ctrl-C, as the drain does
            )
            assert self._process.stdin and self._process.stdout
            with contextlib.suppress(OSError, AttributeError):  # only Linux can, within a quota
                for pipe in (self._process.stdin, self._process.stdout):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


_threads = ThreadPoolExecutor(MAX_PROCESSES, "sluice-parser")
_idle_children = queue.LifoQueue[_ChildProcess]()
for _ in range(MAX_PROCESSES):
    _idle_children.put(_ChildProcess())


def _not_json(error: Exception) -> ApiError:
    return ApiError.bad_request(f"The body is not a dict of JSON values: {error}")


def _data_of(sent: Sent[object]) -> bytes:
    return getattr(sent, "data", b"")


class _Pickler(pickle.Pickler):
    """Pickles a body's largest fields as their places in its bytes, which the front end has."""

    def __init__(self, file: IO[bytes], data: bytes) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._data = data

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        # Each search may read all of the bytes, so at most eight fields get one.
        if not isinstance(value, Raw) or 8 * len(value) < len(self._data):
            return None
        start = self._data.find(memoryview(value)[:64])
        is_there = start >= 0 and self._data.startswith(value, start)
        return (start, start + len(value)) if is_there else None


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` has written."""

    def __init__(self, file: IO[bytes], data: bytes) -> None:
        super().__init__(file)
        self._data = data

    def persistent_load(self, place: tuple[int, int]) -> Raw:
        return Raw(memoryview(self._data)[slice(*place)])


def _parse_next() -> None:
    sent: Sent[object] = pickle.load(sys.stdin.buffer)
    try:
        parsed = sent.parse()
    except ApiError as error:
        parsed = error.with_traceback(None)
    _Pickler(sys.stdout.buffer, _data_of(sent)).dump(parsed)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    map_large_blocks_apart()
    with contextlib.suppress(EOFError, BrokenPipeError):  # the front end has gone
        while True:
            _parse_next()
