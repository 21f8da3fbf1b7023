"""The one attempt loop, for HTTP and handle alike. It holds the bodies; the core sees summaries."""

import asyncio
import itertools
import logging
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from router.clock import POLL_INTERVAL, now, until
from router.config.routing import RouterConfig
from router.control.interface import (
    Control,
    EngineBlamed,
    EngineFailed,
    PrefillAbandoned,
    RejectedEarly,
    Resumed,
)
from router.errors import ApiError, rate_limit_headers
from router.flow.events import (
    AttemptFailed,
    Command,
    Dispatch,
    Outcome,
    Paused,
    PauseDeclined,
    Reject,
    Revoke,
)
from router.relay.engine_call import EngineCall, EngineFailure, OpenRequest, Sink
from router.relay.rewriter import Rewriter
from router.relay.unqueued import UnqueuedCalls
from router.request import rejections
from router.request.access import Catalog, Rights, Target
from router.request.arrival import open_record, summarise, work_in
from router.request.body import FREE, Body
from router.request.caller import Caller, from_headers
from router.request.record import EarlyRejection, RequestRecord

logger = logging.getLogger("sluice")

# One retry covers a replica that has just died. More would let a bad request visit every replica.
RETRIES = 1


@dataclass(slots=True)
class _Running:
    attempt: int
    task: asyncio.Task[bytes]
    revoked: Revoke | None = None
    cut_off: bool = False  # by a shutdown


class _Paused(Exception):
    """The attempt was aborted to make room, through nobody's fault."""


