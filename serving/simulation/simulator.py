"""Runs a workload through the real flow core, planner and autoscaler, in simulated time.

`virtual_frontend` stands in for the Router's relay, `virtual_fleet` for the fleet, and
`virtual_engine` for vLLM. All of them run on one `virtual_clock`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from policies.settings import suggest
from router.batches.window import Window
from router.flow.core import FlowCore
from router.relay.engine_call import REPORT_TOKENS
from router.telemetry.status import describe_fault
from serving.config.root import Config
from serving.simulation.closed_loop import ClosedLoop
from serving.simulation.engine_options import not_simulated
from serving.simulation.results import Result, Run, Sample
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.virtual_fleet import VirtualFleet, choose_model, first_counts
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.virtual_job import VirtualJob
from serving.simulation.workload import MAX_SPAN, Request, SimulationError, merge

DELAY = 0.001  # seconds each way: the relay's own cost, and a hop in a data centre
COLD_START = 60.0  # seconds from asking for a replica until it is ready
SAMPLE_EVERY = 0.5
MAX_SAMPLES = 2000  # over the arrivals' span, so that a day's trace does not fill memory
STUCK_AFTER = 600.0  # ends a run whose last requests have no TTL, and no replica to take them


def simulate(
    config: Config,
    workload: Iterable[Request],
    *,
    model: str | None = None,
    replicas: int | None = None,
    gpus: int | None = None,
    until: float = math.inf,
    sessions: int | None = None,
    jobs: Sequence[Sequence[Request]] = (),
    delay: float = DELAY,
    cold_start: float = COLD_START,
    report_every: int = REPORT_TOKENS,
    on_progress: Callable[[int], None] = lambda ended: None,
    stop: Callable[[float, list[Result]], bool] | None = None,
    core: FlowCore | None = None,
) -> Run:
    """Run a workload until every request has ended, and return what happened to each.

    The run ends early at the time `until`, or once `stop` returns True, and open requests then
    count as cancelled. `replicas` fixes the number of groups, in place of any autoscaling.
    `sessions` keeps that many going at once. `on_progress` is told how many requests have ended.
    Each of `jobs` is the lines of a batch job. Give them a sheddable objective with no TTL.

    With `gpus`, all the config's models run on a pool of that many, and each request goes to its
    own `model`, or else to the one named here. Without, every request goes to that one.

    The core hears of an answer's first token, of every `report_every`-th after it, and of its last.
    To watch those events, pass a new `core` of your own.
    """
    requests = merge(workload)
    lines = [line for job in jobs for line in job]
    check_workload(config, requests + lines, model, on_pool=gpus is not None)
    specs = config.models if gpus else [choose_model(config, model)]
    requests = _with_models(requests, config, model, gpus)
    clock = VirtualClock()
    names = [spec.name for spec in specs]
    front_end = VirtualFrontEnd(core or FlowCore(), clock, config.routing(), names)
    fleet = VirtualFleet(
        clock,
        front_end,
        specs,
        lambda options, has_plugin: VirtualEngine(clock, options, has_plugin, delay, report_every),
        gpus=gpus,
        groups=replicas,
        cold_start=cold_start,
    )
    if not (gpus or fleet.autoscaled or fleet.size):
        raise SimulationError(f"model {names[0]!r} has no replicas, and none is ever added")
    results: list[Result] = []
    loop = ClosedLoop(requests, sessions, lambda each: results.append(front_end.expect(each)))
    front_end.on_ended = loop.on_ended
    window = Window()
    for job in filter(None, jobs):
        VirtualJob(_with_models(job, config, model, gpus), window, front_end, clock, results)
    span = requests[-1].arrival if requests else 0.0
    sample_every = max(SAMPLE_EVERY, math.ceil(min(until, span)) // MAX_SAMPLES)
    samples = []
    while front_end.ended < len(results) and clock.now < until:
        if front_end.stuck_for > STUCK_AFTER + cold_start or (stop and stop(clock.now, results)):
            break
        clock.run_until(min(until, clock.now + sample_every))
        _stop_on_fault(front_end, clock.now)
        samples.append(_sample(clock.now, front_end, fleet))
        on_progress(front_end.ended)
    duration = max(clock.now if each.ended_at is None else each.ended_at for each in results)
    totals = [engine.scheduler.totals for engine in fleet.engines]
    return Run(
        results=sorted(results, key=lambda result: result.request.arrival),
        samples=samples,
        sample_every=sample_every,
        replicas=sum(first_counts(spec, replicas).groups for spec in specs),
        replica_seconds=fleet.replica_seconds(duration),
        decisions=fleet.decisions if fleet.autoscaled else None,
        duration=duration,
        engine_preemptions=sum(each.preemptions for each in totals),
        recomputed_tokens=front_end.recomputed_tokens + sum(t.recomputed_tokens for t in totals),
        notes=tuple(dict.fromkeys(note for spec in specs for note in not_simulated(spec))),
        gpus=gpus,
        handovers=dict(sum((Counter(each.handover_counts) for each in fleet.models), Counter())),
        wakes=fleet.wakes,
        cold_starts=fleet.cold_starts,
    )


def _with_models(
    requests: Sequence[Request], config: Config, model: str | None, gpus: int | None
) -> list[Request]:
    """Return the requests, each naming its model if the run is on a pool of GPUs."""
    return [
        replace(each, model=choose_model(config, model).name) if gpus and not each.model else each
        for each in requests
    ]


def check_workload(
    config: Config, requests: list[Request], model: str | None, on_pool: bool = False
) -> None:
    """Raise `SimulationError` if this workload cannot be run on this config."""
    by_model = defaultdict(list)
    for request in requests:
        by_model[(on_pool and request.model) or model].append(request)
    if on_pool and None in by_model and len(config.models) > 1:
        raise SimulationError("some requests name no model; add a column model, or give --model")
    chosen = {name: choose_model(config, name) for name in by_model}
    if not requests:
        raise SimulationError("the workload has no requests")
    if max(request.arrival for request in requests) > MAX_SPAN:
        raise SimulationError("the workload lasts over a year; check its speed")
    routing = config.routing()
    for name, own in by_model.items():
        routed = routing.models[chosen[name].name]
        _check_names("objective", {request.objective for request in own}, routed.objectives)
        _check_names("adapter", {request.adapter for request in own}, routed.adapters)


def _check_names(kind: str, named: set[str | None], known: Collection[str]) -> None:
    for name in sorted(name for name in named if name is not None and name not in known):
        hint = suggest(name, known) if known else "the config has none"
        raise SimulationError(f"there is no {kind} {name!r}; {hint}")


def _stop_on_fault(front_end: VirtualFrontEnd, now: float) -> None:
    """Raise `SimulationError` if a user's policy has failed.

    A live Router would use a built-in policy instead. Here, that one's figures would pass for the
    user's own.
    """
    if faults := [f"{describe_fault(fault)}\n{fault.trace}".rstrip() for fault in front_end.faults]:
        raise SimulationError(*(f"by {now:g} s, {fault}" for fault in faults))


def _sample(now: float, front_end: VirtualFrontEnd, fleet: VirtualFleet) -> Sample:
    input_tokens, output_tokens = front_end.take_service()
    engines = fleet.ready
    return Sample(
        time=now,
        queued=front_end.queued,
        in_flight=front_end.in_flight,
        engine_waiting=sum(len(engine.scheduler.waiting) for engine in engines),
        kv_usage=fmean([engine.scheduler.pool.usage for engine in engines] or [0.0]),
        replicas=fleet.size,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
