"""Each way of being kept waiting, brought about on the real core, is told by its own name."""

import pytest

from policies import Reading, SaturationController
from router.flow.config import TenantLimits
from router.flow.events import (
    LimitsChanged,
)
from router.telemetry.history import WORDS, _cause_of_wait, sentence
from tests.router.flow.harness import Rig, budget_rig, decoding, endpoint, ref


def cause(rig, request):
    assert request not in rig.running
    found = _cause_of_wait(
        rig.core.snapshots.request(request), rig.core.snapshots.congestion("chat", rig.now)
    )
    assert found in WORDS
    return found


@pytest.mark.parametrize(
    "gate",
    [ref("token-budget"), ref("concurrency-limit"), ref("static-threshold", maxConcurrency=2)],
    ids=lambda gate: gate["pluginRef"],
)
def test_slots(gate):
    rig = Rig([endpoint("a", max_sequences=2)], saturationController=gate)
    requests = [decoding(rig, 10) for _ in range(3)]
    assert cause(rig, requests[-1]) == "slots"
    assert (
        max(rig.core.snapshots.congestion("chat", 0).pressures.values())
        == rig.model.pool.saturation(0)
        == 1
    )


def test_memory_is_blamed_for_a_large_request_though_the_slots_are_fuller():
    rig = budget_rig([endpoint("a", max_sequences=4)])
    for _ in range(3):
        decoding(rig, 1000, max_output_tokens=2)
    large = rig.send(input_tokens=8000, max_output_tokens=2)
    shown = rig.core.snapshots.congestion("chat", rig.now).pressures
    assert shown["kv-memory"] < shown["slots"] < 1
    assert cause(rig, large) == "kv-memory"


def test_prefill():
    rig = budget_rig(kv=10**6)
    assert cause(rig, rig.send_many(20, input_tokens=900)[-1]) == "prefill"


def test_the_gap_between_tokens():
    rig = budget_rig(parameters={"targetTimeBetweenTokens": "10ms"})
    slow = decoding(rig, 10)
    for written in range(2, 40):
        rig.wait(1)
        rig.progress(slow, 10, written)
    assert cause(rig, rig.send(input_tokens=10)) == "token-gap"


@pytest.mark.parametrize(
    ("waiting", "kv", "expected"), [(9, 0.1, "engine-queue"), (0, 0.9, "kv-memory")]
)
def test_an_engines_own_figures(waiting, kv, expected):
    rig = Rig(saturationController=ref("static-threshold"))
    rig.read("a", Reading(0, waiting, kv))
    assert cause(rig, rig.send()) == expected


def test_a_ceiling_until_the_replica_is_really_full():
    rig = Rig(slots=2, priorityBands=[{"priority": 0, "ceiling": 0.5}])
    low = rig.send_many(2)[-1]
    assert cause(rig, low) == "ceiling"
    rig.send(priority=5)
    assert cause(rig, low) == "slots"
    high = rig.send(priority=5)
    assert (cause(rig, high), cause(rig, low)) == ("slots", "higher-band")


def test_no_replica_at_all_or_none_with_the_adapter():
    rig = Rig(replicas=())
    low, _ = rig.send(), rig.send(priority=5)
    assert cause(rig, low) == "no-replica"
    rig = Rig()
    assert cause(rig, rig.send(adapter="missing")) == "no-replica"


def test_a_tenants_own_limit():
    rig = Rig(slots=2)
    rig.event(LimitsChanged({"a": TenantLimits.model_validate({"concurrency": 1})}))
    limited, other = rig.send_many(2, "a")[-1], rig.send_many(2, "b")[-1]
    assert (cause(rig, limited), cause(rig, other)) == ("tenant-limit", "slots")


class Closed(SaturationController):
    def should_dispatch(self, state, request, replicas, now):
        return []


def test_a_gate_that_names_no_pressure_and_one_that_names_its_own():
    rig = Rig(saturationController=ref(f"{__name__}:Closed"))
    assert cause(rig, rig.send()) == "saturation"
    assert "power" in sentence("power")
