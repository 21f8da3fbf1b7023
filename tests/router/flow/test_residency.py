"""Sessions keep their places in the cache, and take turns when they do not all fit."""

import random

import pytest

from policies import Reading
from router.flow.config import TenantLimits
from router.flow.events import LimitsChanged, Outcome
from router.flow.residency import LONGEST_WAIT
from tests.router.flow.agents import Agent, blocks
from tests.router.flow.harness import MODEL, budget_rig, ref

FAIRNESS = ("virtual-token-count", "round-robin", "global-strict")
KV = 100_000  # three agents' contexts


def settle(rig, names, tenant="t", **fields):
    """Return agents that have each come back often enough to be held, one after another."""
    agents = [Agent(rig, name, tenant, fields=fields) for name in names]
    for agent in agents:
        agent.turn()
        agent.turn()
    for agent in agents:
        rig.wait(0.01)
        agent.turn()
    return agents


def work(rig, agents, seconds, until=lambda: False):
    """Keep agents taking turns, and return the turns that each has had."""
    turns = dict.fromkeys((agent.text for agent in agents), 0)
    end = rig.now + seconds
    while rig.now < end and not until():
        for agent in agents:
            if agent.pending is None:
                agent.pending = agent.send()
            while ready := [each for each in agents if each.pending in rig.running]:
                ready[0].answer(ready[0].pending)
                ready[0].pending = None
                turns[ready[0].text] += 1
        rig.wait(0.5)
    return turns


def crowded(tenant="t", fields=None, **settings):
    """Return a rig with one replica, the three agents that fill it, and one that was displaced."""
    rig = budget_rig(kv=KV, **settings)
    [displaced] = settle(rig, "d", tenant, **fields or {})
    residents = [Agent(rig, name) for name in "abc"]
    for _ in range(3):
        for agent in residents:
            agent.turn()
    return rig, residents, displaced


def sessions(rig):
    return rig.snapshots.sessions(MODEL, rig.now)


def test_a_session_that_does_not_fit_waits_while_residents_go_on():
    rig, residents, displaced = crowded(explains=True)
    request = displaced.send()
    assert work(rig, residents, 3) == {"a": 6, "b": 6, "c": 6}
    assert request not in rig.running
    assert rig.snapshots.wait_spans(request, rig.now)[0].waited == {"session-turn": 3}
    assert (sessions(rig).resident, sessions(rig).waiting) == (3, 1)
    assert 0.85 * KV < sessions(rig).held_tokens < sessions(rig).capacity_tokens == KV


def test_a_waiting_session_is_demand_for_the_autoscaler():
    rig, _, displaced = crowded()
    displaced.send()
    traffic = rig.core.take_traffic(MODEL, rig.now)
    assert (traffic.firm.queued, traffic.stages["whole"].fullness) == (1, 1)


def test_a_context_that_does_not_come_back_frees_its_place():
    rig, _, displaced = crowded()
    request = displaced.send()
    rig.wait(1.5)
    assert request in rig.running


def test_a_cache_in_cpu_memory_adds_places():
    rig = budget_rig(kv=KV)
    rig.replica("a").offload_tokens = 2 * KV
    assert set(work(rig, [Agent(rig, name) for name in "abcde"], 5).values()) == {10}


def test_other_requests_ignore_held_contexts():
    rig, _, displaced = crowded()
    displaced.send()
    prompt = {"input_tokens": 64_000, "prefix_hashes": blocks("x", 1000), "prefix_block_tokens": 64}
    assert rig.send(session=1, **prompt) in rig.running


def test_only_a_gate_that_asks_for_it_admits_by_session():
    rig, _, displaced = crowded()
    request = displaced.send()
    rig.configure(saturationController=ref("none"))
    assert request in rig.running


def test_all_take_turns_and_none_is_rejected():
    rig = budget_rig(kv=KV, defaultRequestTTL=3)
    agents = [Agent(rig, name) for name in "abcdef"]
    work(rig, agents, 10)
    turns = work(rig, agents, 40)
    assert not rig.rejected
    assert min(turns.values()) > 10 and sum(turns.values()) < 4 * 80


@pytest.mark.slow
def test_a_long_line_does_not_hurry_the_residents_out():
    rig = budget_rig(kv=KV)
    agents = [Agent(rig, f"a{n}") for n in range(60)]
    work(rig, agents, 100)
    assert sum(work(rig, agents, 100).values()) > 450  # of 600, were the three never displaced


@pytest.mark.parametrize(
    ("limit", "longest"), [({}, LONGEST_WAIT), ({"ttl": 8}, 4), ({"max_wait": 6}, 3)]
)
@pytest.mark.slow
def test_the_wait_is_bounded_even_behind_a_higher_band(limit, longest):
    rig, residents, displaced = crowded(fields={"priority": -1})
    residents += [Agent(rig, name) for name in "efg"]
    work(rig, residents, 0.1)
    request = displaced.send(**limit)
    work(rig, residents, longest + 1, until=lambda: request in rig.running)
    assert request in rig.running


