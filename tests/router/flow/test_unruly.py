"""Whatever a user's policy does, it is named, traffic flows and the books stay right."""

import math
import pickle
import sys
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant
from pydantic import PrivateAttr, ValidationError

from policies import OrderingPolicy, Reading, SaturationController
from policies.faults import Faults
from policies.guards import STUCK_GATE_SECONDS, guarded
from policies.registry import FairnessRef, OrderingRef, PickerRef, SaturationRef
from router.flow.config import FlowControl, PoolSettings, TenantLimits
from router.flow.events import (
    Configured,
    LimitsChanged,
)
from tests.policies import unruly as bad
from tests.policies.unruly import name_of, unruly
from tests.router.flow import test_properties as properties
from tests.router.flow.harness import MODEL, Rig, busy_rig, endpoint, ref

SLOTS = 2
REPLICAS = [endpoint(name, max_sequences=SLOTS) for name in "abcdef"]
DECIDING = {
    "Fairness": "select_queue share",
    "Comparing": "compare",
    "Keyed": "sort_key",
    "Gate": "should_dispatch recheck_after saturation pressures",
    "Picker": "pick shortlist",
}
HOOKS = {"Fairness": bad.FAIRNESS_HOOKS, "Gate": bad.POOL_HOOKS, "Picker": bad.POOL_HOOKS}
CASES = [
    *(
        (k, m, bad.RAISES | bad.NONSENSE)
        for k, methods in DECIDING.items()
        for m in methods.split()
    ),
    *((k, m, bad.RAISES) for k, hooks in HOOKS.items() for m in ["new_state", *hooks.split()]),
]


def failures(rig):
    return {(fault.policy, fault.method) for fault in rig.snapshots.faults()}


def serve_a_backlog(rig):
    """Serve enough to call every policy method, checking that no replica exceeds its slots."""
    sent = [rig.send("xy"[n % 2], ttl=math.inf, ttft=40 - n) for n in range(24)]
    rig.read("a", Reading(rig.now, 0, 0.0))
    for _ in range(100):
        assert all(replica.in_flight <= SLOTS for replica in rig.model.pool.ready)
        assert 0 <= rig.model.pool.saturation(rig.now) < math.inf
        if rig.running:
            rig.progress(oldest := next(iter(rig.running)))
            rig.finish(oldest)
        elif rig.open_requests():
            rig.wait(STUCK_GATE_SECONDS)
    assert sorted(rig.started) == sent and not rig.rejected
    assert not any(r.busy or r.in_flight or r.tokens for r in rig.model.pool.ready)
    assert len(rig.model.pool.ready) == len(REPLICAS)
    rig.set_replicas()


@pytest.mark.parametrize(("kind", "method", "ways"), CASES, ids=[f"{k}.{m}" for k, m, _ in CASES])
def test_a_method_that_fails_is_named_and_everything_is_still_served(kind, method, ways):
    for way in ways:
        rig = Rig(REPLICAS, explains=True, slots=SLOTS, **unruly(kind, method, way))
        serve_a_backlog(rig)
        assert (name_of(kind), method) in failures(rig), way


@pytest.mark.parametrize("seed", range(12))
def test_everything_is_served_while_every_policy_misbehaves_at_random(seed):
    bad.CHANCE.seed(seed)
    kinds = ["Fairness", ["Comparing", "Keyed"][seed % 2], "Picker", "Gate"]
    policies = {k: v for kind in kinds for k, v in unruly(kind, rate=0.3).items()}
    rig = Rig([endpoint(each.name) for each in REPLICAS], **policies)
    rig.event(LimitsChanged({"x": TenantLimits.model_validate({"concurrency": 2})}))
    sent = [rig.send("xy"[n % 2], ttl=math.inf, ttft=1 + n % 7) for n in range(60)]
    for _ in range(60):
        rig.drain()
        rig.wait(STUCK_GATE_SECONDS)
    assert sorted(rig.started) == sent and not rig.open_requests()


