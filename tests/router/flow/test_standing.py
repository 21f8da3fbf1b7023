"""Who is owed service, what that gets a request, and what a scheduler plugin's reports change."""

import pytest

from policies.fairness import VirtualTokenCount
from router.engine_protocol import EngineProgress, Standing
from router.flow.events import EngineReported
from router.flow.standing import SURVEY_SECONDS
from tests.router.flow.harness import MODEL, Rig, budget_rig, decoding, endpoint, ref

SHORT = {"max_output_tokens": 5}


def standing(rig, request):
    return rig.running[request].rank.standing


def flooded(**settings):
    """A rig with room to spare, in which one tenant has 40 requests running."""
    rig = Rig(slots=200, **settings)
    rig.send_many(40, "flood")
    rig.wait(SURVEY_SECONDS)
    return rig


def full(replicas="a", plugin=False, **fields):
    """A rig with the default gate, whose 8 slots a replica are all held by one tenant's streams."""
    rig = budget_rig([endpoint(name, max_sequences=8) for name in replicas])
    for name in replicas if plugin else ():
        rig.report(name)
    for _ in range(8 * len(replicas) + 4):
        decoding(rig, 100, tenant="flood", **SHORT, **fields)
    rig.wait(SURVEY_SECONDS)
    return rig


def test_a_tenant_is_light_then_owed_then_plain_as_it_takes_more():
    rig = flooded()
    standings = []
    for _ in range(30):
        standings.append(standing(rig, rig.send("other")))
        rig.wait(SURVEY_SECONDS)
    assert standings == sorted(standings, reverse=True) and set(standings) == set(Standing)
    assert standing(rig, rig.send("flood")) is Standing.PLAIN


def test_a_tenant_with_a_backlog_is_owed_but_not_light():
    rig = flooded()
    rig.set_replicas()
    first, *_ = rig.send_many(50, "other")
    rig.set_replicas("a")
    assert standing(rig, first) is Standing.OWED


def test_many_equal_tenants_are_not_light():
    rig = Rig(slots=200, weights={str(number): 1 for number in range(20)})
    for number in range(60):
        rig.send(str(number % 20))
    rig.wait(SURVEY_SECONDS)
    for request in (0, 20, 40):
        rig.finish(request)
    assert standing(rig, rig.send("0")) is Standing.PLAIN


class NoShareForGuests(VirtualTokenCount):
    def share(self, state, flow):
        return 0.0 if flow.tenant == "guest" else 7.0


@pytest.mark.parametrize(
    ("settings", "tenant", "expected"),
    [
        ({"weights": {"other": 3}}, "other", (Standing.LIGHT, 3, False)),
        (
            {"fairnessPolicy": ref("round-robin"), "weights": {"other": 3}},
            "other",
            (Standing.LIGHT, 1, False),
        ),
        ({"fairnessPolicy": ref("global-strict")}, "other", (Standing.PLAIN, 0, False)),
        (
            {"fairnessPolicy": ref(f"{__name__}:NoShareForGuests")},
            "other",
            (Standing.LIGHT, 7, False),
        ),
        (
            {"fairnessPolicy": ref(f"{__name__}:NoShareForGuests")},
            "guest",
            (Standing.PLAIN, 0, False),
        ),
        ({"preemption": False}, "other", (Standing.PLAIN, 1, True)),
    ],
)
def test_the_rank_follows_the_fairness_policy_and_the_config(settings, tenant, expected):
    rig = flooded(**settings)
    rank = rig.running[rig.send(tenant)].rank
    assert (rank.standing, rank.weight, rank.pinned) == expected
    assert rank.flow != rig.running[0].rank.flow == rig.running[1].rank.flow


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("sender", [{"tenant": "light"}, {"tenant": "flood", "priority": 1}])
def test_a_request_passes_work_that_will_yield_only_where_there_is_a_plugin(plugin, sender):
    rig = full(plugin=plugin)
    assert (rig.send(input_tokens=10, **SHORT, **sender) in rig.running) == plugin
    assert not rig.pausing


def test_the_gate_closes_again_when_the_plugin_stops():
    rig = full(plugin=True)
    rig.event(EngineReported(MODEL, "a", None))
    assert rig.send("light", input_tokens=10, **SHORT) not in rig.running


