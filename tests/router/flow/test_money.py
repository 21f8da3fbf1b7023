"""Budgets of money, limits for one model or key, and limits that several Routers share."""

import pickle
import random
from dataclasses import replace

import pytest
from pydantic import ValidationError

from router.flow.config import FlowControl, Limits, PoolSettings, Prices, TenantLimits
from router.flow.events import (
    Configured,
    Dispatch,
    Finished,
    LimitsChanged,
    Outcome,
    Reject,
    ReplicasChanged,
    Scope,
    SpendingSeen,
    Spent,
    UsedElsewhere,
)
from tests.router.flow.harness import MODEL, Rig, endpoint, ref
from tests.router.flow.test_quotas import OTHER, WAITS, answer, used

SPENT, DONE = Outcome.BUDGET_SPENT, Outcome.COMPLETED


class Watched(Rig):
    """A rig that keeps the last command about each request."""

    def __init__(self):
        self.last = {}
        super().__init__(slots=100)
        handle = self.core.handle

        def watch(event, now):
            commands = handle(event, now)
            self.last |= {command.request: command for command in commands}
            return commands

        self.core.handle = watch


def set_prices(rig, **prices):
    """Give `MODEL` these prices. `OTHER` is free."""
    gate = {"saturationController": ref("concurrency-limit", maxConcurrency=100)}
    free = PoolSettings(FlowControl.model_validate(gate))
    rig.event(Configured({MODEL: replace(free, prices=Prices(**prices)), OTHER: free}, {}))


def priced(keys=None, **limits):
    """Return a rig in which an input token costs 0.001, or half that if cached, and output 0.01."""
    rig = Watched()
    set_prices(rig, input=1000, cachedInput=500, output=10_000)
    rig.event(ReplicasChanged(OTHER, [endpoint("z")]))
    key_limits = {("t", key): Limits(**own) for key, own in (keys or {}).items()}
    rig.event(LimitsChanged({"t": TenantLimits(**limits)}, key_limits))
    return rig


def granted(rig, request):
    assert isinstance(rig.last[request], Dispatch)
    return rig.last[request].max_output_tokens


@pytest.mark.parametrize(("written", "amount"), [(12.5, 12.5), ("0.05", 0.05), ("10k", 10_000)])
def test_a_budget_is_written_as_people_write_money(written, amount):
    limits = Limits(costPerDay=written)
    assert limits.cost_per_day == amount
    assert Limits.model_validate(limits.model_dump(mode="json")) == limits


@pytest.mark.parametrize("written", ["$5", "1,50", 0, -1.0, True, float("nan"), "2G", [1]])
def test_what_is_no_budget_is_refused(written):
    with pytest.raises(ValidationError, match=r"amount of money|above 0"):
        Limits(costPerMonth=written)


def test_a_cached_token_may_not_cost_more_than_another():
    with pytest.raises(ValidationError, match="no more than input"):
        Prices(input=1, cachedInput=2, output=1)


def test_an_answer_ends_where_the_money_does_and_a_free_model_goes_on():
    rig = priced(costPerDay=1.005)
    request = rig.send(input_tokens=100, max_output_tokens=500)
    assert granted(rig, request) == 90
    rig.progress(request, 100, 90)
    rig.finish(request)
    refusal = rig.last[rig.send(input_tokens=1, max_output_tokens=1)]
    assert refusal.detail == (
        "Tenant 't' has a costPerDay limit of 1.005. "
        "1.00 are used, and the prompt and a first token come to 0.011."
    )
    rig.event(SpendingSeen("day", [Spent(Scope("t"), 0, 5 * 10**9)]))
    assert answer(rig, 1000, 1000, model=OTHER) is DONE


@pytest.mark.parametrize(("tokens", "most"), [(1000, 90), (150, 50)])
def test_the_tighter_of_a_budget_of_tokens_and_one_of_money_decides(tokens, most):
    rig = priced(costPerDay=1, tokensPerMonth=tokens)
    assert granted(rig, rig.send(input_tokens=100, max_output_tokens=None)) == most


def test_a_request_is_charged_the_prices_at_its_end_with_less_for_cached_tokens():
    rig = priced(costPerMonth=100)
    first, second = (rig.send(input_tokens=100, max_output_tokens=10) for _ in range(2))
    rig.core.handle(Finished(first, (100, 10), cached_tokens=40), rig.now)
    assert used(rig, "costPerMonth") == 0.18
    set_prices(rig, input=2000, output=0)
    rig.core.handle(Finished(second, (100, 10), cached_tokens=40), rig.now)
    assert used(rig, "costPerMonth") == 0.38


def test_a_models_limit_leaves_other_models_alone():
    rig = priced(models=[{"name": MODEL, "tokensPerDay": 30}])
    assert [answer(rig, 20, 10, model=m) for m in (MODEL, OTHER, MODEL)] == [DONE, DONE, SPENT]
    assert rig.last[max(rig.last)].rule == ("tenant-model", "tokensPerDay", 30)


def test_a_keys_limit_leaves_its_colleagues_alone_and_its_tenants_still_holds():
    rig = priced({"ann": {"costPerDay": 0.2}}, costPerDay=0.4)
    keys = ("ann", "ann", "bo", "bo")
    assert [answer(rig, 100, 10, key=key) for key in keys] == [DONE, SPENT, DONE, SPENT]
    rules = [each.rule for each in rig.last.values() if isinstance(each, Reject)]
    assert rules == [("key", "costPerDay", "0.20"), ("tenant", "costPerDay", "0.40")]