@pytest.mark.parametrize("kind", DECIDING)
def test_a_policy_that_behaves_is_not_blamed_and_decides_as_it_would_unguarded(kind):
    plain, guarded_rig = (
        Rig(REPLICAS, explains=True, slots=SLOTS),
        Rig(REPLICAS, explains=True, slots=SLOTS, **unruly(kind, rate=0)),
    )
    for rig in (plain, guarded_rig):
        serve_a_backlog(rig)
    assert guarded_rig.started == plain.started and not failures(guarded_rig)


@pytest.mark.parametrize("family", [FairnessRef, OrderingRef, SaturationRef, PickerRef])
def test_built_in_policies_have_no_guard(family):
    for each in map(family.named, family.family.built_in):
        assert guarded(each, Faults(MODEL)) is each.policy


def test_the_fallback_for_fairness_knows_who_has_been_served():
    rig = busy_rig(**unruly("Fairness", "select_queue", "raises"))
    rig.send_many(3, "a", input_tokens=10)
    rig.send_many(3, "b", input_tokens=10)
    assert rig.tenants(rig.drain()) == "_ababab"


@pytest.mark.parametrize("way", ["true", "negative", "nan", "raises"])
def test_an_inconsistent_compare_gives_way_to_the_deadlines(way):
    rig = busy_rig(**unruly("Comparing", "compare", way))
    late, soon, between = (rig.send(ttft=ttft) for ttft in (9, 1, 5))
    assert rig.drain()[1:] == [soon, between, late]
    assert failures(rig) == {(name_of("Comparing"), "compare")}


class Intransitive(OrderingPolicy):
    """An ordering with a cycle, which no guard can catch since each pair is consistent."""

    def compare(self, a, b):
        return (a.id - b.id) * (1 if (a.id * b.id) % 7 < 3 else -1)


def test_an_intransitive_order_loses_nobody_from_a_tenants_line():
    rig = Rig(orderingPolicy=ref(f"{__name__}:Intransitive"))
    rig.event(LimitsChanged({"t": TenantLimits.model_validate({"concurrency": 1})}))
    sent = rig.send_many(30)
    for request in sent[1::2]:
        rig.finish(request)
    assert sorted(rig.drain()) == sent[::2]


class Counting(SaturationController):
    """A gate whose count never rises, so that by itself it would let everything in."""

    def new_state(self):
        return {"running": 0}

    def on_dispatched(self, state, attempt):
        state["runing"] += 1

    def should_dispatch(self, state, request, replicas, now):
        return replicas if state["running"] < 1 else []


def test_a_gate_whose_hook_has_failed_is_not_left_open():
    rig = Rig(REPLICAS[:1], saturationController=ref(f"{__name__}:Counting"))
    rig.send_many(10)
    assert len(rig.running) == SLOTS


def test_a_gate_that_never_opens_is_overruled_for_idle_replicas_only():
    rig = Rig("ab", **unruly("Gate", "should_dispatch", "nothing"))
    sent = rig.send_many(5)
    rig.wait(STUCK_GATE_SECONDS - 0.1)
    assert not rig.running and not failures(rig)
    rig.wait(0.2)
    assert list(rig.running) == sent[:2]
    assert failures(rig) == {(name_of("Gate"), "should_dispatch")}
    assert rig.drain() == sent


class Only(SaturationController):
    names: list[str]

    def should_dispatch(self, state, request, replicas, now):
        return [replica for replica in replicas if replica.name in self.names]


@pytest.mark.parametrize("names", [["p0"], ["d0", "d1"], ["p0", "d1"]])
def test_a_gate_that_permits_no_pair_of_a_split_pool_is_overruled(names):
    stages = ("prefill", "decode")
    pool = [endpoint(stage[0] + n, stage=stage, group=n) for stage in stages for n in "01"]
    rig = Rig(pool, saturationController=ref(f"{__name__}:Only", names=names))
    sent = rig.send_many(3, ttl=math.inf)
    for _ in range(round(STUCK_GATE_SECONDS) + 1):
        assert rig.now >= STUCK_GATE_SECONDS or not rig.running
        rig.core.take_traffic(MODEL, rig.now)  # which asks the gate about one stage at a time
        rig.wait(1)
    assert list(rig.running) == sent[:2]
    assert failures(rig) == {(f"{__name__}:Only", "should_dispatch")}


