"""The overview's headline and shares, and the cause that it gives for each kind of wait."""

from types import SimpleNamespace

import pytest

from policies import Reading, SaturationController
from router.flow.config import TenantLimits
from router.flow.events import LimitsChanged, Outcome
from router.telemetry.history import History
from router.telemetry.overview import overview
from tests.router.flow.harness import MODEL, Rig, budget_rig, decoding, endpoint, ref
from tests.router.flow.test_residency import crowded
from tests.router.rig import config
from tests.router.telemetry.sampling import SampledRig, tenants


def test_the_headline_says_who_waits_why_and_for_how_long():
    rig = SampledRig()
    assert rig.next_overview()["headline"] == "Nobody is waiting."
    rig.send_many(4, "flood")
    rig.wait(1)
    rig.send("light")
    rig.end("flood", outcome=Outcome.FLOW_LIMIT)
    rig.end("flood", outcome=Outcome.CANCELLED)
    model = rig.next_overview()

    assert model["headline"] == "4 requests waiting: every slot is taken."
    assert model["detail"] == "Who waits: flood (3), light (1)."
    shown = {n: (t["queued"], t["inFlight"], t["longestWait"]) for n, t in tenants(model).items()}
    assert shown == {"flood": (3, 1, 3), "light": (1, 0, 2)}
    assert [(r["reason"], r["count"]) for r in model["refusals"]] == [("rejected-flow-limit", 1)]


def test_under_a_ceiling_the_headline_names_what_is_scarce():
    rig = SampledRig(slots=2, priorityBands=[{"priority": 0, "ceiling": 0.5}])
    rig.send_many(2)
    said = "1 request waiting: Slots at 50%, and the rest is kept for a higher band."
    assert rig.next_overview()["headline"] == said


def test_shares_are_priced_as_the_fairness_policy_prices_them():
    rig = SampledRig(weights={"reader": 3, "idle": 50})
    rig.end("reader", ttft=0.1, input_tokens=200)
    rig.end("writer", ttft=0.1, output_tokens=100)
    shown = {
        name: (each["share"], each["due"]) for name, each in tenants(rig.next_overview()).items()
    }
    assert shown == {"reader": (0.5, 0.75), "writer": (0.5, 0.25)}


# Each cause of waiting, brought about on the real core.


def overview_now(rig):
    """Return the overview of the core as it is, with no time passing in which that could change."""
    history = History(rig.core.snapshots, {}, clock=SimpleNamespace(now=rig.now - 1))
    history.sample(rig.now)
    return overview(history, config(), 0)


def cause(rig, request):
    """Return what the overview says that a waiting request's flow waits for."""
    assert request not in rig.running
    arrival = rig.arrivals[request]
    shown = overview_now(rig)
    (band,) = (b for b in shown["models"][MODEL]["bands"] if b["priority"] == arrival.priority)
    (flow,) = (tenant for tenant in band["tenants"] if tenant["name"] == arrival.tenant)
    assert flow["cause"] in shown["labels"]
    return flow["cause"]


@pytest.mark.parametrize(
    "gate",
    [ref("token-budget"), ref("concurrency-limit"), ref("static-threshold", maxConcurrency=2)],
    ids=lambda gate: gate["pluginRef"],
)
def test_every_built_in_gate_blames_slots_when_they_are_all_taken(gate):
    rig = Rig([endpoint("a", max_sequences=2)], saturationController=gate)
    requests = [decoding(rig, 10) for _ in range(3)]
    assert cause(rig, requests[-1]) == "slots"
    (model,) = rig.core.snapshots.models(rig.now)
    pressures = overview_now(rig)["models"][MODEL]["pressures"]
    assert max(pressures.values()) == model.saturation == 1


def test_memory_is_blamed_for_a_large_request_though_the_slots_are_fuller():
    rig = budget_rig([endpoint("a", max_sequences=4)])
    for _ in range(3):
        decoding(rig, 1000, max_output_tokens=2)
    large = rig.send(input_tokens=8000, max_output_tokens=2)
    shown = overview_now(rig)["models"][MODEL]["pressures"]
    assert shown["kv-memory"] < shown["slots"] < 1
    assert cause(rig, large) == "kv-memory"