@pytest.mark.parametrize("limit", ["concurrency", "requestsPerMinute"])
def test_requests_that_wait_for_their_keys_limit_hold_no_colleague_up(limit):
    rig = priced({"ann": {limit: 1}}, concurrency=10, requestsPerMinute=100)
    sent = [rig.send(key=key, **WAITS) for key in ("ann", "ann", "bo")]
    assert list(rig.running) == [sent[0], sent[2]]
    assert [account.throttled for account in rig.snapshots.accounts(rig.now)] == [1, 1]


def test_a_tenants_places_go_to_its_keys_in_turn():
    rig = priced(concurrency=1)
    for key in ["flood"] * 6 + ["ann"] * 2:
        rig.send(key=key)
    order = []
    while rig.running:
        (request,) = rig.running
        order.append(rig.arrivals[request].key)
        rig.finish(request)
    assert order[:6].count("ann") == 2


def test_the_ledger_lowers_a_budget_only_if_it_has_all_that_was_spent():
    rig = priced(tokensPerDay=1000)
    answer(rig, 60, 40)
    ledger = [Spent(Scope("t", None, MODEL), 70)]
    rig.event(SpendingSeen("day", ledger, complete_until=rig.now))
    assert used(rig, "tokensPerDay") == 100
    rig.wait(1)
    rig.event(SpendingSeen("day", ledger, complete_until=rig.now))
    assert used(rig, "tokensPerDay") == 70


def exchange(one, other):
    for name, sender, receiver in [("0", one, other), ("1", other, one)]:
        report = pickle.dumps(sender.core.take_limit_use())
        receiver.event(UsedElsewhere(name, pickle.loads(report)))


def test_a_place_that_another_router_holds_comes_free_with_its_request_or_with_the_router():
    here, there = priced(concurrency=2), priced(concurrency=2)
    first, _ = there.send_many(2)
    exchange(here, there)
    exchange(here, there)
    here.send_many(2)
    assert not here.running
    there.finish(first)
    exchange(here, there)
    assert len(here.running) == 1
    here.event(UsedElsewhere("1", []))
    assert len(here.running) == 2


def test_requests_that_are_held_at_another_router_show_here():
    here, there = priced(concurrency=1), priced(concurrency=1)
    first, *_ = there.send_many(3)
    for held in (2, 1):
        exchange(here, there)
        assert [each.throttled for each in here.core.snapshots.accounts(here.now)] == [held]
        there.finish(first)


@pytest.mark.parametrize("places", [1, 3])
def test_a_backlog_at_one_router_does_not_starve_a_request_at_another(places):
    busy, quiet = priced(concurrency=places), priced(concurrency=places)
    busy.send_many(50)
    exchange(busy, quiet)
    waiting = quiet.send()
    for _ in range(3):
        exchange(busy, quiet)
        if busy.running:
            busy.finish(next(iter(busy.running)))
        assert len(busy.running) + len(quiet.running) <= places
    exchange(busy, quiet)
    assert waiting in quiet.running
    quiet.finish(waiting)
    exchange(busy, quiet)
    assert len(busy.running) == places


def test_two_backlogs_take_one_place_in_turn():
    routers = priced(concurrency=1), priced(concurrency=1)
    for rig in routers:
        rig.send_many(20)
        exchange(*routers)
    order = []
    for _ in range(10):
        exchange(*routers)
        exchange(*routers)
        (holder,) = (rig for rig in routers if rig.running)
        order.append(routers.index(holder))
        holder.finish(next(iter(holder.running)))
    assert order[2:] in ([0, 1] * 4, [1, 0] * 4)


def test_a_rate_counts_what_another_router_admitted():
    here, there = priced(requestsPerMinute=2), priced(requestsPerMinute=2)
    answer(there, 1, 1)
    exchange(here, there)
    exchange(here, there)
    assert [answer(here, 1, 1) for _ in range(2)] == [DONE, Outcome.RATE_LIMITED]


@pytest.mark.parametrize("seed", range(5))
def test_routers_that_hear_from_each_other_spend_one_budget_to_its_end_and_no_further(seed):
    draw = random.Random(seed)
    routers = [priced({"ann": {"costPerDay": 2}}, costPerDay=10) for _ in range(2)]
    spent = {"ann": 0, "bo": 0}  # in thousandths
    for _ in range(150):
        rig = draw.choice(routers)
        if rig.running and draw.random() < 0.5:
            request = draw.choice(list(rig.running))
            arrival = rig.arrivals[request]
            output = granted(rig, request) or draw.randint(1, arrival.max_output_tokens)
            spent[arrival.key] += 10 + 10 * output
            rig.progress(request, 10, output)
            rig.finish(request)
        else:
            rig.send(key=draw.choice(["ann", "bo"]), input_tokens=10, max_output_tokens=50)
        exchange(*routers)
        exchange(*routers)  # with what the first reports let in
    assert spent["ann"] <= 2000 and 9000 < sum(spent.values()) <= 10_000
    assert {used(rig, "costPerDay") for rig in routers} == {sum(spent.values()) / 1000}
