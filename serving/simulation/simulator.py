"""Puts a run together, and takes it from the first arrival to the last answer."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean

from policies.settings import suggest
from router.relay.engine_call import REPORT_TOKENS
from router.telemetry.status import describe
from serving.config.root import Config
from serving.simulation.results import Result, Run, Sample
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.virtual_fleet import VirtualFleet, choose_model, first_counts, left_out
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.workload import MAX_SPAN, Request, SimulationError, merge

DELAY = 0.001  # each way: the relay's own cost, and a hop in a data centre
COLD_START = 60.0
SAMPLE_EVERY = 0.5
MAX_SAMPLES = 2000  # for the workload's own span, so that a day's trace does not fill memory
PATIENCE = 600.0  # for requests with no TTL that no replica will ever take


def simulate(
    config: Config,
    workload: Iterable[Request],
    *,
    model: str | None = None,
    replicas: int | None = None,
    until: float = math.inf,
    delay: float = DELAY,
    cold_start: float = COLD_START,
    report_every: int = REPORT_TOKENS,
    on_progress: Callable[[int], None] = lambda ended: None,
    stop: Callable[[float, list[Result]], bool] | None = None,
) -> Run:
    """Runs until every request has ended. At `until`, or on `stop`, the rest count as cancelled.

    The core hears of an answer's first token, of every `report_every`-th after it, and of its
    last. `replicas` fixes the number of groups, in place of any autoscaling.
    """
    requests, spec = merge(workload), choose_model(config, model)
    check(config, requests, model)
    clock, counts = VirtualClock(), first_counts(spec, replicas)
    router = VirtualFrontEnd(clock, config.routing(), spec.name)
    fleet = VirtualFleet(
        clock, router, spec, counts, lambda each: VirtualEngine(clock, each, delay, report_every)
    )
    if autoscaled := spec.autoscaled and replicas is None:
        fleet.autoscale(cold_start)
    elif not fleet.size:
        raise SimulationError(f"model {spec.name!r} has no replicas, and none is ever added")
    results = [router.expect(request) for request in requests]
    every = max(SAMPLE_EVERY, math.ceil(min(until, requests[-1].arrival)) // MAX_SAMPLES)
    samples = []
    while router.ended < len(results) and clock.now < until:
        if router.stuck_for > PATIENCE + cold_start or (stop and stop(clock.now, results)):
            break
        clock.run_until(min(until, clock.now + every))
        _stop_on_fault(router, clock.now)
        samples.append(_sample(clock.now, router, fleet))
        on_progress(router.ended)
    duration = max(clock.now if each.ended_at is None else each.ended_at for each in results)
    return Run(
        results=results,
        samples=samples,
        sample_every=every,
        replicas=counts.groups,
        replica_seconds=fleet.replica_seconds(duration),
        decisions=fleet.decisions if autoscaled else None,
        duration=duration,
        engine_preemptions=sum(each.scheduler.totals.preemptions for each in fleet.engines),
        notes=tuple(left_out(spec)),
    )


def check(config: Config, requests: list[Request], model: str | None) -> None:
    objectives = config.routing().models[choose_model(config, model).name].objectives
    if not requests:
        raise SimulationError("the workload has no requests")
    if max(request.arrival for request in requests) > MAX_SPAN:
        raise SimulationError("the workload lasts over a year; check its speed")
    named = {request.objective for request in requests if request.objective is not None}
    for name in sorted(named - objectives.keys()):
        hint = suggest(name, objectives) if objectives else "the config has none"
        raise SimulationError(f"there is no objective {name!r}; {hint}")


def _stop_on_fault(router: VirtualFrontEnd, now: float) -> None:
    """Live, a built-in policy would stand in. Here its figures would pass for the user's own."""
    if faults := [f"{describe(fault)}\n{fault.trace}".rstrip() for fault in router.faults]:
        raise SimulationError(*(f"by {now:g} s, {fault}" for fault in faults))


def _sample(now: float, router: VirtualFrontEnd, fleet: VirtualFleet) -> Sample:
    (input_tokens, output_tokens), engines = router.take_service(), fleet.ready
    return Sample(
        time=now,
        queued=router.queued,
        in_flight=router.in_flight,
        engine_waiting=sum(len(engine.scheduler.waiting) for engine in engines),
        kv_usage=fmean([engine.scheduler.pool.usage for engine in engines] or [0.0]),
        replicas=fleet.size,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
