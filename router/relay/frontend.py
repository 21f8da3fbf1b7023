"""Sees a request through from its arrival to its end, whether it came by HTTP or by a handle.

The front end holds the bodies, and the flow core sees only summaries. It reports each arrival,
waits for the core's `Dispatch`, and runs an `EngineCall`. After a pause or a failure the request
goes back to its place in the queue, and the next attempt continues the same answer.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from router.clock import POLL_INTERVAL, Clock, LiveClock, now, until
from router.config.routing import RouterConfig
from router.control.interface import (
    Control,
    EngineBlamed,
    EngineDeclined,
    EngineFailed,
    RejectedEarly,
    Resumed,
)
from router.control.quarantine import TrialWanted
from router.engines.client import EngineClient
from router.errors import ApiError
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
from router.relay.engine_call import EngineCall, OpenRequest
from router.relay.failures import EngineFailure, Fault, content_refused, failure_of, may_retry
from router.relay.itinerary import Itinerary
from router.relay.outbox import Backlogs, Outbox, Sink, keep_alive_for
from router.relay.rewriter import Rewriter
from router.relay.suspects import Suspects, Trial
from router.relay.unqueued import UnqueuedCalls, check_tokenizer_size
from router.request import rejections
from router.request.access import Catalog, Rights, Target
from router.request.arrival import open_record, summarise, work_in
from router.request.body import TOKENIZER_ROUTES, Body, Route
from router.request.caller import Caller, from_headers
from router.request.parser import BodyParser
from router.request.record import EarlyRejection, RequestRecord
from router.request.resumable import overrides
from router.telemetry.tracing import tracer_from_environment

logger = logging.getLogger("sluice")

MAX_CRASHES = 3  # for a request that passes each trial, and only then crashes its engine


@dataclass(slots=True)
class _RunningAttempt:
    """The task that runs an attempt, and the reason if the front end has cancelled it."""

    number: int
    call: EngineCall
    task: asyncio.Task[bytes] = field(init=False)
    vetting: asyncio.Task[None] | None = None  # finds out whether it may be paused
    revoked: Revoke | None = None
    shut_down: bool = False


class Watcher(Protocol):
    """Follows a request through its queue, as the runner of batches does with each line."""

    def queued(self, record: RequestRecord) -> None:
        """Take the request's record, which is complete once `FrontEnd.serve` has ended."""

    def dispatched(self) -> None: ...


class _AttemptPaused(Exception):
    """An attempt was aborted to make room, through nobody's fault."""


