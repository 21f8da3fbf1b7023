"""The scheduler plugin: makes vLLM's own scheduler carry out each `arbiter.Plan`.

It does not schedule. Before a step it preempts, reorders the queues and lowers the token budget;
vLLM's `schedule` then does the rest. After its first exception it does nothing more, and vLLM
schedules by itself.
"""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec

import msgspec

from router.engine_protocol import RANK_HEADER, UNRANKED, EngineReport, Rank
from serving.arbiter import Arbiter, Plan
from serving.replica.cache_view import CacheView
from serving.replica.engine_view import EngineView, RequestJob

logger = logging.getLogger(__name__)

# A prompt that cannot be cut to fit a paced step gets a whole step after waiting for this many.
MAX_STALLED_STEPS = 8

# What the plugin changes in vLLM's scheduler. It checks these first, so as never to stop half-way.
HOOKS = (
    *("running", "waiting", "kv_holding_waiting", "policy", "max_num_scheduled_tokens"),
    *("current_step", "prev_step_scheduled_req_ids", "requires_kv_delivery"),
    *("_preempt_request", "_holds_kv_blocks"),
)

P = ParamSpec("P")


def _until_a_fault(
    method: Callable[Concatenate["SchedulerPlugin", P], None],
) -> Callable[Concatenate["SchedulerPlugin", P], None]:
    """Make an exception in a method turn the plugin off, where it would have killed the engine."""

    @functools.wraps(method)
    def guarded(plugin: "SchedulerPlugin", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if plugin.fault:
            return
        try:
            method(plugin, *args, **kwargs)
        except Exception as error:
            plugin.fail(error)

    return guarded


class _Step(NamedTuple):
    """A step that has been scheduled: when, and its work as `StepTimes` counts it."""

    began: float
    tokens: int
    context_tokens: int
    token_pairs: float


class SchedulerPlugin:
    """Runs an `Arbiter` for one vLLM scheduler, whose mixin tells it of each request and step."""

    _cache: CacheView  # set by `attach`

    def __init__(
        self,
        arbiter: Arbiter[RequestJob],
        publish: Callable[[EngineReport], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.fault: str | None = None
        self.jobs: dict[str, RequestJob] = {}  # by vLLM's request id
        self._arbiter = arbiter
        self._publish = publish
        self._clock = clock
        self._scheduler: Any = None
        self._plan: Plan[RequestJob] | None = None  # of the step that is being scheduled
        self._began = 0.0  # when that step did
        self._in_flight: deque[_Step] = deque()
        self._last_output_at = 0.0
        self._stalled_steps = 0

    def fail(self, error: Exception) -> None:
        """Leave vLLM to schedule by itself from now on, and say why."""
        self.fault = f"{type(error).__name__}: {error}"
        self.jobs = {}
        logger.error("Sluice's scheduler plugin is off; vLLM schedules alone", exc_info=error)
        with contextlib.suppress(Exception):  # reporting may be what failed
            self._publish(EngineReport(fault=self.fault))

    @_until_a_fault
    def attach(self, scheduler: Any) -> None:
        if missing := [name for name in HOOKS if not hasattr(scheduler, name)]:
            raise LookupError(f"this vLLM's scheduler has no {', '.join(missing)}")
        self._scheduler = scheduler
        self._cache = CacheView(scheduler)
        self._report(force=True)

    @_until_a_fault
    def added(self, request: Any) -> None:
        rank = _take_rank(request)
        if self._scheduler.requests.get(request.request_id) is not request:
            return  # it is more input for a session that is already here
        if request.pooling_params:  # a pooler keeps what it has read, and would read it twice
            rank = msgspec.structs.replace(rank, pinned=True)
        job = self.jobs[request.request_id] = RequestJob(request, rank, self._clock())
        self._arbiter.added(job)
        self._cache.started(job)

    @_until_a_fault
    def before_step(self, step: contextlib.ExitStack) -> None:
        """Set the scheduler up for the arbiter's plan. Closing `step` restores its settings."""
        self._began = self._clock()
        self._plan = None
        if self._scheduler.pause_state.name != "UNPAUSED":
            return
        engine = EngineView(self._scheduler, self.jobs)
        plan = self._plan = self._arbiter.plan(engine, self._began)
        if not plan:
            return
        _check_nobody_is_lost(plan, engine)
        if self._stalled_steps >= MAX_STALLED_STEPS:
            plan.max_tokens, plan.skipped = engine.max_step_tokens, set()
            plan.max_started = plan.max_started if plan.preempted else len(plan.waiting)
        for job in plan.preempted:
            self._preempt(job.request)
        may_start = EngineView(self._scheduler, self.jobs).within_adapter_slots(
            plan.waiting[: plan.max_started]
        )
        max_tokens = min(plan.max_tokens + self._draft_tokens(plan), engine.max_step_tokens)
        for job in plan.skipped:
            _skip_one_step(job.request, self._scheduler.current_step)
        self._scheduler.running = [job.request for job in plan.running]
        step.enter_context(_one_step(self._scheduler, plan.waiting, may_start, max_tokens))

    @_until_a_fault
    def scheduled(self, output: Any) -> None:
        """Take in what vLLM has made of the step."""
        for request_id in output.preempted_req_ids:
            if job := self.jobs.get(request_id):
                job.waiting_since = self._began
        for request_id in output.finished_req_ids:
            if (job := self.jobs.get(request_id)) and job.request.is_finished():
                self._arbiter.removed(self.jobs.pop(request_id))
                self._cache.ended(job)
        self._count_stall(output)
        if self._plan:
            self._drop_lost_drafts(output)
        if output.total_num_scheduled_tokens:
            self._in_flight.append(self._work_of(output))

    @_until_a_fault
    def stepped(self, output: Any) -> None:
        """Learn from the time that a step took, and report."""
        if output.total_num_scheduled_tokens:
            now = self._clock()
            step = self._in_flight.popleft()
            # A step that was scheduled ahead of time began only when the one before it ended.
            seconds = now - max(step.began, self._last_output_at)
            times = self._arbiter.step_times
            times.observe(step.tokens, step.context_tokens, step.token_pairs, seconds)
            self._last_output_at = now
        self._report()

    def _report(self, force: bool = False) -> None:
        engine = EngineView(self._scheduler, self.jobs)
        if report := self._arbiter.report(engine, self._clock(), force):
            self._cache.add_to(report, self._clock())
            self._publish(report)

    def _preempt(self, request: Any) -> None:
        scheduler = self._scheduler
        scheduler._preempt_request(
            request, time.monotonic(), drop_stale_output=scheduler.requires_kv_delivery
        )
        scheduler.running.remove(request)
        scheduler.prev_step_scheduled_req_ids.discard(request.request_id)

    def _draft_tokens(self, plan: Plan[RequestJob]) -> int:
        """Return the speculative tokens in a step. They would use up what the plan gives others."""
        if not self._scheduler.num_spec_tokens:
            return 0
        stepping = [job.request for job in plan.running if job not in plan.skipped]
        padding: int = self._scheduler.num_spec_tokens  # of a new request with one token to compute
        return padding + sum(len(request.spec_token_ids) for request in stepping)

    def _drop_lost_drafts(self, output: Any) -> None:
        """Drop the drafts of those that sit a step out. The V1 runner keeps one step's."""
        scheduler = self._scheduler
        is_async = scheduler.scheduler_config.async_scheduling
        if scheduler.num_spec_tokens and is_async and not scheduler.use_v2_model_runner:
            for request in scheduler.running:
                if request.request_id not in output.num_scheduled_tokens:
                    request.spec_token_ids = []

    def _count_stall(self, output: Any) -> None:
        """Count the steps in a row in which the plan has kept a prompt from moving at all."""
        plan = self._plan
        if not plan or self._stalled_steps >= MAX_STALLED_STEPS:
            self._stalled_steps = 0
        elif not (output.total_num_scheduled_tokens or self._in_flight):
            self._stalled_steps = MAX_STALLED_STEPS
        elif plan.max_tokens < self._scheduler.max_num_scheduled_tokens and any(
            self._is_indivisible(job) and job.request.request_id not in output.num_scheduled_tokens
            for job in (*plan.running, *plan.waiting[: min(plan.max_started, 1)])
            if job.length - job.computed > 1 and job not in plan.skipped
        ):
            self._stalled_steps += 1
        else:
            self._stalled_steps = 0

    def _is_indivisible(self, job: RequestJob) -> bool:
        """Return whether vLLM cannot cut a prompt just anywhere: in an image, or a Mamba block."""
        scheduler = self._scheduler
        return bool(
            job.request.has_encoder_inputs
            or scheduler.need_mamba_block_aligned_split
            or scheduler.num_prefill_lookahead > 1
            or not scheduler.scheduler_config.enable_chunked_prefill
        )

    def _work_of(self, output: Any) -> _Step:
        context_tokens, token_pairs = 0, 0.0
        for request_id, chunk in output.num_scheduled_tokens.items():
            end = self.jobs[request_id].computed
            if chunk == 1 or request_id in output.scheduled_spec_decode_tokens:
                context_tokens += end
            else:
                token_pairs += chunk * (end - chunk / 2)
        return _Step(self._began, output.total_num_scheduled_tokens, context_tokens, token_pairs)


def _take_rank(request: Any) -> Rank:
    """Take a request's rank out of its trace headers, which vLLM sends back with every token."""
    headers = dict(request.trace_headers or {})
    text = headers.pop(RANK_HEADER, "")
    request.trace_headers = headers or None
    try:
        return msgspec.json.decode(text, type=Rank)
    except msgspec.DecodeError:
        return UNRANKED


def _check_nobody_is_lost(plan: Plan[RequestJob], engine: EngineView) -> None:
    for after, before in (
        ([*plan.running, *plan.preempted], engine.running),
        (plan.waiting, [*engine.waiting, *plan.preempted]),
    ):
        if len(after) != len(before) or set(after) != set(before):
            raise ValueError("a plan does not list each request once")


def _skip_one_step(request: Any, last_step: int) -> None:
    """Make a running request sit the next step out. A pipeline may have set a longer wait."""
    request.next_decode_eligible_step = max(request.next_decode_eligible_step, last_step + 2)


@contextlib.contextmanager
def _one_step(
    scheduler: Any, waiting: list[RequestJob], may_start: list[RequestJob], max_tokens: int
) -> Iterator[None]:
    """Show a scheduler only the waiting jobs that may start, in order, and a lower token budget.

    Afterwards it has its own settings again, and queues of its own kind in the order of `waiting`.
    """
    from vllm.v1.core.sched.request_queue import SchedulingPolicy

    own_settings = scheduler.policy, scheduler.max_num_scheduled_tokens
    places = {job.request: place for place, job in enumerate(waiting)}
    shown = [job.request for job in may_start]
    hidden = places.keys() - shown
    _set_queues(scheduler, SchedulingPolicy.FCFS, shown)
    scheduler.max_num_scheduled_tokens = max_tokens
    try:
        yield
    finally:
        left = [*scheduler.kv_holding_waiting, *scheduler.waiting, *hidden]
        left.sort(key=lambda request: places.get(request, -1))  # vLLM's own victims come first
        policy, scheduler.max_num_scheduled_tokens = own_settings
        _set_queues(scheduler, policy, left)


def _set_queues(scheduler: Any, policy: Any, requests: list[Any]) -> None:
    """Replace a scheduler's waiting queues. If this raises, it has changed nothing."""
    from vllm.v1.core.sched.request_queue import create_request_queue

    holding, others = create_request_queue(policy), create_request_queue(policy)
    for request in requests:
        (holding if scheduler._holds_kv_blocks(request) else others).add_request(request)
    scheduler.policy, scheduler.kv_holding_waiting, scheduler.waiting = policy, holding, others
