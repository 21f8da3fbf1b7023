"""A tenant's keys take turns within its share, and win it nothing."""

from collections import Counter

import pytest

from policies.contracts import footprint
from policies.fairness import MAX_IDLE_TENANTS
from router.engine_protocol import Standing
from router.flow.events import EngineReported, Outcome
from router.flow.standing import SURVEY_SECONDS
from tests.router.flow.harness import MODEL, Rig, budget_rig, busy_rig, decoding, endpoint, ref

POLICIES = pytest.mark.parametrize(
    "policy",
    [
        "virtual-token-count",
        "round-robin",
        "global-strict",
        "tests.policies.own_policies:Alphabetical",
    ],
)
SIZE = {"input_tokens": 100}


def keys(rig, requests):
    return "".join(rig.arrivals[request].key or "" for request in requests)


@POLICIES
def test_a_key_passes_a_colleagues_flood(policy):
    rig = Rig(fairnessPolicy=ref(policy))
    rig.send_many(50, key="a", **SIZE)
    rig.send(key="b", **SIZE)
    assert keys(rig, rig.drain()).startswith("aba")
    assert not rig.snapshots.faults() and not rig.bands[0].flows


@POLICIES
def test_keys_that_all_flood_get_equal_tokens(policy):
    rig = busy_rig(fairnessPolicy=ref(policy))
    rig.send_many(60, key="a", input_tokens=3000)
    rig.send_many(60, key="b", input_tokens=1000)
    served = Counter(keys(rig, rig.drain())[:40])
    assert served["b"] == pytest.approx(3 * served["a"], abs=4)


@POLICIES
def test_many_keys_give_a_tenant_the_same_turns_as_one(policy):
    def turns(names):
        rig = busy_rig(fairnessPolicy=ref(policy))
        for number in range(40):
            rig.send("a", key="first" if number < 20 else names(number), **SIZE)
            rig.send("b", **SIZE)
        return [turn for turn, tenant in enumerate(rig.tenants(rig.drain())) if tenant == "a"]

    assert turns(str) == pytest.approx(turns(lambda _: "first"), abs=1)  # a tie may go either way


def test_the_ordering_policy_holds_within_a_key():
    rig = busy_rig()
    late = rig.send(key="a", ttft=9)
    rig.send(key="b")
    early = rig.send(key="a", ttft=1)
    assert [each for each in rig.drain() if each in (late, early)] == [early, late]


@pytest.mark.parametrize(
    ("capacity", "outcome"),
    [
        ({"maxRequests": 10}, Outcome.SATURATED),
        ({"maxBytes": 100}, Outcome.SATURATED),
        ({"maxRequestsPerFlow": 10}, Outcome.FLOW_LIMIT),
        ({"maxBytesPerFlow": 100}, Outcome.FLOW_LIMIT),
    ],
)
def test_a_flood_that_fills_the_queue_displaces_only_itself(capacity, outcome):
    rig = busy_rig(**capacity)
    flood = rig.send_many(10, key="a", body_bytes=10)
    rig.send_many(2, key="b", body_bytes=10)
    more = rig.send(key="a", body_bytes=10)
    assert rig.rejected == dict.fromkeys([*flood[-2:], more], outcome)


def test_a_key_is_not_shed_for_a_colleagues_backlog():
    rig = busy_rig()
    rig.send_many(50, key="a", ttft=1)
    rig.wait(20)
    assert rig.send(key="b", ttft=5, sheds_on_miss=True) not in rig.rejected


def test_a_key_passes_a_flood_that_waits_for_the_same_adapter():
    rig = Rig([endpoint("a", adapters=frozenset("x")), "b"])
    rig.send_many(30, key="a", adapter="x", **SIZE)
    rig.send(key="b", adapter="x", **SIZE)
    assert "b" in keys(rig, rig.drain())[:4]


def full(*tenants, plugin, **settings):
    """A rig whose 16 slots are held by these tenants' streams, each with more of them queued."""
    rig = budget_rig([endpoint("a", max_sequences=16)], **settings)
    if plugin:
        rig.report("a", max_sequences=16)
    for _ in range(20):
        for tenant in tenants:
            decoding(rig, 100, tenant=tenant, key="heavy", max_output_tokens=5, resumable=True)
    rig.wait(SURVEY_SECONDS)
    return rig


@POLICIES
@pytest.mark.parametrize("tenants", ["t", "rt"])
def test_a_light_key_enters_a_full_engine_whoever_has_the_turn(policy, tenants):
    rig = full(*tenants, plugin=True, fairnessPolicy=ref(policy))
    rank = rig.running[rig.send(key="light", max_output_tokens=5, **SIZE)].rank
    assert (rank.standing, rank.key_standing) == (Standing.PLAIN, Standing.LIGHT)
    colleague = next(each.rank for each in rig.running.values() if each.rank.flow == rank.flow)
    assert colleague.key != rank.key


def test_a_key_that_could_not_pass_at_once_passes_when_it_can():
    rig = full("r", "t", plugin=True, fairnessPolicy=ref("round-robin"))
    rig.event(EngineReported(MODEL, "a", None))
    light = rig.send(key="light", max_output_tokens=5, **SIZE)
    assert light not in rig.running
    rig.report("a", max_sequences=16)
    assert light in rig.running


@pytest.mark.parametrize("policy", ["virtual-token-count", "round-robin", "global-strict"])
def test_a_tenant_pays_for_what_its_light_keys_take_early(policy):
    rig = full("r", "t", plugin=True, fairnessPolicy=ref(policy))
    rig.started.clear()
    for key in "abc":
        decoding(rig, 100, key=key, max_output_tokens=5)
    assert rig.tenants(rig.started) == "ttt"
    while len(rig.started) < 12:
        rig.finish(next(iter(rig.running)))
        for request in rig.running:
            rig.progress(request, 100)
    assert rig.tenants(rig.started[:12]).count("t") == 6


@pytest.mark.slow
def test_what_is_kept_of_idle_keys_is_bounded():
    rig = Rig(slots=2)
    rig.send(key="steady")
    sizes = []
    for number in range(3 * MAX_IDLE_TENANTS):
        rig.finish(rig.send(key=f"{number:05}"))
        if not (number + 1) % MAX_IDLE_TENANTS:
            sizes.append(footprint(rig.bands[0]))
    assert sizes[-1] < 1.1 * sizes[1]


def test_without_a_plugin_a_colleagues_stream_is_paused():
    rig = full("t", plugin=False)
    light = rig.send(key="light", max_output_tokens=5, **SIZE)
    assert keys(rig, rig.pause()) == "heavy" and light in rig.running


def test_the_keys_of_a_small_tenant_are_owed_nothing():
    rig = Rig(slots=500, weights={str(number): 1 for number in range(20)})
    for number in range(200):
        rig.send(str(number % 20), key="heavy")
    rig.wait(SURVEY_SECONDS)
    assert not rig.running[rig.send("0", key="light")].rank.key_standing


def test_no_key_is_owed_while_a_lower_band_gives_way_to_all():
    rig = Rig(slots=500)
    rig.send_many(40, key="heavy")
    rig.wait(SURVEY_SECONDS)
    assert rig.running[rig.send(key="light")].rank.key_standing is Standing.LIGHT
    rig.send("batch", priority=-1)
    assert rig.running[rig.send(key="light")].rank.key_standing is Standing.PLAIN
