"""Tenants' limits: the concurrency throttle, per-minute rates, and budgets."""

import math
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from router.flow.config import FlowControl, PoolSettings, TenantLimits, TokenWeights
from router.flow.events import (
    Allowance,
    Arrival,
    Configured,
    DateSeen,
    Finished,
    LimitsChanged,
    Outcome,
    Outlook,
    OutlookChanged,
    RecoveredRequest,
    ReplicasChanged,
    Scope,
    SpendingSeen,
    Spent,
)
from tests.router.flow.harness import MODEL, Client, Load, Rig, endpoint, ref

OTHER = "other"
WAITS = {"waits_for_room": True, "ttl": math.inf}


def limit(rig, **limits):
    rig.event(LimitsChanged({"t": TenantLimits.model_validate(limits)}))
    return rig


def limited(slots=100, flow_control=None, **limits):
    return limit(Rig(slots=slots, **flow_control or {}), **limits)


def two_models(slots=100, weights=None, **limits):
    rig = limited(**limits)
    gate = {"saturationController": ref("concurrency-limit", maxConcurrency=slots)}
    pool = PoolSettings(FlowControl.model_validate(gate))
    other = replace(pool, token_weights=TokenWeights(**weights or {}))
    rig.event(Configured({MODEL: pool, OTHER: other}, {}))
    rig.event(ReplicasChanged(OTHER, [endpoint("z")]))
    return rig


def answer(rig, input_tokens, output_tokens, **fields):
    """Return the outcome of a request that uses all that it asks for."""
    request = rig.send(input_tokens=input_tokens, max_output_tokens=output_tokens, **fields)
    if request in rig.running:
        rig.progress(request, input_tokens, output_tokens)
        rig.finish(request)
    return rig.rejected.get(request, Outcome.COMPLETED)


def used(rig, name):
    return rig.snapshots.accounts(rig.now)[0].limits[name].used


def set_date(rig, *date):
    rig.event(DateSeen(datetime(*date, tzinfo=UTC).timestamp()))