class FrontEnd:
    config: RouterConfig
    catalog: Catalog
    rights: Rights

    def __init__(self, control: Control, first_id: int = 0) -> None:
        self.errands = UnqueuedCalls(control)
        self.stopping = False
        self._control = control
        self._calls: dict[int, OpenRequest] = {}
        self._running: dict[int, _Running] = {}
        self._tenants: set[str] = set()  # the first two that it has seen
        self._ids = itertools.count(first_id)

    def configure(self, config: RouterConfig) -> None:
        self.config, self.catalog = config, Catalog(config)
        self.rights = Rights(config, self.catalog)

    def identify(self, raw_headers: Iterable[tuple[bytes, bytes]]) -> Caller:
        return from_headers(raw_headers, self.config.access.owners, self.config.bounds)

    def turn_away(self, error: ApiError, request_id: str, tenant: str | None) -> None:
        """Tells the Router of a request that will never reach a queue."""
        refusal = rejections.of_turned_away(error, tenant, self.config)
        self._control.notify(RejectedEarly(EarlyRejection(request_id, tenant, refusal)))

    @property
    def open_records(self) -> list[RequestRecord]:
        return [call.record for call in self._calls.values()]

    def deliver(self, command: Command) -> None:
        if not (call := self._calls.get(command.request)):
            return
        if isinstance(command, Revoke):
            # Not from inside the attempt, whose own progress may have set this off.
            asyncio.get_running_loop().call_soon(self._revoke, call, command)
        elif not call.decision.done():  # it is cancelled when the client has just left
            call.decision.set_result(command)

    async def serve(self, body: Body, caller: Caller, sink: Sink) -> bytes:
        """Returns the last bytes of the answer, to be sent now that its place has been freed."""
        try:
            target = self._admit(body, caller)
            objective = self.rights.objective(target.model, caller)
        except ApiError as error:
            self.turn_away(error, caller.request_id, caller.tenant)
            raise
        if body.route in FREE and (answer := await self.errands.tokenize(body, target, sink)):
            return answer
        ttft = self.rights.ttft(target.model, objective, caller)
        arrival = summarise(next(self._ids), work_in(body, target), caller, target, objective, ttft)
        record = open_record(arrival, caller, body)
        call = OpenRequest(
            arrival, record, body, caller, sink, Rewriter(body, arrival.resumable), now()
        )
        self._calls[arrival.id] = call
        if len(self._tenants) < 2:
            self._tenants.add(caller.tenant)
        try:
            self._control.open(arrival, record)
            rest = await self._attempt_until_answered(call)
            record.outcome = Outcome.COMPLETED
            return rest
        except ApiError as error:
            record.outcome = Outcome(error.reason)
            record.refusal = rejections.of_admitted(error, record, self.config)
            raise
        finally:
            del self._calls[arrival.id]
            self._control.close(call.close_record())
            body.release()

    async def drain(self, timeout: float) -> None:
        """Refuses all that waits or comes. What runs may go on for this long, then gets an error.

        The core needs no word of it: each request leaves by `finish`, as ever.
        """
        self.stopping = True
        for request in self._calls.keys() - self._running.keys():
            self.deliver(Reject(request, Outcome.SHUTTING_DOWN))
        if not await until(lambda: not self._calls, now() + timeout):
            logger.warning("%d requests outlasted shutdownTimeout.", len(self._calls))
        while self._calls:
            for running in self._running.values():
                running.cut_off = running.cut_off or running.task.cancel()
            await asyncio.sleep(POLL_INTERVAL)

    def _admit(self, body: Body, caller: Caller) -> Target:
        """A header may name another model, though an alias comes first, as EPP's rules do."""
        if self.stopping:
            raise _shutting_down()
        sent = body.model
        if caller.model and sent not in self.config.aliases:
            body.model = caller.model
        self.rights.admit(body, caller)
        target = self.errands.destination(body, caller.tenant, self.catalog)
        body.model = sent  # which the answer shows
        return target

    async def _attempt_until_answered(self, call: OpenRequest) -> bytes:
        failures: list[EngineFailure] = []
        while True:
            decision = await self._wait(call)
            if isinstance(decision, Reject):
                unretried = decision.outcome is Outcome.ENGINE_ERROR
                raise failures[-1].error if unretried else ApiError.refusal(decision)
            call.decision = asyncio.Future()
            try:
                rest = await self._attempt(call, decision)
            except _Paused:
                self._control.report(Paused(call.arrival.id), call.record)
            except EngineFailure as failure:
                failures.append(failure)
                self._report(call, failure)
                if not call.rewriter.can_continue or len(failures) > RETRIES:
                    raise failure.error from None
                self._control.report(AttemptFailed(call.arrival.id, failure.engine.id), call.record)
            else:
                for earlier in failures:
                    self._control.notify(EngineBlamed(earlier.engine.id))
                return rest

    def _report(self, call: OpenRequest, failure: EngineFailure) -> None:
        endpoint, fingerprint = failure.engine.id, call.body.fingerprint()
        self._control.notify(
            EngineFailed(endpoint, fingerprint, call.caller.tenant, failure.unreachable)
        )
        # No retry and no other tenant can bear it out, but then nobody else can be hurt either.
        if not call.rewriter.can_continue and len(self._tenants | self.config.weights.keys()) == 1:
            self._control.notify(EngineBlamed(endpoint))

    async def _wait(self, call: OpenRequest) -> Dispatch | Reject:
        if self.stopping and not call.decision.done():
            raise _shutting_down()
        since = now()
        try:
            return await call.decision
        finally:
            call.queued_for += now() - since

    async def _attempt(self, call: OpenRequest, dispatch: Dispatch) -> bytes:
        prefill = self._control.engine(dispatch.prefill.endpoint) if dispatch.prefill else None
        engine = self._control.engine(dispatch.answer.endpoint)
        attempt = EngineCall(call, self._control, engine, prefill)
        if dispatch.allowances:
            attempt.headers |= rate_limit_headers(dispatch.allowances)
        if call.rewriter.started:
            self._control.report(Resumed(call.arrival.id), call.record)
        running = _Running(dispatch.answer.attempt, asyncio.create_task(attempt.run()))
        self._running[call.arrival.id] = running
        try:
            return await running.task
        except asyncio.CancelledError:
            if _caller_has_left():
                raise
            if running.cut_off:
                raise _shutting_down() from None
            if not running.revoked:
                raise
            call.rewriter.interrupted()
            raise (_Paused() if running.revoked.pause else attempt.lost()) from None
        finally:
            del self._running[call.arrival.id]
            if attempt.untaken:
                self._control.notify(
                    PrefillAbandoned(engine.id, msgspec.json.encode(attempt.untaken))
                )

    def _revoke(self, call: OpenRequest, revoke: Revoke) -> None:
        """Decided and done in one step, so that no event can go out in between."""
        running = self._running.get(revoke.request)
        if not running or running.attempt != revoke.attempt or running.revoked:
            return
        if revoke.pause and (self.stopping or not call.rewriter.can_continue):
            self._control.report(PauseDeclined(revoke.request), call.record)
        else:
            running.revoked = revoke
            running.task.cancel()


def _shutting_down() -> ApiError:
    return ApiError.refusal(Reject(0, Outcome.SHUTTING_DOWN))


def _caller_has_left() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