class FrontEnd:
    """Holds the open requests of one gateway."""

    # Set by `configure`.
    config: RouterConfig
    catalog: Catalog
    rights: Rights

    def __init__(self, control: Control, clock: Clock | None = None) -> None:
        self.parser = BodyParser()
        self.unqueued = UnqueuedCalls(control)
        self.stopping = False
        self.backlogs = Backlogs()
        self._control = control
        self._tracer = tracer_from_environment()
        self._clock = clock or LiveClock()
        # The time is read for every token, so the machine's is read with no `Clock` in between.
        self._now: Callable[[], float] = (lambda: clock.now) if clock else now
        self.suspects = Suspects(control, self._now)
        # Ids start far apart by chance. Those of two gateways meet in a Router, and those of an old
        # and a new Router meet in an engine.
        self._ids = itertools.count(secrets.randbits(62))
        self._requests: dict[int, OpenRequest] = {}
        self._running: dict[int, _RunningAttempt] = {}  # by request
        self._tenants_seen: set[str] = set()  # the first two, to know if there is more than one
        self._routes_served = defaultdict[str, set[Route]](set)  # by model

    def configure(self, config: RouterConfig) -> None:
        self.config = config
        self.catalog = Catalog(config)
        self.rights = Rights(config, self.catalog)

    def identify(self, raw_headers: Collection[tuple[bytes, bytes]]) -> Caller:
        """Return who sent an HTTP request. Raise if its key or headers will not do."""
        config = self.config
        return from_headers(raw_headers, config.access, config.bounds, self._clock.unix_time)

    def reject_early(self, error: ApiError, request_id: str, caller: Caller | None) -> None:
        """Tell the Router of a request that was rejected before it reached a queue."""
        tenant, key = (caller.tenant, caller.key) if caller else (None, None)
        rejection = rejections.of_early_rejection(error, tenant, self.config)
        self._control.notify(RejectedEarly(EarlyRejection(request_id, tenant, rejection, key)))

    @property
    def open_records(self) -> list[RequestRecord]:
        return [request.record for request in self._requests.values()]

    def deliver(self, command: Command) -> None:
        """Take a command from the flow core. One for a request that has ended is ignored."""
        request = self._requests.get(command.request)
        if not request:
            return
        if isinstance(command, Revoke):
            # Not at once: we may be inside the attempt, whose own progress set this off.
            asyncio.get_running_loop().call_soon(self._revoke, request, command)
        elif not request.decision.done():  # it is cancelled when the client has just left
            request.decision.set_result(command)

    async def serve(
        self, body: Body, caller: Caller, sink: Sink, watcher: Watcher | None = None
    ) -> bytes:
        """Queue a request and relay its answer to `sink`. Raise `ApiError` if it gets none.

        The answer's last bytes are returned, for the caller to send now that its room is free.
        """
        try:
            target = self._authorise(body, caller)
            objective = self.rights.objective(target.model, caller)
            self.suspects.check(body)
        except ApiError as error:
            self.reject_early(error, caller.request_id, caller)
            if self._tracer:
                self._tracer.turn_away(body.route, caller, error.reason)
            raise
        if body.route in TOKENIZER_ROUTES:
            answer = await self.unqueued.tokenize(body, caller.tenant, target, sink)
            if answer:
                return answer
        ttft = self.rights.ttft(target.model, objective, caller)
        may_move = self.catalog.has_alternatives(target)
        itinerary = Itinerary(target, body, caller, self.rights) if may_move else None
        arrival = summarise(next(self._ids), work_in(body, target), caller, target, objective, ttft)
        arrival = itinerary.mark(arrival) if itinerary else arrival
        record = open_record(arrival, caller, body)
        rewriter = Rewriter(body, arrival.resumable)
        outbox = Outbox(sink, body.bounds, self.backlogs, caller.tenant)
        salted = self.config.access.isolate_prefix_caches
        request = OpenRequest(arrival, record, body, caller, outbox, rewriter, self._now(), salted)
        if self._tracer:
            request.span = self._tracer.begin(body.route, caller, record)
        if body.streamed:
            outbox.keep_alive(self._clock, keep_alive_for(body.route, caller.agent))
        with contextlib.closing(outbox):
            try:
                rest = await self._see_through(request, itinerary, watcher)
            except ApiError:
                await outbox.drain()
                raise
            await outbox.drain()
            return rest

    async def drain(self, timeout: float) -> None:
        """Reject all that waits or comes. What runs may go on for `timeout`, then gets an error.

        The core needs no word of this, since each request still ends through `serve`.
        """
        self.stopping = True
        for waiting in self._requests.keys() - self._running.keys():
            self.deliver(Reject(waiting, Outcome.SHUTTING_DOWN))
        if not await until(lambda: not self._requests, now() + timeout):
            logger.warning("%d requests outlasted shutdownTimeout.", len(self._requests))
        while self._requests:
            for running in self._running.values():
                if not running.shut_down:
                    running.shut_down = running.task.cancel()
            await asyncio.sleep(POLL_INTERVAL)
        if self._tracer:
            await self._tracer.close()

    def _authorise(self, body: Body, caller: Caller) -> Target:
        """Check that the caller may make this request, and return the model that it goes to."""
        if self.stopping:
            raise _shutting_down()
        sent = body.model
        # A header may name another model, though an alias comes first, as EPP's rules do.
        if caller.model and self.catalog.listed_as(sent) not in self.config.aliases:
            body.model = caller.model
        self.rights.authorise(body, caller)
        if body.route in TOKENIZER_ROUTES:
            check_tokenizer_size(body)
        target = self.unqueued.destination(body, caller, self.rights)
        # The answer shows the name that the client sent, unless a fallback gives it.
        body.model = target.name if target.is_fallback else sent or body.model
        return target

    async def _see_through(
        self, request: OpenRequest, itinerary: Itinerary | None, watcher: Watcher | None
    ) -> bytes:
        """Hold a request's place from its arrival until its engine is done, and have it billed."""
        self._requests[request.arrival.id] = request
        if len(self._tenants_seen) < 2:
            self._tenants_seen.add(request.arrival.tenant)
        try:
            while True:  # once for each model that it tries
                record = request.record
                if watcher:
                    watcher.queued(record)
                self._control.open(request.arrival, record)
                try:
                    rest = await self._attempt_until_answered(request, watcher)
                    record.outcome = Outcome.COMPLETED
                    return rest
                except ApiError as error:
                    if not itinerary:
                        raise
                    itinerary.advance(request, error, self.rights)
                itinerary.reopen(request, next(self._ids), self._now())
                self._requests[request.arrival.id] = self._requests.pop(record.id)
                self._control.close(record)
        except ApiError as error:
            record.outcome = Outcome(error.reason)
            record.rejection = rejections.of_admitted(error, record, self.config)
            raise
        finally:
            del self._requests[request.arrival.id]
            self._control.close(request.close_record(self._now()))
            request.body.release()

    async def _attempt_until_answered(self, request: OpenRequest, watcher: Watcher | None) -> bytes:
        """Run an attempt at each `Dispatch`, until one succeeds or the request is given up."""
        failures: list[EngineFailure] = []
        while True:
            decision = await self._wait_for_decision(request)
            if isinstance(decision, Reject):
                if decision.outcome is Outcome.ENGINE_ERROR:  # the core will not retry it
                    raise failures[-1].error
                raise ApiError.from_reject(decision)
            request.decision = asyncio.Future()
            if watcher:
                watcher.dispatched()
            try:
                rest = await self._attempt(request, decision)
            except _AttemptPaused:
                self._control.report(Paused(request.arrival.id), request.record)
            except EngineFailure as failure:
                failures.append(failure)
                self._report_failure(request, failure)
                self.suspects.check(request.body, admitted=True)
                if not (request.rewriter.can_continue and may_retry(failures)):
                    raise failure.error from None
                failed = AttemptFailed(request.arrival.id, failure.engine.id)
                self._control.report(failed, request.record)
            else:
                self.suspects.clear(request.body)
                self._routes_served[request.arrival.model].add(request.body.route)
                for earlier in failures:  # the request has just proved to be a sound one
                    if earlier.fault is not Fault.DECLINED:
                        self._control.notify(EngineBlamed(earlier.engine.id))
                return rest

    async def _wait_for_decision(self, request: OpenRequest) -> Dispatch | Reject:
        if self.stopping and not request.decision.done():
            raise _shutting_down()
        since = self._now()
        try:
            return await request.decision
        finally:
            request.queued_for += self._now() - since
            if request.span:
                request.span.waited(self._now() - since)

    async def _attempt(self, request: OpenRequest, dispatch: Dispatch) -> bytes:
        """Run one `EngineCall`, in a task of its own so that it can be cancelled alone."""
        call = EngineCall(request, self._control, dispatch, self.parser, self._now)
        if request.span:
            request.span.sent_to(call.engine.backend.endpoint.name)
        if request.rewriter.started:
            self._control.report(Resumed(request.arrival.id), request.record)
        running = _RunningAttempt(dispatch.answer.attempt, call)
        run = self._run_suspect if request.body in self.suspects else self._run
        running.task = asyncio.create_task(run(request, running))
        self._running[request.arrival.id] = running
        try:
            return await running.task
        except asyncio.CancelledError:
            if _caller_has_left():
                raise
            if running.shut_down:
                raise _shutting_down() from None
            if not running.revoked:
                raise
            request.rewriter.interrupted()
            if running.revoked.pause:
                raise _AttemptPaused from None
            raise call.lost_engine_failure() from None
        finally:
            del self._running[request.arrival.id]
            if running.vetting:
                running.vetting.cancel()

    async def _run(
        self, request: OpenRequest, running: _RunningAttempt, trial: Trial | None = None
    ) -> bytes:
        """Run a call. If its engine crashes meanwhile, make its body a suspect, or refuse it."""
        crashed = False
        try:
            if request.body.route in TOKENIZER_ROUTES:
                tenant, endpoint = request.caller.tenant, running.call.engine.id
                async with self.unqueued.tokenizer_turn(tenant, endpoint):
                    return await running.call.run()
            return await running.call.run()
        except EngineFailure as failure:
            if failure.forbidden and await failure.engine.takes_key():
                raise content_refused(failure.engine) from None
            # When vLLM's core dies, its server answers each request with an error before it exits.
            if failure.fault is Fault.ERROR and not await failure.engine.is_up():
                failure.fault = Fault.CRASH
            crashed = failure.fault is Fault.CRASH
            raise
        finally:
            lost = running.revoked and not running.revoked.pause
            began_at = running.call.began_at
            if (crashed or lost) and began_at is not None:
                self._accuse(request, self._now() - began_at, trial)

    async def _run_suspect(self, request: OpenRequest, running: _RunningAttempt) -> bytes:
        """Run a call as a trial, once no rival's trial is running on its engines."""
        engines = running.call.engines
        body = request.body
        group = request.caller.tenant, request.rewriter.started
        endpoints = frozenset(engine.id for engine in engines)
        wanted = TrialWanted(request.arrival.id, endpoints, body.fingerprint(), group)
        async with self.suspects.trial(wanted, body, request.rewriter) as trial:
            for engine in engines:  # the trial before this one may have crashed it
                if not await engine.is_up():
                    raise failure_of(engine, "is down", Fault.UNSENT)
            return await self._run(request, running, trial)

    def _accuse(self, request: OpenRequest, seconds: float, trial: Trial | None) -> None:
        request.crashes += 1
        on_trial = trial and request.body in self.suspects and trial.is_to_blame(self._now())
        guilty = bool(on_trial) or request.crashes >= MAX_CRASHES
        self.suspects.accuse(request.body, request.rewriter.output_tokens, seconds, guilty)

    def _revoke(self, request: OpenRequest, revoke: Revoke, resumes: bool | None = None) -> None:
        """Abort a running attempt, or decline a pause after which it could not be continued.

        It decides and cancels in one step, so that no token can go out in between. `resumes` is
        whether the engines would continue it with the same settings, once that is known.
        """
        running = self._running.get(revoke.request)
        if not running or running.number != revoke.attempt or running.revoked:
            return
        rewriter = request.rewriter
        if revoke.pause and (self.stopping or not rewriter.can_continue or resumes is False):
            self._control.report(PauseDeclined(revoke.request), request.record)
        elif revoke.pause and rewriter.started and not resumes:
            vet = self._vet_pause(request, revoke, running.call.engine)
            running.vetting = asyncio.create_task(vet)
        else:
            running.revoked = revoke
            running.task.cancel()

    async def _vet_pause(self, request: OpenRequest, revoke: Revoke, engine: EngineClient) -> None:
        """Pause a stream if each engine that might continue it is known to do so faithfully.

        The engines that Sluice launches for a model are alike, but its `endpoints` may differ.
        """
        peers = [
            self._control.engine(backend.endpoint.id)
            for backend in self._control.backends()
            if backend.model == engine.backend.model and backend.external and not backend.draining
        ]
        own, *others = await asyncio.gather(
            engine.traits(), *(each.traits(even_if_down=False) for each in peers)
        )
        known = [own, *(traits for traits in others if not traits.down)]
        resumes = all(each.can_resume and overrides(request.body, each.penalties) for each in known)
        self._revoke(request, revoke, resumes)

    def _report_failure(self, request: OpenRequest, failure: EngineFailure) -> None:
        """Count a failure against its engine's health."""
        endpoint = failure.engine.id
        why = f"it {failure.what}"
        if failure.fault is Fault.DECLINED:
            # Or any caller could rest every endpoint, by a route that the model lacks or by a text.
            served = self._routes_served[request.arrival.model]
            lacks = failure.error.status == 404 and served and request.body.route not in served
            if not lacks and failure.error.status != 403:
                self._control.notify(EngineDeclined(endpoint, why, failure.error.retry_after or 0))
            return
        fingerprint = request.body.fingerprint()
        unreachable = failure.fault in (Fault.CRASH, Fault.UNSENT)
        tenant = request.caller.tenant
        self._control.notify(EngineFailed(endpoint, fingerprint, tenant, unreachable, why))
        # With no retry and no second tenant, nothing could ever show that the engine is at fault.
        # But then a wrong ejection hurts no other tenant, so it is blamed at once.
        if not request.rewriter.can_continue and self._has_only_one_tenant():
            self._control.notify(EngineBlamed(endpoint))

    def _has_only_one_tenant(self) -> bool:
        return len(self._tenants_seen | self.config.tenant_weights.keys()) == 1


def _shutting_down() -> ApiError:
    return ApiError.from_reject(Reject(0, Outcome.SHUTTING_DOWN))


def _caller_has_left() -> bool:
    """Return whether the task that runs `serve` is being cancelled, and not just its attempt."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