class TestConcurrency:
    def test_the_excess_waits_and_others_pass_it_even_from_a_lower_band(self):
        rig = limited(concurrency=2)
        own = rig.send_many(4, priority=5)
        other = rig.send("u")
        assert list(rig.running) == [*own[:2], other]
        assert rig.drain() == [*own[:2], other, *own[2:]]

    def test_it_holds_over_all_models_and_the_higher_priority_takes_a_freed_place(self):
        rig = two_models(concurrency=1)
        first, low = rig.send_many(2)
        high = rig.send(model=OTHER, priority=5)
        assert list(rig.running) == [first]
        assert rig.drain() == [first, high, low]

    def test_a_full_model_keeps_no_place_from_an_idle_one_but_is_not_starved_by_it(self):
        rig = two_models(slots=1, concurrency=1)
        blocker, slow = rig.send("u"), rig.send()
        fast = rig.send_many(3, model=OTHER)
        assert list(rig.running) == [blocker, fast[0]]
        rig.finish(fast[0])
        assert rig.drain() == [blocker, slow, *fast[1:]]

    def test_a_model_with_no_replica_keeps_no_place(self):
        rig = two_models(concurrency=1)
        rig.set_replicas()
        rig.send(priority=5)
        others = rig.send_many(3, model=OTHER)
        assert rig.drain() == others

    def test_a_request_for_a_missing_adapter_keeps_no_place(self):
        rig = limited(concurrency=1)
        rig.send(adapter="gone")
        assert rig.send() in rig.running

    @pytest.mark.parametrize("priority", [0, -1])
    def test_an_objective_at_its_limit_leaves_the_rest_to_the_others(self, priority):
        rig = limited(concurrency=3, objectives=[{"name": "batch", "concurrency": 1}])
        batch = rig.send_many(5, objective="batch", priority=priority)
        chat = rig.send_many(3, objective="chat")
        assert list(rig.running) == [batch[0], *chat[:2]]

    def test_what_is_throttled_is_no_demand_until_it_could_be_taken(self):
        rig = limited(concurrency=2)
        rig.set_replicas()
        rig.send_many(50)
        demand = rig.core.take_traffic(MODEL, rig.now).firm
        assert (demand.arrivals, demand.queued) == (2, 2)
        rig.set_replicas("a")
        rig.finish(next(iter(rig.running)))
        demand = rig.core.take_traffic(MODEL, rig.now).firm
        assert (demand.arrivals, demand.queued) == (1, 0)

    def test_what_is_throttled_outlasts_a_cold_start(self):
        rig = limited(concurrency=1)
        rig.set_replicas()
        rig.event(OutlookChanged(MODEL, Outlook(patience=600)))
        requests = rig.send_many(2)
        rig.wait(300)
        rig.set_replicas("a")
        assert rig.drain() == requests

    def test_what_is_throttled_makes_nobody_pause(self):
        rig = limited(slots=2, flow_control={"headroom": False}, concurrency=1)
        batch = rig.send("u", priority=-1)
        rig.send_many(2, priority=5)
        assert not rig.pausing
        limit(rig, concurrency=2)
        assert rig.pausing == [batch]

    def test_what_is_throttled_is_the_first_to_go_from_a_full_queue(self):
        rig = limited(slots=1, flow_control={"maxRequests": 3}, concurrency=1)
        own = rig.send_many(4, priority=5)
        rig.send("u")
        assert rig.rejected == {own[-1]: Outcome.SATURATED}

    def test_time_spent_throttled_earns_only_the_idle_credit(self):
        load = Load(limited(slots=4, concurrency=1), Client("t"), Client("u"))
        assert load.run(1200)["t"] == pytest.approx(0.25, abs=0.03)
        limit(load.rig)
        load.run(400)  # long enough to spend `IDLE_CREDIT`, but not to make up all that it missed
        assert load.run(100)["t"] == pytest.approx(0.5, abs=0.06)

    def test_a_new_limit_counts_what_is_running(self):
        rig = Rig(slots=9)
        running = rig.send_many(3)
        limit(rig, concurrency=2)
        late = rig.send()
        rig.finish(running[0])
        assert late not in rig.running
        rig.finish(running[1])
        assert late in rig.running


