"""The one attempt loop, for HTTP and handle alike. It holds the bodies; the core sees summaries."""

import asyncio
import itertools
import math

from policies.settings import suggest
from router.catalog import Catalog
from router.config import Objective, RouterConfig
from router.engines.registry import Engines
from router.errors import ApiError
from router.flow.messages import Arrival, Command, Dispatch, Outcome, Reject, Revoke
from router.metrics import Metrics
from router.relay.attempt import Attempt, EngineFailure
from router.relay.body import Body
from router.relay.call import Call, Caller, Sink
from router.scheduler import Scheduler, now

# One retry covers a replica that has just died. More would let a bad request visit every replica.
RETRIES = 1

_NO_OBJECTIVE = Objective(name="none")


class FrontEnd:
    config: RouterConfig
    catalog: Catalog

    def __init__(self, scheduler: Scheduler, engines: Engines, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._engines = engines
        self._metrics = metrics
        self._calls: dict[int, Call] = {}
        self._ids = itertools.count()

    def configure(self, config: RouterConfig) -> None:
        self.config, self.catalog = config, Catalog(config)

    def check_size(self, body_bytes: int) -> None:
        if body_bytes > (limit := self.config.max_body_bytes):
            raise ApiError.of(413, "body_too_large", f"The body is over maxBodyBytes, {limit}.")

    def deliver(self, command: Command) -> None:
        if not (call := self._calls.get(command.request)):
            return
        if isinstance(command, Revoke):
            call.revoked = command.attempt
            if call.scope and not call.scope.expired():
                call.scope.reschedule(0)
        elif not call.decision.done():  # it is cancelled when the client has just left
            call.decision.set_result(command)

    async def serve(self, body: Body, caller: Caller, sink: Sink) -> bytes:
        """Returns the last bytes of the answer, to be sent now that its place has been freed."""
        call = Call(self._summarise(body, caller), body, caller, sink, arrived_at=now())
        self._calls[call.arrival.id] = call
        try:
            self._scheduler.arrive(call.arrival)
            rest = await self._attempt_until_answered(call)
            call.outcome = Outcome.COMPLETED
            return rest
        except ApiError as error:
            call.outcome = Outcome(error.reason)
            raise
        finally:
            del self._calls[call.arrival.id]
            self._scheduler.finish(call.arrival.id)
            self._metrics.record(call)

    async def _attempt_until_answered(self, call: Call) -> bytes:
        errors: list[ApiError] = []
        while True:
            decision = await self._wait(call)
            if isinstance(decision, Reject):
                unretried = decision.outcome is Outcome.ENGINE_ERROR
                raise errors[-1] if unretried else ApiError.refusal(decision.outcome)
            try:
                return await self._attempt(call, decision)
            except EngineFailure as failure:
                errors.append(failure.error)
                self._engines.failed(failure.engine, call.body.fingerprint(), failure.unreachable)
                if call.first_byte_at is not None or len(errors) > RETRIES:
                    raise failure.error from None
                call.decision = asyncio.Future()
                self._scheduler.requeue(call.arrival.id, failure.engine.backend.endpoint.id)

    async def _wait(self, call: Call) -> Dispatch | Reject:
        since = now()
        try:
            return await call.decision
        finally:
            call.queued_for += now() - since

    async def _attempt(self, call: Call, dispatch: Dispatch) -> bytes:
        prefill = self._engines[dispatch.prefill.endpoint] if dispatch.prefill else None
        engine = self._engines[dispatch.answer.endpoint]
        attempt = Attempt(call, self._scheduler, engine, prefill)
        try:
            already_revoked = call.revoked == dispatch.answer.attempt
            async with asyncio.timeout(0 if already_revoked else None) as call.scope:
                return await attempt.run()
        except TimeoutError:
            raise attempt.lost() from None
        finally:
            call.scope = None
            if attempt.untaken:
                self._engines.free_prefill(engine, attempt.untaken)

    def _summarise(self, body: Body, caller: Caller) -> Arrival:
        target = self.catalog.draw(body.model)
        objective = self._objective(target.model, caller)
        return Arrival(
            id=next(self._ids),
            model=target.model,
            tenant=caller.tenant,
            priority=objective.priority,
            ttft=caller.ttft or (objective.ttft if objective.ttft != math.inf else None),
            ttl=objective.ttl,
            waits_for_room=caller.in_cluster and objective.ttl == math.inf,
            adapter=target.adapter,
            input_tokens=body.input_tokens,
            max_output_tokens=body.max_output_tokens,
            sequences=body.sequences,
            body_bytes=body.size,
        )

    def _objective(self, model: str, caller: Caller) -> Objective:
        objectives = self.config.models[model].objectives
        if caller.objective in objectives:
            return objectives[caller.objective]
        if caller.objective is not None and caller.objective_must_exist:
            hint = suggest(caller.objective, objectives) if objectives else "none is configured"
            raise ApiError.bad_request(f"Unknown objective {caller.objective!r}; {hint}")
        return _NO_OBJECTIVE
