"""What surrounds the core in the live router, in virtual time. It tells the core no more."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from policies import Reading
from policies.faults import Fault, Faults
from router.config.routing import Objective, RouterConfig
from router.driver import CoreDriver
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    Command,
    Dispatch,
    Endpoint,
    Finished,
    MetricsSeen,
    Outcome,
    Outlook,
    OutlookChanged,
    Paused,
    PauseDeclined,
    Prefilled,
    Progressed,
    Reject,
    ReplicasChanged,
    Revoke,
)
from router.flow.traffic import Traffic
from router.request.access import Target, choose_objective, choose_ttft
from router.request.arrival import Work, summarise
from router.request.caller import Caller
from router.request.prompt import BLOCK_TOKENS, CHARACTERS_PER_TOKEN, MAX_BLOCKS
from router.timings import DEFAULT_TIMINGS
from serving.simulated.scheduler import Sequence
from serving.simulation.results import Result
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import Listener, VirtualEngine
from serving.simulation.workload import Request

# MERGED prefixes:
# MERGED Stands in for hashing a prompt's text, which a workload does not have.


def shared_hashes(request: Request, block_tokens: int) -> list[int]:
    """A hash for each leading full block that its prefix ids cover, of all up to that block."""
    size = request.tokens_per_id
    chain = list(itertools.accumulate(request.prefix_ids, _link, initial=size))[1:]
    covered = min(request.input_tokens, len(chain) * size)
    return [chain[last // size] + last for last in range(block_tokens - 1, covered, block_tokens)]


def prompt_hashes(request: Request, number: int, block_tokens: int) -> tuple[int, ...]:
    """One for every full block: a router cannot tell which of them no other prompt will share."""
    shared = shared_hashes(request, block_tokens)
    own = range(len(shared), request.input_tokens // block_tokens)
    return (*shared, *(hash((0, number, block)) for block in own))


def _link(before: int, prefix_id: int) -> int:
    return hash((before, prefix_id))  # unlike that of text, the same in every process


# MERGED attempt:
# MERGED One try at an answer: the prefill step if there is one, then the tokens.


class VirtualCall:
    def __init__(
        self, id: int, request: Request, engine: VirtualEngine, before: "VirtualCall | None"
    ) -> None:
        """It goes on from the output that the client got from `before`."""
        self.id = id
        self.earlier_output: int = before.delivered if before else 0
        self.delivered: int = self.earlier_output
        self._request = request
        self._engine = engine
        self._prefill: tuple[VirtualEngine, Sequence] | None = None
        self._sent = False
        room = engine.context_length - request.input_tokens
        output = max(1, min(request.output_tokens, request.max_tokens or room, room))
        self.sequence = self._sequence(engine, output - self.earlier_output)
        if before and before._engine is engine:
            self.sequence.block_hashes = list(before.sequence.block_hashes)  # its own may be cached

    @property
    def cached_tokens(self) -> int:
        return (self._prefill[1] if self._prefill else self.sequence).cached_tokens or 0

    @property
    def kept_on_pause(self) -> int:
        """Its client has the tokens since the last report too, but not a last one on its way."""
        return self.sequence.generated - self.sequence.ended

    def prefill(self, engine: VirtualEngine, then: Callable[[], None]) -> None:
        sequence = self._sequence(engine, 1)
        sequence.keep_blocks = self.sequence.prefilled = True
        self._prefill = engine, sequence
        engine.submit(sequence, lambda *_: then())

    def answer(self, listener: Listener) -> None:
        self._free_prefill()
        self._sent = True
        self._engine.submit(self.sequence, listener)

    def abort(self) -> None:
        if self._sent:
            self._engine.abort(self.sequence)
        else:
            self._free_prefill()

    def _free_prefill(self) -> None:
        if self._prefill:
            self._prefill[0].abort(self._prefill[1])

    def _sequence(self, engine: VirtualEngine, output_tokens: int) -> Sequence:
        hashes = shared_hashes(self._request, engine.scheduler.limits.block_size)
        return Sequence(self._request.input_tokens + self.earlier_output, output_tokens, hashes)


class VirtualFrontEnd:
    def __init__(self, clock: VirtualClock, config: RouterConfig, model: str) -> None:
        self.ended = 0
        # A command is obeyed in its own turn of the clock, as on the live event loop.
        self._driver = CoreDriver(FlowCore(), clock, partial(clock.after, 0, self._obey))
        self._snapshots = self._driver.snapshots
        self.scaling_faults = Faults(model)
        self._clock = clock
        self._name, self._model = model, config.models[model]
        self._defaults = config.access.objectives
        self._engines: dict[str, VirtualEngine] = {}
        self._results: list[Result] = []
        self._arrived = 0
        self._running: dict[int, VirtualCall] = {}
        self._paused: dict[int, VirtualCall] = {}
        self._served: tuple[Counter[str], Counter[str]] = Counter(), Counter()
        self._moved_at = 0.0
        self._driver.configure(replace(config, models={model: self._model}))

    def use(self, ready: dict[Endpoint, VirtualEngine]) -> None:
        self._driver.handle(ReplicasChanged(self._name, ready))
        for endpoint, engine in ready.items():
            if endpoint.id not in self._engines:
                self._engines[endpoint.id] = engine
                self._watch(endpoint.id, read_at=-math.inf)

    def uses(self, endpoint: Endpoint) -> bool:
        replica = self._snapshots.replica(self._name, endpoint.id)
        return replica is not None and replica.busy

    def expect_replicas(self, outlook: Outlook) -> None:
        self._driver.handle(OutlookChanged(self._name, outlook))

    def take_traffic(self) -> Traffic:
        return self._driver.take_traffic(self._name)

    @property
    def faults(self) -> list[Fault]:
        return [*self._snapshots.faults(), *self.scaling_faults]

    @property
    def in_flight(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return self._arrived - self.ended - self.in_flight

    @property
    def stuck_for(self) -> float:
        """How long requests have waited with nothing running, to come, or due."""
        going = self._running or self._arrived < len(self._results) or self._driver.timer_set
        return 0.0 if going else self._clock.now - self._moved_at

    def expect(self, request: Request) -> Result:
        """Its result is filled in as the clock runs."""
        result = Result(request, target=choose_ttft(self._objective(request), request.ttft))
        self._clock.at(request.arrival, self._arrive, len(self._results))
        self._results.append(result)
        return result

    def take_service(self) -> tuple[Counter[str], Counter[str]]:
        """Each tenant's input and output tokens since the last call."""
        served, self._served = self._served, (Counter(), Counter())
        return served

    def _arrive(self, number: int) -> None:
        self._arrived += 1
        self._driver.handle(self._summarise(number))

    def _summarise(self, number: int) -> Arrival:
        result = self._results[number]
        request = result.request
        work = Work(
            input_tokens=request.input_tokens,
            max_output_tokens=request.max_tokens,
            sequences=1,
            body_bytes=request.input_tokens * CHARACTERS_PER_TOKEN,
            streamed=request.streamed,
            resumable=request.resumable and request.streamed,
            prefix_hashes=prompt_hashes(request, number, BLOCK_TOKENS)[:MAX_BLOCKS],
        )
        caller = Caller(str(number), request.tenant, in_cluster=request.in_cluster)
        objective = self._objective(request)
        return summarise(number, work, caller, Target(self._name), objective, result.target)

    def _objective(self, request: Request) -> Objective:
        tenants_own = self._defaults.get(request.tenant, ())
        return choose_objective(self._model.objectives, request.objective, tenants_own)

    def _obey(self, command: Command) -> None:
        self._moved_at = self._clock.now
        match command:
            case Dispatch():
                self._dispatch(command)
            case Reject():
                self._results[command.request].retry_after = command.retry_after
                self._end(command.request, command.outcome)
            case Revoke():
                self._pause(command)  # the only kind, since no engine is ever lost here

    def _dispatch(self, dispatch: Dispatch) -> None:
        number, engine = dispatch.request, self._engines[dispatch.answer.endpoint]
        result = self._results[number]
        request, result.replica = result.request, dispatch.answer.endpoint
        if result.dispatched_at is None:
            result.dispatched_at = self._clock.now
        prefill = self._engines[dispatch.prefill.endpoint] if dispatch.prefill else None
        if not engine.takes(request.input_tokens + (request.max_tokens or 1)) or (
            prefill and not prefill.takes(request.input_tokens + 1)
        ):
            self._end(number, Outcome.INVALID)
            return
        attempt = VirtualCall(
            dispatch.answer.attempt, request, engine, self._paused.pop(number, None)
        )
        self._running[number] = attempt
        if prefill:
            attempt.prefill(prefill, then=partial(self._prefilled, number, attempt))
        else:
            attempt.answer(partial(self._on_tokens, number, attempt))

    def _pause(self, revoke: Revoke) -> None:
        number, attempt = revoke.request, self._running.get(revoke.request)
        if not attempt or attempt.id != revoke.attempt:
            return
        result = self._results[number]
        if attempt.delivered and not result.request.resumable:
            self._driver.handle(PauseDeclined(number))
            return
        if attempt.delivered > attempt.earlier_output:
            self._report(number, attempt, attempt.kept_on_pause)
        attempt.abort()
        result.pauses += 1
        self._paused[number] = self._running.pop(number)
        self._driver.handle(Paused(number))

    def _prefilled(self, number: int, attempt: VirtualCall) -> None:
        self._driver.handle(Prefilled(number))
        attempt.answer(partial(self._on_tokens, number, attempt))

    def _on_tokens(self, number: int, attempt: VirtualCall, generated: int, ended: bool) -> None:
        if ended or self._results[number].request.streamed:
            self._report(number, attempt, generated)
        if ended:
            self._end(number, Outcome.COMPLETED)

    def _report(self, number: int, attempt: VirtualCall, generated: int) -> None:
        result, now = self._results[number], self._clock.now
        request, total = result.request, attempt.earlier_output + generated
        if result.first_token_at is None:
            result.first_token_at, result.cached_tokens = now, attempt.cached_tokens
            self._served[0][request.tenant] += request.input_tokens
        self._served[1][request.tenant] += total - result.output_tokens
        result.output_tokens = attempt.delivered = total
        self._driver.handle(Progressed(number, request.input_tokens, total))

    def _end(self, number: int, outcome: Outcome) -> None:
        result = self._results[number]
        result.outcome, result.ended_at = outcome, self._clock.now
        self.ended += 1
        self._moved_at = self._clock.now
        self._running.pop(number, None)
        self._paused.pop(number, None)
        billed = (0, 0) if outcome is Outcome.INVALID else None
        self._driver.handle(Finished(number, billed))

    def _watch(self, endpoint: str, read_at: float) -> None:
        interval = self._model.flow_control.saturation_controller.policy.metrics_interval
        self._clock.after(interval, self._read_if_due, endpoint, read_at)

    def _read_if_due(self, endpoint: str, read_at: float) -> None:
        if not (replica := self._snapshots.replica(self._name, endpoint)):
            return  # it has been scaled away
        if replica.busy or self._clock.now >= read_at + DEFAULT_TIMINGS.idle_metrics_interval:
            self._engines[endpoint].read_metrics(partial(self._on_reading, endpoint))
        else:
            self._watch(endpoint, read_at)

    def _on_reading(self, endpoint: str, reading: Reading) -> None:
        self._driver.handle(MetricsSeen(self._name, endpoint, reading))
        self._watch(endpoint, reading.at)