class TestRates:
    def test_retry_after_is_neither_early_nor_late(self):
        rig = limited(requestsPerMinute=6)
        *_, refused = rig.send_many(7)
        assert rig.rejected == {refused: Outcome.RATE_LIMITED}
        assert rig.retry_after[refused] == pytest.approx(10)
        rig.wait(9.9)
        assert rig.send() in rig.rejected
        rig.wait(0.1)
        assert rig.send() in rig.running

    def test_a_dispatch_tells_of_the_tighter_allowance(self):
        batch = {"name": "batch", "tokensPerMinute": 600}
        rig = limited(requestsPerMinute=10, tokensPerMinute=6000, objectives=[batch])
        request = rig.send(objective="batch", input_tokens=70, max_output_tokens=30)
        allowances = rig.running[request].allowances
        assert allowances.requests == Allowance(10, 9, 6.0)
        assert allowances.tokens == Allowance(600, 500, 10.0)

    def test_a_batch_cannot_use_up_the_interactive_allowance(self):
        rig = limited(requestsPerMinute=5, objectives=[{"name": "batch", "requestsPerMinute": 2}])
        rig.send_many(50, objective="batch")
        chat = rig.send_many(4, objective="chat")
        assert [request in rig.running for request in chat] == [True, True, True, False]

    def test_a_burst_is_counted_before_it_has_used_anything(self):
        rig = limited(tokensPerMinute=1000)
        rig.send_many(50, input_tokens=50, max_output_tokens=100, sequences=2)
        assert len(rig.running) == 4

    def test_answers_of_no_stated_length_are_taken_to_be_as_long_as_the_tenants_last(self):
        rig = limited(tokensPerMinute=10_000)
        rig.progress(request := rig.send(), 0, 5000)
        assert used(rig, "tokensPerMinute") == 5000
        rig.finish(request)
        rig.wait(60)
        rig.send_many(50, input_tokens=10)
        assert len(rig.running) == 2

    def test_what_was_not_used_comes_back(self):
        rig = limited(tokensPerMinute=1000)
        rig.progress(request := rig.send(input_tokens=100, max_output_tokens=900), 90, 10)
        rig.finish(request)
        assert used(rig, "tokensPerMinute") == 100

    def test_a_request_over_the_allowance_waits_for_all_of_it_and_leaves_a_debt(self):
        rig = limited(tokensPerMinute=1000)
        answer(rig, 50, 50)
        assert answer(rig, 4000, 1000) is Outcome.RATE_LIMITED
        rig.wait(6)
        assert answer(rig, 4000, 1000) is Outcome.COMPLETED
        assert rig.retry_after[rig.send(input_tokens=100)] == pytest.approx(4 * 60 + 6)

    def test_an_absurd_max_tokens_leaves_nothing_behind(self):
        rig = limited(tokensPerMinute=1000, tokensPerDay="1T")
        request = rig.send(max_output_tokens=10**400, sequences=10**400)
        rig.core.handle(Finished(request, billed=(0, 0)), rig.now)
        assert used(rig, "tokensPerMinute") == used(rig, "tokensPerDay") == 0

    @pytest.mark.parametrize("replicas", ["", "a"])
    def test_a_request_that_is_rejected_or_finds_no_replica_uses_nothing(self, replicas):
        limits = {"requestsPerMinute": 1, "tokensPerMinute": 100, "tokensPerDay": 100}
        rig = limited(slots=1, **limits)
        rig.send("u")
        rig.set_replicas(*replicas)
        request = rig.send(input_tokens=50, max_output_tokens=50, ttl=1)
        rig.wait(1)
        assert request in rig.rejected
        assert [used(rig, name) for name in limits] == [0, 0, 0]

    def test_what_a_quota_rejects_is_no_demand(self):
        rig = limited(requestsPerMinute=1)
        rig.send_many(9)
        assert rig.core.take_traffic(MODEL, rig.now).firm.arrivals == 1

    def test_a_caller_that_waits_for_room_is_paced_in_place_of_being_rejected(self):
        rig = limited(requestsPerMinute=2)
        requests = rig.send_many(5, **WAITS)
        rig.finish(requests.pop(2))
        assert rig.core.take_traffic(MODEL, rig.now).firm.arrivals == 2
        rig.wait(59)
        assert list(rig.running) == requests[:3]
        limit(rig)
        assert list(rig.running) == requests and rig.core.next_timer == math.inf

    def test_a_change_keeps_what_was_used(self):
        rig = limited(requestsPerMinute=3, tokensPerDay=100)
        for _ in range(3):
            answer(rig, 10, 10)
        limit(rig, requestsPerMinute=4, tokensPerDay=200)
        assert used(rig, "tokensPerDay") == 60
        assert [answer(rig, 1, 1) for _ in range(2)] == [Outcome.COMPLETED, Outcome.RATE_LIMITED]

    def test_a_recovered_request_has_its_place_but_has_paid_its_rates(self):
        rig = limited(concurrency=1, requestsPerMinute=1, tokensPerDay=100)
        arrival = Arrival(100, MODEL, "t", input_tokens=10, max_output_tokens=20)
        rig.core.handle(RecoveredRequest(arrival, answer=endpoint("a")), rig.now)
        request = rig.send(max_output_tokens=1)
        assert request not in rig.running
        rig.finish(100)
        assert request in rig.running