def test_light_tenants_are_packed_on_one_replica():
    rig = full("abc", plugin=True)
    light = [decoding(rig, 10, tenant=tenant, **SHORT) for tenant in "pqr"]
    assert {standing(rig, each) for each in light} == {Standing.LIGHT}
    assert len({rig.where(each) for each in light}) == 1


def test_with_no_plugin_a_floods_stream_is_paused_for_a_light_tenant():
    rig = full(resumable=True)
    light = rig.send("light", input_tokens=10, **SHORT)
    assert rig.tenants(rig.pause()) == "flood" and light in rig.running


@pytest.mark.parametrize("fields", [{"resumable": False}, {"resumable": True, "streamed": False}])
def test_nothing_is_paused_within_a_band_if_that_would_throw_an_answer_away(fields):
    rig = Rig(slots=8)
    for request in rig.send_many(8, "flood", **fields):
        if rig.arrivals[request].streamed:
            rig.progress(request)
    rig.wait(SURVEY_SECONDS)
    light = rig.send("light")
    assert rig.machine.tickets[light].request.light and not rig.pausing


CHARGED = []


class Recording(VirtualTokenCount):
    def on_tokens(self, state, flow, input_tokens, output_tokens):
        CHARGED.append(output_tokens)


def test_reported_tokens_count_once_for_the_share_and_never_as_the_clients_output():
    CHARGED.clear()
    rig = Rig(fairnessPolicy=ref(f"{__name__}:Recording"))
    rig.report("a")
    request = rig.send(input_tokens=10, streamed=False)
    assert rig.running[request].rank.unseen
    for written in (30, 30, 70):
        rig.report("a", EngineProgress(request, 10, written, True, 0, False))
    assert (sum(CHARGED), rig.replica("a").tokens) == (70, 80)
    assert rig.snapshots.request(request).output_tokens == 0
    rig.progress(request, 10, 100)
    rig.report("a", EngineProgress(request, 10, 90, True, 0, False))  # it crossed the answer
    assert (sum(CHARGED), rig.snapshots.request(request).output_tokens) == (100, 100)


def test_the_memory_that_a_report_shows_in_use_changes_what_is_admitted():
    def admitted(kv_usage):
        rig = budget_rig()
        for _ in range(4):
            decoding(rig, 1000, **SHORT)
        rig.report("a", kv_usage=kv_usage, max_sequences=64)
        return sum(decoding(rig, 1000, **SHORT) in rig.running for _ in range(20))

    mamba, plain, sliding_window = admitted(0.6), admitted(0.4), admitted(0.2)
    # With Mamba, each new sequence takes half as much again as its tokens.
    assert mamba <= plain / 2 and sliding_window >= 2 * plain > 0


@pytest.mark.parametrize(
    ("bands", "goes"), [([], True), ([{"priority": 0, "ceiling": 0.8}], False)]
)
def test_headroom_does_not_hold_back_an_owed_request_but_a_written_ceiling_does(bands, goes):
    rig = Rig(slots=8, priorityBands=bands)
    rig.finish(rig.send("urgent", priority=10))
    rig.send_many(12, "flood", input_tokens=100)
    rig.wait(SURVEY_SECONDS)
    assert len(rig.running) == 7
    assert (rig.send("light") in rig.running) is goes


def test_in_a_crowd_only_a_tenant_far_under_its_share_is_owed():
    rig = Rig(slots=400, weights={str(number): 1 for number in range(10)})
    for number in range(200):
        rig.send(str(number % 10))
    rig.set_replicas()
    waiting = rig.send_many(1, "light") + rig.send_many(5, "0")
    rig.wait(SURVEY_SECONDS)
    rig.set_replicas("a")
    standings = [standing(rig, request) for request in waiting]
    assert standings == [Standing.LIGHT, *[Standing.PLAIN] * 5]


def test_a_prompt_that_many_choices_share_is_counted_once_from_a_report():
    rig = budget_rig()
    rig.report("a")
    request = rig.send(input_tokens=100, sequences=4, streamed=False)
    rig.report("a", EngineProgress(request, 400, 4, True, 0, False))
    assert rig.replica("a").tokens == 104
