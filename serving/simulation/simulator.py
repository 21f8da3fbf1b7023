"""Puts a run together, and takes it from the first arrival to the last answer."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean

from policies.settings import suggest
from serving.config.root import Config
from serving.simulation.clock import Clock
from serving.simulation.engine import Engine
from serving.simulation.errors import SimulationError
from serving.simulation.fleet import choose_model, engines_of, left_out, replica_count
from serving.simulation.results import Run, Sample
from serving.simulation.router import Router
from serving.simulation.workload import MAX_SPAN, Request, merge

DELAY = 0.001  # each way: the relay's own cost, and a hop in a data centre
REPORT_EVERY = 8
SAMPLE_EVERY = 0.5
MAX_SAMPLES = 2000  # for the workload's own span, so that a day's trace does not fill memory
PATIENCE = 600.0  # for a policy that holds requests with no TTL while every engine is idle


def simulate(
    config: Config,
    workload: Iterable[Request],
    *,
    model: str | None = None,
    replicas: int | None = None,
    until: float = math.inf,
    delay: float = DELAY,
    report_every: int = REPORT_EVERY,
    on_progress: Callable[[int], None] = lambda ended: None,
) -> Run:
    """Runs until every request has ended, or up to `until`, when the rest count as cancelled.

    The core hears of an answer's first token, of every `report_every`-th after it, and of its
    last. With 1 it hears of each, as it does live, and the run is slower.
    """
    requests, spec = merge(workload), choose_model(config, model)
    check(config, requests, model)
    replicas = replica_count(spec) if replicas is None else replicas
    clock = Clock()
    engines = {
        endpoint: Engine(clock, options, delay, report_every)
        for endpoint, options in engines_of(spec, replicas)
    }
    if not engines:
        raise SimulationError(f"model {spec.name!r} has no replicas, and none is ever added")
    router = Router(clock, config.routing(), spec.name, engines)
    results = [router.expect(request) for request in requests]
    every = max(SAMPLE_EVERY, math.ceil(min(until, requests[-1].arrival)) // MAX_SAMPLES)
    samples = []
    while router.ended < len(results) and clock.now < until and router.stuck_for < PATIENCE:
        clock.run_until(min(until, clock.now + every))
        samples.append(_sample(clock.now, router, list(engines.values())))
        on_progress(router.ended)
    return Run(
        results=results,
        samples=samples,
        sample_every=every,
        replicas=replicas,
        duration=max(clock.now if each.ended_at is None else each.ended_at for each in results),
        engine_preemptions=sum(each.scheduler.totals.preemptions for each in engines.values()),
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


def _sample(now: float, router: Router, engines: list[Engine]) -> Sample:
    input_tokens, output_tokens = router.take_service()
    return Sample(
        time=now,
        queued=router.queued,
        in_flight=router.in_flight,
        engine_waiting=sum(len(engine.scheduler.waiting) for engine in engines),
        kv_usage=fmean(engine.scheduler.pool.usage for engine in engines),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
