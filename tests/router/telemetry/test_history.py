"""The history counts every token once, and stays bounded in flows and in time."""

from router.flow.events import Configured, Outcome
from router.telemetry.flow_stats import MAX_FLOWS_SHOWN
from router.telemetry.history import MAX_FLOWS_COUNTED
from router.timings import DEFAULT_TIMINGS
from tests.router.telemetry.sampling import STEP, SampledRig, tenants


def test_a_stream_counts_while_it_runs_and_no_token_counts_twice():
    rig = SampledRig()
    stream = rig.send("a", input_tokens=100)
    rig.next_overview()
    for written in (20, 50):
        rig.progress(stream, 100, written)
        rig.next_overview()
    rig.end("a", stream, ttft=0.1, input_tokens=100, output_tokens=60)
    points = rig.next_overview()["history"]
    assert [dict(point["tokens"])["a"] * STEP for point in points] == [0, 120, 30, 10]


def test_a_flood_of_tenant_names_stays_bounded_adds_up_and_hides_no_listed_tenant():
    rig = SampledRig(weights={"listed": 1})
    for step in range(DEFAULT_TIMINGS.history_recent):
        for name in range(2 * MAX_FLOWS_COUNTED):
            for _ in range(2):
                rig.end(f"{step}-{name}", outcome=Outcome.SATURATED)
        rig.end("listed", outcome=Outcome.SATURATED)
        assert len(rig.history.models["chat"].unsampled) <= MAX_FLOWS_COUNTED + 2
        model = rig.next_overview()

    assert len(tenants(model)) == MAX_FLOWS_SHOWN + 1  # one entry sums all the others
    assert tenants(model)["listed"]["refused"] == DEFAULT_TIMINGS.history_recent
    assert model["refused"] == DEFAULT_TIMINGS.history_recent * (4 * MAX_FLOWS_COUNTED + 1)


def test_preemptions_and_paced_steps_are_shown_for_as_long_as_the_window_lasts():
    rig = SampledRig()
    for _ in range(2):
        rig.plugin_totals.preemptions += 3
        rig.plugin_totals.paced_steps += 10 * STEP
        model = rig.next_overview()
    assert (model["enginePreemptions"], model["pacedStepsPerSecond"]) == (6, 10)
    for _ in range(DEFAULT_TIMINGS.history_recent):
        model = rig.next_overview()
    assert (model["enginePreemptions"], model["pacedStepsPerSecond"]) == (0, 0)


def test_old_samples_and_removed_models_are_forgotten():
    rig = SampledRig()
    rig.end("once", ttft=1)
    for _ in range(DEFAULT_TIMINGS.history_points + 1):
        model = rig.next_overview()
    assert (model["bands"], len(model["history"])) == ([], DEFAULT_TIMINGS.history_points)
    rig.event(Configured({}, {}))
    rig.history.sample(rig.now + STEP)
    assert not rig.history.models