def test_a_session_that_waits_for_its_turn_is_shown_beside_those_that_are_held():
    rig, _, displaced = crowded()
    assert cause(rig, displaced.send()) == "session-turn"
    sessions = overview_now(rig)["models"][MODEL]["sessions"]
    assert (sessions["held"], sessions["waiting"]) == (3, 1)


def test_cache_hits_are_a_share_of_the_input_of_answers():
    rig = SampledRig()
    assert rig.next_overview()["cacheHits"] is None
    rig.end("agent", ttft=0.1, input_tokens=300, cached_tokens=300)
    rig.next_overview()
    rig.end("chat", ttft=0.1, input_tokens=100)
    rig.end("refused", outcome=Outcome.FLOW_LIMIT, input_tokens=1000)
    assert rig.next_overview()["cacheHits"] == 0.75


def test_prefill_is_blamed_when_many_prompts_are_unread():
    rig = budget_rig(kv=10**6)
    assert cause(rig, rig.send_many(20, input_tokens=900)[-1]) == "prefill"


def test_the_token_gap_is_blamed_when_tokens_come_too_slowly():
    rig = budget_rig(parameters={"targetTimeBetweenTokens": "10ms"})
    slow = decoding(rig, 10)
    for written in range(2, 40):
        rig.wait(1)
        rig.progress(slow, 10, written)
    assert cause(rig, rig.send(input_tokens=10)) == "token-gap"


@pytest.mark.parametrize(
    ("waiting", "kv", "expected"), [(9, 0.1, "engine-queue"), (0, 0.9, "kv-memory")]
)
def test_static_thresholds_blame_the_engine_metric_that_is_too_high(waiting, kv, expected):
    rig = Rig(saturationController=ref("static-threshold"))
    rig.read("a", Reading(0, waiting, kv))
    assert cause(rig, rig.send()) == expected


def test_a_ceiling_is_blamed_until_the_replica_is_really_full():
    rig = Rig(slots=2, priorityBands=[{"priority": 0, "ceiling": 0.5}])
    low = rig.send_many(2)[-1]
    assert cause(rig, low) == "ceiling"
    rig.send(priority=5)
    assert cause(rig, low) == "slots"
    high = rig.send(priority=5)
    assert (cause(rig, high), cause(rig, low)) == ("slots", "higher-band")


def test_no_replica_is_the_cause_if_none_is_ready_or_none_has_the_adapter():
    rig = Rig(replicas=())
    low = rig.send()
    rig.send(priority=5)
    assert cause(rig, low) == "no-replica"
    rig = Rig()
    assert cause(rig, rig.send(adapter="missing")) == "no-replica"


def test_a_tenants_own_limit_is_blamed_only_for_that_tenant():
    rig = Rig(slots=2)
    rig.event(LimitsChanged({"a": TenantLimits.model_validate({"concurrency": 1})}))
    limited = rig.send_many(2, "a")[-1]
    other = rig.send_many(2, "b")[-1]
    assert (cause(rig, limited), cause(rig, other)) == ("tenant-limit", "slots")


class Closed(SaturationController):
    def should_dispatch(self, state, request, replicas, now):
        return []


def test_saturation_is_blamed_if_the_gate_names_no_pressure():
    rig = Rig(saturationController=ref(f"{__name__}:Closed"))
    assert cause(rig, rig.send()) == "saturation"


class OutOfPower(Closed):
    def pressures(self, *_):
        return {"power": 1.0}


def test_a_gates_own_pressure_is_shown_by_its_name():
    rig = SampledRig(saturationController=ref(f"{__name__}:OutOfPower"))
    rig.send()
    assert rig.next_overview()["headline"] == "1 request waiting: the replicas are full (power)."


def test_a_team_is_shown_its_own_row_however_many_are_busier():
    busy = [f"busy-{number}" for number in range(30)]
    rig = SampledRig(weights=dict.fromkeys([*busy, "quiet"], 1.0))
    for tenant in busy:
        rig.send_many(3, tenant)
    rig.send("quiet")
    assert "quiet" not in tenants(rig.next_overview())
    own = overview(rig.history, rig.config, 0, "quiet")
    assert {name: row["queued"] for name, row in tenants(own["models"][MODEL]).items()} == {
        "quiet": 1
    }
    assert "busy" not in str(own)