def test_its_ttl_runs_again_once_its_turn_has_come():
    rig, _, displaced = crowded()
    request = displaced.send()
    rig.send(input_tokens=90_000)
    rig.wait(59)
    assert request not in rig.rejected
    rig.wait(10)
    assert rig.rejected[request] is Outcome.TTL_EXPIRED


@pytest.mark.parametrize(
    "rights", [{"tenant": "u", "weights": {"u": 2}}, {"fields": {"priority": 1}}], ids=str
)
def test_a_higher_band_or_a_tenant_under_its_share_does_not_wait(rights):
    rig, _, displaced = crowded(**rights)
    assert displaced.send() in rig.running


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1, 2])
def test_more_sessions_win_a_tenant_no_more_turns(weight):
    rig = budget_rig(kv=3 * KV, weights={"few": weight, "many": 1})
    few = [Agent(rig, f"few{n}", "few") for n in range(9)]
    many = [Agent(rig, f"many{n}", "many") for n in range(18)]
    work(rig, few + many, 30)
    turns = work(rig, few + many, 200)
    share = sum(turns[agent.text] for agent in few) / sum(turns.values())
    assert share == pytest.approx(weight / (weight + 1), abs=0.08)


def test_a_cancelled_turn_leaves_the_line():
    rig, _, displaced = crowded()
    rig.finish(displaced.send())
    rig.wait(LONGEST_WAIT)
    assert sessions(rig).waiting == 0 and rig.core.next_timer == float("inf")


def test_a_new_replica_takes_a_waiting_session():
    rig, _, displaced = crowded()
    request = displaced.send()
    rig.set_replicas("a", "b")
    assert rig.where(request) == "b"


def test_a_new_context_goes_where_it_evicts_no_held_one():
    rig = budget_rig("a", kv=KV)
    settle(rig, "abc")
    rig.set_replicas("a", "b")
    rig.send(endpoint="b")
    assert Agent(rig, "new").turn() == "b"


def test_a_turn_waits_a_while_for_its_own_replica_and_holds_up_no_other():
    rig = budget_rig("ab", kv=KV)
    [agent] = settle(rig, "a")
    home = agent.turn()
    rig.send(input_tokens=60_000, endpoint=home)
    request = agent.send()
    assert request not in rig.running and rig.send() in rig.running
    rig.wait(40)
    rig.read(home, None)
    assert rig.where(request) != home


def test_a_name_holds_a_first_turn_only_if_its_tenants_named_sessions_return():
    rig = budget_rig(kv=10 * KV)
    regular = Agent(rig, "a", "agents", fields={"session": 0})
    for name in range(20):
        regular.turn()
        Agent(rig, name, "one-offs", fields={"session": name}).turn()
    assert sessions(rig).resident == 1
    Agent(rig, "b", "agents", fields={"session": 1}).turn()
    assert sessions(rig).resident == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_turn_is_lost_whatever_else_happens(seed):
    draw = random.Random(seed)
    gate = {"saturationController": ref("token-budget")}
    rig = budget_rig("ab", kv=KV)
    agents = [
        Agent(rig, f"a{n}", f"t{n % 3}", fields={"priority": -(n % 2), "session": n % 9 or None})
        for n in range(16)
    ]

    def limit():
        rig.event(LimitsChanged({"t0": TenantLimits(concurrency=draw.choice([1, 3]))}))

    def change_replicas():
        rig.set_replicas(*draw.choice(["ab", "ab", "a", "bc", ""]))
        for replica in rig.model.pool.ready:
            rig.read(replica.id, Reading(rig.now, 0, 0.0, KV))

    upsets = [
        limit,
        change_replicas,
        lambda: rig.configure(fairnessPolicy=ref(draw.choice(FAIRNESS)), **gate),
        lambda: rig.running and rig.requeue(draw.choice(list(rig.running))),
        lambda: rig.open_requests() and rig.finish(draw.choice(rig.open_requests())),
    ]
    longest_line = 0
    for _ in range(1200):
        agent = draw.choice(agents)
        if agent.pending in rig.running:
            agent.answer(agent.pending)
        elif agent.pending not in rig.open_requests():
            agent.pending = agent.send()
        if draw.random() < 0.05:
            draw.choice(upsets)()
        rig.pausing[:] = [request for request in rig.pausing if request in rig.running]
        rig.pause()
        rig.wait(0.05)
        longest_line = max(longest_line, sessions(rig).waiting)
    rig.set_replicas("a")
    for _ in range(round(LONGEST_WAIT) + 60):
        rig.drain()
        rig.wait(1)
    assert longest_line > 2
    assert not rig.open_requests() and sessions(rig).resident == sessions(rig).waiting == 0