class TestBudgets:
    @pytest.mark.parametrize(("name", "hours"), [("tokensPerDay", 1), ("tokensPerMonth", 25)])
    def test_it_comes_back_at_the_end_of_the_utc_period(self, name, hours):
        rig = limited(**{name: 100})
        set_date(rig, 2028, 2, 28, 23)
        assert answer(rig, 60, 40) is Outcome.COMPLETED
        refused = rig.send(input_tokens=1)
        assert rig.rejected[refused] is Outcome.BUDGET_SPENT
        assert rig.retry_after[refused] == hours * 3600
        rig.wait(hours * 3600)
        assert answer(rig, 60, 40) is Outcome.COMPLETED

    def test_what_is_queued_is_rejected_once_others_have_overspent(self):
        rig = limited(slots=1, tokensPerDay=1000)
        first, second = rig.send_many(2)
        rig.wait(1)
        rig.progress(first, 10, 2000)
        rig.finish(first)
        assert rig.rejected == {second: Outcome.BUDGET_SPENT}

    def test_a_model_weights_its_tokens_as_they_are_used_and_the_past_stays_as_it_was_billed(self):
        batch = {"name": "batch", "tokensPerMonth": 1000}
        rig = two_models(weights={"input": 2, "output": 5}, tokensPerMonth=1000, objectives=[batch])
        spent = [Spent(Scope("t", "batch", OTHER), 70), Spent(Scope("t", None, "gone"), 2)]
        rig.event(SpendingSeen("month", [*spent, Spent(Scope("u", None, MODEL), 18)]))
        answer(rig, 1, 1, model=OTHER)
        assert [a.limits["tokensPerMonth"].used for a in rig.snapshots.accounts(0)] == [79, 70]

    def test_work_redone_after_a_pause_is_not_charged(self):
        rig = limited(slots=1, tokensPerDay=1000)
        request = rig.send(priority=-1, resumable=True, input_tokens=100, max_output_tokens=50)
        rig.progress(request, 100, 20)
        urgent = rig.send("u", priority=1)
        assert rig.pause() == [request]
        rig.finish(urgent)
        rig.progress(request, 100, 30)
        rig.finish(request)
        assert used(rig, "tokensPerDay") == 130


def test_a_tenant_with_no_limits_has_no_state():
    rig = limited()
    requests = [rig.send(tenant) for tenant in "tu"]
    assert not rig.snapshots.accounts(rig.now)
    assert not any(rig.model.tickets[request].charge for request in requests)


@pytest.mark.parametrize("seed", range(20))
def test_under_any_traffic_over_two_models_the_limits_hold_and_nothing_is_left(seed):
    draw, batch = random.Random(seed), {"name": "batch", "concurrency": 1}
    rig = two_models(
        slots=2, concurrency=3, tokensPerMinute=600, tokensPerDay="1G", objectives=[batch]
    )
    served = 0
    for _ in range(300):
        live = sorted(rig.open_requests())
        step, running = draw.random(), list(rig.running)
        if step < 0.45:
            fields = {"objective": draw.choice([None, "batch"]), "priority": draw.randint(-1, 1)}
            fields |= draw.choice([{}, {"ttl": 2}, WAITS]) | {"max_output_tokens": 20}
            rig.send(draw.choice("tttu"), draw.choice([MODEL, OTHER]), input_tokens=10, **fields)
        elif step < 0.7 and running:
            rig.progress(request := draw.choice(running), 10, 20)
            served += 30 * (rig.arrivals[request].tenant == "t")
            rig.finish(request)
        elif step < 0.8 and live:
            rig.finish(draw.choice(live))
        elif step < 0.85 and running:
            rig.requeue(draw.choice(running))
        else:
            rig.wait(draw.random())
        own = [rig.arrivals[r].objective for r in rig.running if rig.arrivals[r].tenant == "t"]
        assert len(own) <= 3 and own.count("batch") <= 1
        assert served <= 600 + 10 * rig.now
    while rig.drain() or rig.core.next_timer < math.inf:
        rig.wait(1)
    assert not rig.open_requests()
    assert not any(
        account.limits["concurrency"].used for account in rig.snapshots.accounts(rig.now)
    )
    assert not any(account.throttled for account in rig.core.snapshots.accounts(rig.now))
    budget = next(iter(rig.machine.accounts)).quotas["tokensPerDay"]
    assert budget.used(rig.now) == budget.spent(rig.now) >= served > 0
