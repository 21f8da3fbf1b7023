"""The simulator's stand-in for the relay and the engine monitor, which surround the flow core."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from policies import Reading
from policies.faults import Fault, Faults
from router.config.routing import Objective, RouterConfig
from router.driver import CoreDriver
from router.engine_protocol import REPORT_INTERVAL, EngineReport
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    Command,
    Dispatch,
    Endpoint,
    EngineReported,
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
from serving.simulation.results import Result
from serving.simulation.virtual_call import VirtualCall, prompt_hashes
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.workload import Request


class VirtualFrontEnd:
    """Sends requests to the core, obeys its commands, and records the results.

    It tells the core only what a live front end would know. An answer's true length, for one, stays
    hidden until it ends.
    """

    def __init__(
        self, core: FlowCore, clock: VirtualClock, config: RouterConfig, models: Collection[str]
    ) -> None:
        self.ended = 0  # the number of requests that have ended
        self.on_ended: Callable[[Request, float], None] = lambda request, now: None
        # A command is obeyed in its own turn of the clock, as on the live event loop.
        self._driver = CoreDriver(core, clock, partial(clock.after, 0, self._obey))
        self._snapshots = self._driver.snapshots
        self.scaling_faults = {name: Faults(name) for name in models}
        self._clock = clock
        self._models = {name: config.models[name] for name in models}
        self._open = Counter[str]()  # requests, by model
        self._unreported: set[str] = set()  # the models with news since `take_traffic`
        self._tenant_objectives = config.access.objectives
        self._engines: dict[str, VirtualEngine] = {}
        self._reported: set[str] = set()  # the endpoints that have, since a reading was last due
        self._results: list[Result] = []  # a request's index is its id in the core
        self._on_moved: dict[int, Callable[[Result], None]] = {}
        self._arrived = 0
        self._running: dict[int, VirtualCall] = {}
        self._paused: dict[int, VirtualCall] = {}
        self._read = Counter[str]()  # tokens by tenant, since `take_service`
        self._written = Counter[str]()
        self._recomputed = 0  # tokens, by the calls that are over
        self._moved_at = 0.0  # when a request was last dispatched, paused or ended
        self._driver.configure(replace(config, models=self._models))

    def set_ready(self, model: str, ready: dict[Endpoint, VirtualEngine]) -> None:
        """Tell the core which replicas are ready, and begin to read any new one's metrics."""
        self._driver.handle(ReplicasChanged(model, ready))
        for endpoint, engine in ready.items():
            if endpoint.id not in self._engines:
                self._engines[endpoint.id] = engine
                self._schedule_reading(model, endpoint.id, read_at=-math.inf)
                engine.read_reports(partial(self._on_report, model, endpoint.id))

    def is_busy(self, model: str, endpoint: Endpoint) -> bool:
        replica = self._snapshots.replica(model, endpoint.id)
        return replica is not None and replica.busy

    def set_outlook(self, model: str, outlook: Outlook) -> None:
        self._driver.handle(OutlookChanged(model, outlook))

    def has_traffic(self, model: str) -> bool:
        """Return whether a model has had a request open since its traffic was last taken."""
        return model in self._unreported or self._open[model] > 0

    def take_traffic(self, model: str) -> Traffic:
        self._unreported.discard(model)
        return self._driver.take_traffic(model)

    @property
    def faults(self) -> list[Fault]:
        return [
            *self._snapshots.faults(),
            *(f for own in self.scaling_faults.values() for f in own),
        ]

    @property
    def in_flight(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return self._arrived - self.ended - self.in_flight

    @property
    def recomputed_tokens(self) -> int:
        """The tokens that engines have computed a second time because of a pause."""
        return self._recomputed + sum(call.recomputed_tokens for call in self._running.values())

    @property
    def stuck_for(self) -> float:
        """How long nothing has moved, or 0 if a request runs or is to come, or a timer is set."""
        active = self._running or self._arrived < len(self._results) or self._driver.timer_set
        return 0.0 if active else self._clock.now - self._moved_at

    def expect(self, request: Request, on_moved: Callable[[Result], None] | None = None) -> Result:
        """Schedule a request's arrival. Return its result, which fills in as the clock runs.

        `on_moved` is called at its first dispatch, and at its end.
        """
        if on_moved:
            self._on_moved[len(self._results)] = on_moved
        result = Result(request, target=choose_ttft(self._objective(request), request.ttft))
        self._clock.at(request.arrival, self._arrive, len(self._results))
        self._results.append(result)
        return result

    def take_service(self) -> tuple[Counter[str], Counter[str]]:
        """Return the input and output tokens that engines did for each tenant since last asked."""
        for number, call in self._running.items():
            self._count_service(number, call)
        served = self._read, self._written
        self._read = Counter()
        self._written = Counter()
        return served

    def _count_service(self, number: int, call: VirtualCall) -> None:
        read, written = call.take_new_tokens()
        if read or written:
            tenant = self._results[number].request.tenant
            self._read[tenant] += read
            self._written[tenant] += written

    def _close_call(self, number: int) -> VirtualCall:
        """Take a request's call from the running ones, and count the last of its work."""
        call = self._running.pop(number)
        self._count_service(number, call)
        self._recomputed += call.recomputed_tokens
        return call

    def _arrive(self, number: int) -> None:
        self._arrived += 1
        self._open[self._model_of(self._results[number].request)] += 1
        self._driver.handle(self._summarise(number))

    def _summarise(self, number: int) -> Arrival:
        result = self._results[number]
        request = result.request
        work = Work(
            input_tokens=request.input_tokens,
            max_output_tokens=request.max_tokens,
            sequences=request.sequences,
            body_bytes=request.input_tokens * CHARACTERS_PER_TOKEN,
            streamed=request.streamed,
            resumable=request.can_continue,
            prefix_hashes=prompt_hashes(request, number, BLOCK_TOKENS)[:MAX_BLOCKS],
            session=zlib.crc32(request.session.encode()) if request.session else None,
        )
        caller = Caller(str(number), request.tenant, in_cluster=request.in_cluster, key=request.key)
        objective = self._objective(request)
        target = Target(self._model_of(request), adapter=request.adapter)
        return summarise(number, work, caller, target, objective, result.target)

    def _model_of(self, request: Request) -> str:
        """Return the request's model. In a run of one model, every request is for that one."""
        return (request.model or "") if len(self._models) > 1 else next(iter(self._models))

    def _objective(self, request: Request) -> Objective:
        tenants_own = self._tenant_objectives.get(request.tenant, ())
        return choose_objective(
            self._models[self._model_of(request)].objectives, request.objective, tenants_own
        )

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
        number = dispatch.request
        engine = self._engines[dispatch.answer.endpoint]
        result = self._results[number]
        request = result.request
        result.replica = dispatch.answer.endpoint
        if result.dispatched_at is None:
            result.dispatched_at = self._clock.now
            if on_moved := self._on_moved.get(number):
                on_moved(result)
        prefill = self._engines[dispatch.prefill.endpoint] if dispatch.prefill else None
        longest_prompt, _ = request.sequence_lengths(0)
        if not engine.fits_context(longest_prompt + (request.max_tokens or 1)) or (
            prefill and not prefill.fits_context(longest_prompt + 1)
        ):
            self._end(number, Outcome.INVALID)
            return
        call = VirtualCall(dispatch, request, engine, self._paused.pop(number, None))
        self._running[number] = call
        if prefill:
            call.prefill(prefill, then=partial(self._prefilled, number, call))
        else:
            call.answer(partial(self._on_tokens, number, call))

    def _pause(self, revoke: Revoke) -> None:
        """Abort a request's call and keep its output, unless it could not be continued."""
        number = revoke.request
        call = self._running.get(revoke.request)
        if not call or call.attempt != revoke.attempt:
            return
        result = self._results[number]
        if call.delivered and not result.request.can_continue:
            self._driver.handle(PauseDeclined(number))
            return
        if call.delivered > call.earlier_output:
            self._report(number, call, call.kept_on_pause)
        call.abort()
        result.pauses += 1
        self._paused[number] = self._close_call(number)
        self._driver.handle(Paused(number))

    def _prefilled(self, number: int, call: VirtualCall) -> None:
        self._driver.handle(Prefilled(number))
        call.answer(partial(self._on_tokens, number, call))

    def _on_tokens(self, number: int, call: VirtualCall, generated: int, ended: bool) -> None:
        if ended or self._results[number].request.streamed:
            self._report(number, call, generated)
        if ended:
            self._end(number, Outcome.COMPLETED)

    def _report(self, number: int, call: VirtualCall, generated: int) -> None:
        """Record that a call has `generated` this many tokens, and tell the core."""
        result = self._results[number]
        now = self._clock.now
        request = result.request
        total = call.earlier_output + generated
        if result.first_token_at is None:
            result.first_token_at = now
            result.cached_tokens = call.cached_tokens
        result.output_tokens = call.delivered = total
        self._driver.handle(Progressed(number, request.input_tokens, total))

    def _end(self, number: int, outcome: Outcome) -> None:
        result = self._results[number]
        result.outcome = outcome
        result.ended_at = self._clock.now
        self.ended += 1
        model = self._model_of(result.request)
        self._open[model] -= 1
        self._unreported.add(model)
        self._moved_at = self._clock.now
        if number in self._running:
            self._close_call(number)
        self._paused.pop(number, None)
        billed = (0, 0) if outcome is Outcome.INVALID else None
        self._driver.handle(Finished(number, billed))
        self.on_ended(result.request, self._clock.now)
        if on_moved := self._on_moved.pop(number, None):
            on_moved(result)

    def _schedule_reading(self, model: str, endpoint: str, read_at: float) -> None:
        self._reported.discard(endpoint)
        self._clock.after(self._interval(model), self._read_if_due, model, endpoint, read_at)

    def _interval(self, model: str) -> float:
        return self._models[model].flow_control.saturation_controller.policy.metrics_interval

    def _read_if_due(self, model: str, endpoint: str, read_at: float) -> None:
        """Read a busy replica's metrics unless it reports, and an idle one's only now and then."""
        replica = self._snapshots.replica(model, endpoint)
        if not replica:
            return  # it has been scaled away
        reports = endpoint in self._reported and self._interval(model) >= REPORT_INTERVAL
        idle_read_at = read_at + DEFAULT_TIMINGS.idle_metrics_interval
        due = not reports if replica.busy else self._clock.now >= idle_read_at
        if due:
            self._engines[endpoint].read_metrics(partial(self._on_reading, model, endpoint))
        else:
            self._schedule_reading(model, endpoint, read_at)

    def _on_reading(self, model: str, endpoint: str, reading: Reading) -> None:
        self._driver.handle(MetricsSeen(model, endpoint, reading))
        self._schedule_reading(model, endpoint, reading.at)

    def _on_report(self, model: str, endpoint: str, report: EngineReport) -> None:
        self._reported.add(endpoint)
        self._driver.handle(EngineReported(model, endpoint, report))
