import itertools
from dataclasses import replace

import pytest

from policies import SaturationController
from router.flow.core import FlowCore
from router.flow.events import Arrival, MetricsSeen, Outcome, Progressed
from serving.config.file import parse_args
from serving.simulated.scheduler import FRONT_END_MS, step_ms
from serving.simulation import (
    Request,
    SimulationError,
    assign,
    by_tenant,
    evenly,
    merge,
    percentile,
    poisson,
    simulate,
    summarise,
)
from serving.simulation.experiments import SizingTarget, fewest_replicas
from tests.policies.unruly import unruly
from tests.serving.simulation.configs import NO_GATE, config, limit

BANDS = [{"name": "high", "priority": 10}, {"name": "low", "priority": -10, "ttl": "none"}]
SPLIT = {"roles": [{"name": name, "engine": "simulated"} for name in ("prefill", "decode")]}


class Never(SaturationController):
    def should_dispatch(self, state, request, replicas, now):
        return []


class RecordingCore(FlowCore):
    """A core that keeps the events of one kind, and the time of each."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.events = []
        self.times = []

    def handle(self, event, now):
        if isinstance(event, self.kind):
            self.events.append(event)
            self.times.append(now)
        return super().handle(event, now)


def busy_mix(seed):
    batch = poisson(20, 4, [(900, 300), (200, 500)], tenant="batch", objective="low", seed=seed)
    chat = poisson(15, 3, [(700, 40)], tenant="chat", objective="high", start=1, prefix_ids=(1,))
    varied = [replace(r, streamed=i % 5 > 0, resumable=i % 7 > 0) for i, r in enumerate(batch)]
    return merge(varied, chat)


def test_a_run_is_the_same_every_time():
    setup = config(replicas=2, engine={"num-gpu-blocks-override": 800}, objectives=BANDS)
    assert simulate(setup, busy_mix(1)) == simulate(setup, busy_mix(1))
    assert simulate(setup, busy_mix(1)) != simulate(setup, busy_mix(2))


@pytest.mark.parametrize("model", [{}, SPLIT], ids=["whole", "split"])
def test_every_token_is_served_once_through_pauses(model):
    run = simulate(config(limit(6), replicas=2, model=model, objectives=BANDS), busy_mix(1))
    total = summarise(run.results)
    assert total.pauses > 0
    assert total.completed == total.requests
    assert all(each.output_tokens == each.request.output_tokens for each in run.results)
    assert sum(run.service().values()) == total.input_tokens + 2 * total.output_tokens
    last = run.samples[-1]
    assert (last.queued, last.in_flight, last.kv_usage) == (0, 0, 0)


def test_a_paused_answer_goes_on_from_where_it_was():
    core = RecordingCore(Progressed)
    low, high = Request(0, 1000, 200, objective="low"), Request(1, 100, 10, objective="high")
    alone = simulate(config(limit(1), objectives=BANDS), [low]).results[0]
    paused, urgent = simulate(config(limit(1), objectives=BANDS), [low, high], core=core).results
    assert (paused.pauses, paused.ttft) == (1, alone.ttft)
    assert urgent.ttft < 0.05
    assert paused.latency == pytest.approx(alone.latency + urgent.latency, abs=0.03)
    totals = [(e.input_tokens, e.output_tokens) for e in core.events if e.request == 0]
    assert totals == sorted(totals)
    assert (totals[0], totals[-1]) == ((1000, 1), (1000, 200))


@pytest.mark.parametrize(("delay", "speed"), [(0, 1), (0.05, 1), (0.05, 0.25)])
def test_the_delay_is_paid_both_ways_and_does_not_scale(delay, speed):
    run = simulate(config(engine={"speed": speed}), [Request(3, 100, 1)], delay=delay)
    in_engine = (FRONT_END_MS + step_ms(100, 0, 100 * 50)) / 1000 / speed
    assert run.results[0].ttft == pytest.approx(in_engine + 2 * delay)


def test_the_core_is_told_the_clients_limit_and_not_the_length():
    core = RecordingCore(Arrival)
    run = simulate(config(), [Request(0, 10, 50), Request(1, 10, 50, max_tokens=20)], core=core)
    assert [arrival.max_output_tokens for arrival in core.events] == [None, 20]
    assert [each.output_tokens for each in run.results] == [50, 20]


@pytest.mark.parametrize(
    ("every", "streamed", "expected"),
    [(8, True, [1, 9, 12]), (1, True, list(range(1, 13))), (1, False, [12])],
)
def test_what_the_core_hears_of_an_answer(every, streamed, expected):
    core = RecordingCore(Progressed)
    simulate(config(), [Request(0, 10, 12, streamed=streamed)], report_every=every, core=core)
    assert [event.output_tokens for event in core.events] == expected


def test_metrics_are_read_at_the_gates_interval_only_while_busy():
    core = RecordingCore(MetricsSeen)
    workload = [Request(0, 10, 200), Request(9, 10, 1)]
    simulate(config({"pluginRef": "static-threshold"}), workload, delay=0, core=core)
    gaps = [(later, later - time) for time, later in itertools.pairwise(core.times)]
    assert {round(gap, 2) for time, gap in gaps if time < 1.3} == {0.05}
    assert {round(gap) for time, gap in gaps if 2 < time < 9} == {1}


def test_a_gate_protects_a_light_tenant_where_none_does_not():
    flood = poisson(80, 5, [(1000, 50)], tenant="flood")
    workload = merge(flood, evenly(4, 5, [(300, 20)], tenant="light"))
    model = {"roles": [{"engine": "simulated", "schedulerPlugin": False}]}
    setups = (config(gate, model=model) for gate in (None, NO_GATE))
    gated, ungated = (by_tenant(simulate(setup, workload).results) for setup in setups)
    assert summarise(gated["light"]).ttft_p99 < summarise(ungated["light"]).ttft_p99 / 5


def test_an_unstreamed_answer_counts_as_it_is_written():
    streamed, unstreamed = (
        simulate(config(), [Request(0, 30_000, 1000, streamed=each)], until=3)
        for each in (True, False)
    )
    assert unstreamed.results[0].first_token_at is None
    assert unstreamed.service() == streamed.service()
    assert 0 < unstreamed.samples[0].input_tokens.total() < 30_000


@pytest.mark.parametrize("has_plugin", [True, False], ids=["in the engine", "by the router"])
def test_tokens_computed_twice_are_counted_apart(has_plugin):
    role = {"engine": "simulated", "schedulerPlugin": has_plugin}
    role["engineArgs"] = {"max-num-seqs": 1, "enable-prefix-caching": False}
    setup = config(model={"roles": [role]}, objectives=BANDS)
    low = Request(0, 1000, 200, objective="low", resumable=not has_plugin)
    run = simulate(setup, [low, Request(1, 100, 10, objective="high")])
    assert (run.engine_preemptions, run.results[0].pauses) == ((1, 0) if has_plugin else (0, 1))
    assert sum(sample.tokens for sample in run.samples) == 1310
    assert run.recomputed_tokens == pytest.approx(1000 + 135, abs=10)  # a second's output
    assert run.recomputed_share == run.recomputed_tokens / 1310


def test_a_reasoning_flood_slows_only_its_sender():
    flood = evenly(20, 4, [(100, 1500)], tenant="flood", resumable=False)
    workload = merge(flood, evenly(2, 4, [(300, 20)], tenant="light", start=2))
    waits = []
    for gate, has_plugin in ((None, True), (NO_GATE, False)):
        role = {"engine": "simulated", "schedulerPlugin": has_plugin}
        role["engineArgs"] = {"num-gpu-blocks-override": 400}
        run = simulate(config(gate, model={"roles": [role]}), workload, until=7)
        light = by_tenant(run.results)["light"]
        waits.append(max((each.first_token_at or 7) - each.request.arrival for each in light))
    assert waits[0] < 0.25 < 2 < waits[1]


@pytest.mark.parametrize("model", [{}, SPLIT], ids=["whole", "split"])
def test_a_list_of_prompts_is_one_request_of_several_sequences(model):
    core = RecordingCore(Arrival)
    setup = config(engine={"max-model-len": 200}, model=model)
    run = simulate(setup, [Request(0, 1003, 207, sequences=10)], core=core)
    [arrival], [result] = core.events, run.results
    assert (arrival.input_tokens, arrival.sequences, arrival.resumable) == (1003, 10, False)
    assert (result.outcome, result.output_tokens) == (Outcome.COMPLETED, 207)
    assert result.latency < 0.3  # side by side
    assert run.service() == {"default": 1003 + 2 * 207}
    assert run.samples[-1].kv_usage == 0


def test_a_list_of_prompts_does_not_hold_up_a_light_tenant():
    prompts = Request(0, 200 * 50, 200 * 100, "flood", sequences=200)
    workload = [prompts, Request(0.5, 100, 10, "light")]
    _, light = simulate(config(engine={"max-num-seqs": 8}), workload, until=2).results
    assert light.completed
    assert light.ttft < 0.25


@pytest.mark.parametrize(("engine", "together"), [({}, True), ({"max-loras": 1}, False)])
def test_two_adapters_run_together_if_each_has_a_slot(engine, together):
    adapters = [{"name": name, "source": f"/adapters/{name}"} for name in "ab"]
    workload = [Request(0, 100, 100, adapter="a"), Request(0.1, 100, 100, adapter="b")]
    first, second = simulate(config(engine=engine, model={"adapters": adapters}), workload).results
    assert first.completed and second.completed
    assert (second.first_token_at < first.ended_at) == together


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [0, 2, 1])])
def test_an_engine_with_no_plugin_follows_its_own_scheduling_policy(policy, order):
    role = {"engine": "simulated", "schedulerPlugin": False}
    role["engineArgs"] = {"max-num-seqs": 1, "scheduling-policy": policy}
    setup = config(NO_GATE, model={"roles": [role]}, objectives=BANDS, preemption=False)
    bands = ("low", "low", "high")
    workload = [Request(0.1 * n, 10, 100, objective=band) for n, band in enumerate(bands)]
    results = simulate(setup, workload).results
    assert sorted(range(3), key=lambda index: results[index].first_token_at) == order


def test_weights_set_the_shares_of_service():
    burst = [Request(0, 100, 20)] * 400
    workload = merge(assign(burst, tenant="a"), assign(burst, tenant="b"))
    service = simulate(config(limit(8), tenants=[{"name": "b", "weight": 3}]), workload).service(
        1, 8
    )
    assert service["b"] / service["a"] == pytest.approx(3, rel=0.1)


def test_only_equal_leading_ids_hit_the_cache():
    prefixes = [(1, 2, 3), (1, 2, 4), (5, 2, 3), ()]
    workload = [Request(time, 1536, 1, prefix_ids=ids) for time, ids in enumerate(prefixes)]
    assert [each.cached_tokens for each in simulate(config(), workload).results] == [0, 1024, 0, 0]


def test_the_default_picker_sees_prefixes():
    prefixes = [(0,), (1,), (2,), (2,), (1,), (0,)]
    workload = [Request(time, 600, 1, prefix_ids=ids) for time, ids in enumerate(prefixes)]
    run = simulate(config(replicas=4), workload)
    assert [each.cached_tokens for each in run.results] == [0, 0, 0, 512, 512, 512]


def test_rejections_come_when_they_are_due():
    objectives = [{"name": "ttl", "ttl": "2s"}, {"name": "shed", "ttft": "1s", "onMiss": "shed"}]
    waiting = [Request(0.5, 10, 10, objective=each["name"]) for each in objectives]
    run = simulate(config(limit(1), objectives=objectives), [Request(0, 10, 1000), *waiting])
    _, expired, shed = run.results
    assert (expired.outcome, expired.latency) == (Outcome.TTL_EXPIRED, 2)
    assert shed.outcome is Outcome.SHED
    assert shed.latency <= 1
    assert shed.retry_after > 0


def test_the_context_length_refuses_or_cuts_as_the_engine_would():
    workload = [Request(0, 100, 1), Request(0, 90, 5, max_tokens=20), Request(0, 90, 50)]
    results = simulate(config(engine={"max-model-len": 100}), workload).results
    assert [each.outcome for each in results] == [Outcome.INVALID] * 2 + [Outcome.COMPLETED]
    assert results[2].output_tokens == 10


def test_a_run_can_be_cut_short():
    run = simulate(config(), [Request(0, 10, 10), Request(0, 10, 1000)], until=1.2)
    assert [each.outcome for each in run.results] == [Outcome.COMPLETED, Outcome.CANCELLED]
    assert run.duration == 1.2


def test_a_gate_that_never_opens_stops_the_run_by_name():
    setup = config({"pluginRef": f"{__name__}:Never"}, objectives=BANDS)
    with pytest.raises(SimulationError, match="Never failed in should_dispatch"):
        simulate(setup, [Request(0, 10, 10, objective="low")])


def test_a_policy_that_raises_stops_the_run_with_its_traceback():
    setup = config(**unruly("Picker", "pick", "raises"))
    with pytest.raises(SimulationError, match=r"(?s)Picker failed in pick.*unruly\.py.*KeyError"):
        simulate(setup, [Request(0, 10, 10)])


def test_what_cannot_be_simulated_is_noted():
    role = {"engineArgs": {"max-num-seqs": 1, "max-model-len": "auto", "dtype": "half"}}
    model = {"name": "m", "model": "org/m", "roles": [role], "drainTimeout": 5}
    run = simulate(parse_args({"models": [model]}), [Request(0, 10, 100)] * 2)
    assert run.results[1].first_token_at > run.results[0].ended_at
    assert run.notes == (
        "each engine is taken to be Llama-3.1-8B on one H100",
        "not simulated: drainTimeout, engineArgs.max-model-len, engineArgs.dtype",
    )


def test_each_endpoint_is_an_engine():
    model = {"name": "m", "endpoints": ["http://127.0.0.1:1", "http://127.0.0.1:2"]}
    run = simulate(parse_args({"models": [model]}), [Request(0, 10, 10)] * 4)
    assert len({each.replica for each in run.results}) == 2


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ([], {}, "no requests"),
        ([Request(0, 1, 1, objective="hihg")], {}, "did you mean 'high'"),
        ([Request(0, 1, 1, adapter="sql")], {}, "no adapter 'sql'"),
        ([Request(0, 1, 1)], {"model": "chta"}, "did you mean 'chat'"),
        ([Request(0, 1, 1)], {"replicas": 0}, "no replicas"),
    ],
)
def test_mistakes_are_named(workload, options, message):
    with pytest.raises(SimulationError, match=message):
        simulate(config(objectives=BANDS), workload, **options)


@pytest.mark.parametrize(("most", "fewest"), [(64, 5), (5, 5), (4, None)])
def test_the_fewest_replicas(most, fewest):
    def run_with(replicas):
        return simulate(config(limit(1)), [Request(0, 10, 100)] * 5, replicas=replicas)

    sizing = fewest_replicas(run_with, SizingTarget(ttft=0.1), most)
    assert (sizing.fewest, sizing.run.replicas, sizing.reached[4]) == (fewest, fewest or most, 80)


def test_a_percentile_is_one_of_the_values():
    assert [percentile(range(1, 201), percent) for percent in (0, 50, 99, 100)] == [
        1,
        100,
        198,
        200,
    ]