def test_a_gate_may_stay_shut_while_a_replica_works_for_us_or_for_others():
    ours = Rig("ab")
    ours.send()
    ours.configure(**unruly("Gate", "should_dispatch", "nothing"))
    others = Rig("a", **unruly("Gate", "should_dispatch", "nothing"))
    for rig in (ours, others):
        waiting = rig.send()
        for _ in range(30):
            rig.read("a", Reading(rig.now, 3 * (rig is others), 0.0))
            rig.wait(1)
        assert waiting not in rig.started and not failures(rig)


class Locked(OrderingPolicy):
    _lock = PrivateAttr(default_factory=threading.Lock)

    def compare(self, a, b):
        return b.id - a.id

    def __eq__(self, other):
        raise TypeError("not comparable")


def test_a_policy_need_not_survive_pickling_or_comparing():
    rig = busy_rig(orderingPolicy=ref(f"{__name__}:Locked"))
    sent, control = rig.send_many(3), rig.model.control
    assert pickle.loads(pickle.dumps(control)) == control
    rig.event(Configured({MODEL: PoolSettings(pickle.loads(pickle.dumps(control)))}, {}))
    assert rig.drain()[1:] == sent[::-1]


@pytest.mark.parametrize("kind", ["Fairness", "Comparing", "Gate", "Picker"])
def test_a_policy_that_has_been_uninstalled_is_stood_in_for(kind, monkeypatch):
    gate = {"saturationController": ref("concurrency-limit")}
    sent = pickle.dumps(FlowControl.model_validate(gate | unruly(kind, rate=0)))
    monkeypatch.delattr(bad, kind)
    rig = Rig(REPLICAS, explains=True)
    rig.event(Configured({MODEL: PoolSettings(pickle.loads(sent))}, {}))
    serve_a_backlog(rig)
    assert failures(rig) == {(name_of(kind), "load")}


class Hasty(Counting):
    metrics_interval = property(lambda self: math.nan)


class Awaited(Counting):
    async def on_dispatched(self, state, attempt):
        pass


class Quitting(Counting):
    def model_post_init(self, context):
        sys.exit("no licence")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{__name__}:Hasty", "metrics_interval must be"),
        (f"{__name__}:Awaited", "async on_dispatched"),
        (f"{__name__}:Quitting", "SystemExit: no licence"),
        ("exits_on_import:Gate", "SystemExit: 4"),
    ],
)
def test_what_can_be_seen_at_once_is_refused_with_the_config(name, words, tmp_path, monkeypatch):
    (tmp_path / "exits_on_import.py").write_text("raise SystemExit(4)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValidationError, match=words):
        SaturationRef.named(name)


class UnrulyEvents(properties.Events):
    """The same events and the same books, under policies that misbehave at random."""

    @initialize(config=properties.configs, fleet=properties.fleets, seed=st.integers(0, 999))
    def start(self, config, fleet, seed):
        bad.CHANCE.seed(seed)
        self.rate = [0.02, 0.2, 1.0][seed % 3]
        self.reconfigure(config)
        self.change_replicas(fleet)

    def policies(self, config):
        self.config = config | {"slots": None}  # so the books expect no limit of the gate
        ordering = "Keyed" if config["ordering"] == "fcfs" else "Comparing"
        chosen = unruly("Gate", rate=self.rate, maxConcurrency=config["slots"])
        for kind in (ordering, "Picker", "Fairness"):
            chosen |= unruly(kind, rate=self.rate)
        if config["fairness"] == "global-strict":  # which compares the ordering's keys
            chosen["fairnessPolicy"] = ref("global-strict")
        return chosen

    @invariant()
    def what_is_next_does_not_fit(self):
        """Check only that the gate can be read, since these policies may not repeat a choice."""
        model = self.machine.models[MODEL]
        assert 0 <= model.pool.saturation(self.now) < math.inf
        assert all(
            use.fullness <= 1 for use in self.core.take_traffic(MODEL, self.now).stages.values()
        )


TestUnrulyEvents = pytest.mark.slow(UnrulyEvents.TestCase)
TestUnrulyEvents.settings = settings(properties.TestEvents.settings, max_examples=40)
