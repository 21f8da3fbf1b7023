"""Sends one line of a job as a request, as often as it takes to get a result."""

import asyncio
import itertools
import logging
from collections.abc import Callable

import msgspec

from router.batches.plan import Line
from router.batches.records import Problem
from router.batches.results import Result, result_of
from router.batches.window import Flow
from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.frontend import FrontEnd
from router.request.body import Route
from router.request.caller import Caller
from router.request.parser import SentBytes
from router.request.record import RequestRecord

logger = logging.getLogger("sluice")

MAX_ENGINE_ERRORS = 3  # each of which the front end has retried already
MAX_BACKOFF = 32  # intervals

_INTERNAL_ERROR = Problem("internal_error", "The server failed on this line.")


class OpenLine:
    """A line that has been taken from the plan. It is the `Watcher` of its own request."""

    def __init__(self, place: int, route: Route, line: Line, size: int, caller: Caller) -> None:
        self.place = place
        self.size = size
        self._route = route
        self._custom_id = line.custom_id
        self._fields = {k: v for k, v in line.body.items() if k not in ("stream", "stream_options")}
        self._caller = caller
        self._record: RequestRecord | None = None  # of its latest request
        self._waiting = False

    def start(
        self,
        front: FrontEnd,
        flow: Flow,
        interval: float,
        on_ended: Callable[["OpenLine", Result | None], None],
    ) -> None:
        """Run the line, and count it in its flow meanwhile. One that is aborted has no result."""

        def end(task: asyncio.Task[Result]) -> None:
            self._set_waiting(False)
            flow.lines -= 1
            flow.size -= self.size
            on_ended(self, None if task.cancelled() else task.result())
            flow.fill()

        self._flow = flow
        flow.lines += 1
        flow.size += self.size
        self._set_waiting(True)
        self._task = asyncio.create_task(self._run(front, interval))
        self._task.add_done_callback(end)

    async def abort(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def result(self, outcome: bytes | ApiError | Problem) -> Result:
        return result_of(self._caller.request_id, self._custom_id, outcome, self._record)

    def queued(self, record: RequestRecord) -> None:
        self._record = record

    def dispatched(self) -> None:
        self._set_waiting(False)
        self._flow.fill()

    async def _run(self, front: FrontEnd, interval: float) -> Result:
        try:
            return self.result(await self._persist(front, interval))
        except Exception:
            logger.exception("%s failed", self._caller.request_id)
            return self.result(_INTERNAL_ERROR)

    async def _persist(self, front: FrontEnd, interval: float) -> bytes | ApiError:
        """Return the answer, or an error that waiting would not mend."""
        engine_errors = 0
        for tries in itertools.count(1):
            try:
                return await self._send(front)
            except ApiError as error:
                engine_errors += error.reason == Outcome.ENGINE_ERROR and error.status != 429
                may_pass = error.is_transient or error.reason == Outcome.RATE_LIMITED
                if not may_pass or engine_errors >= MAX_ENGINE_ERRORS:
                    return error
            self._set_waiting(True)
            await asyncio.sleep(interval * min(2**tries, MAX_BACKOFF))
        raise AssertionError

    async def _send(self, front: FrontEnd) -> bytes:
        sent = SentBytes(self._route, msgspec.json.encode(self._fields), front.config.bounds)
        body = await front.parser.parse_bytes(sent, self._caller.tenant)
        if body.binary_answer:
            message = "A batch's answers are JSON; use `float` or `base64`."
            raise ApiError.bad_request(message, param="encoding_format")
        return await front.serve(body, self._caller, _NO_SINK, self)

    def _set_waiting(self, waiting: bool) -> None:
        self._flow.waiting += waiting - self._waiting
        self._waiting = waiting


class _NoSink:
    """The sink of an unstreamed request, whose whole answer `FrontEnd.serve` returns."""

    async def start(self, headers: dict[str, str]) -> None: ...

    async def write(self, events: bytes) -> None: ...


_NO_SINK = _NoSink()
