"""A new Router's flow core counts what ended, and what is still open, under the last one."""

import pytest

from router.flow.events import (
    Arrival,
    HistorySeen,
    LoadKnown,
    LoadUnknown,
    PastRequest,
    RecoveredRequest,
)
from tests.router.flow.harness import MODEL, Rig, endpoint, ref
from tests.router.flow.test_quotas import WAITS, limited, used

WINDOW = 900


def past(ago, tenant="t", tokens=(10, 0), objective=None, waited=0.0):
    return PastRequest(tenant, objective, MODEL, 0, *tokens, ago + waited, ago, ago)


def restore(rig, requests):
    rig.event(HistorySeen(requests, WINDOW))
    return rig


@pytest.mark.parametrize(("ago", "left"), [(0, 2), (20, 4), (40, 6), (800, 6)])
def test_an_allowance_has_refilled_only_by_the_time_that_has_passed(ago, left):
    rig = restore(limited(requestsPerMinute=6), [past(ago)] * 4 + [past(0, "u")])
    rig.send_many(9)
    assert len(rig.running) == left


def test_a_tenant_that_has_long_been_at_its_limit_gets_no_new_burst():
    rig = restore(limited(requestsPerMinute=60), [past(ago) for ago in range(WINDOW)])
    assert used(rig, "requestsPerMinute") == pytest.approx(60)


def test_requests_that_waited_out_one_restart_win_nothing_at_the_next():
    """There was no Router from 110 to 100 s ago. Ten came early in that, and went at its end."""
    steady = [past(ago) for ago in (*range(100), *range(110, WINDOW))]
    held = [past(100, waited=10 - number / 10) for number in range(10)]
    rig = restore(limited(requestsPerMinute=60), steady + held)
    assert used(rig, "requestsPerMinute") == pytest.approx(60)


def test_a_tenant_that_has_long_used_half_its_limit_keeps_its_burst():
    rig = restore(limited(requestsPerMinute=60), [past(ago) for ago in range(0, WINDOW, 2)])
    assert used(rig, "requestsPerMinute") == pytest.approx(1)


def test_a_debt_of_tokens_carries_over():
    rig = restore(limited(tokensPerMinute=1000), [past(1200, tokens=(20_000, 5000))])
    assert used(rig, "tokensPerMinute") == pytest.approx(5000)


def test_use_under_a_higher_limit_or_none_makes_no_debt():
    rig = restore(limited(tokensPerMinute=1000), [past(ago, tokens=(500, 0)) for ago in range(300)])
    assert used(rig, "tokensPerMinute") == pytest.approx(1000)


def test_an_objectives_limit_counts_only_its_own():
    rig = limited(requestsPerMinute=9, objectives=[{"name": "batch", "requestsPerMinute": 9}])
    restore(rig, [past(0), past(0, objective="batch")])
    assert [a.limits["requestsPerMinute"].used for a in rig.snapshots.accounts(0)] == [2, 1]


def test_open_requests_count_once_and_give_back_what_they_do_not_use():
    rig = limited(slots=1, requestsPerMinute=9, tokensPerMinute=1000)
    rig.event(LoadUnknown())
    size = {"input_tokens": 10, "max_output_tokens": 90}
    rig.event(RecoveredRequest(Arrival(100, MODEL, "t", **size), answer=endpoint("a")))
    rig.event(RecoveredRequest(Arrival(101, MODEL, "t", **size)))
    for _ in range(2):
        restore(rig, [past(0)])
        assert (used(rig, "requestsPerMinute"), used(rig, "tokensPerMinute")) == (3, 210)
    rig.progress(100, 10, 40)
    rig.finish(100)
    rig.finish(101)
    assert (used(rig, "requestsPerMinute"), used(rig, "tokensPerMinute")) == (2, 60)


def test_calls_that_wait_for_an_allowance_get_none_from_a_restart():
    rig = limited(requestsPerMinute=6)
    rig.event(LoadUnknown())
    for request in range(100, 120):
        rig.event(RecoveredRequest(Arrival(request, MODEL, "t", **WAITS)))
    rig.wait(1)
    restore(rig, [past(0)] * 5).event(LoadKnown())
    assert len(rig.running) == 1


def order_after(history, **settings):
    """Return the order in which a new Router serves two tenants that have waited for a minute."""
    rig = Rig(defaultRequestTTL="none", **settings)
    rig.event(LoadUnknown())
    for request in range(20):
        arrival = Arrival(100 + request, MODEL, "ab"[request % 2], input_tokens=10_000)
        rig.arrivals[arrival.id] = arrival
        rig.event(RecoveredRequest(arrival, age=60))
    restore(rig, history).event(LoadKnown())
    order = rig.tenants(rig.drain())
    assert not rig.snapshots.faults() and not rig.bands[0].flows
    return order


@pytest.mark.parametrize(
    "policy", ["virtual-token-count", "tests.router.flow.test_refunds:OwnCount"]
)
def test_a_tenant_that_was_ahead_of_its_share_stays_behind_the_other(policy):
    history = [past(30, "a", (25_000, 10_000), waited=30)]
    assert order_after(history, fairnessPolicy=ref(policy)).startswith("bbbbbabab")


def test_what_a_tenant_used_while_it_was_alone_is_not_held_against_it():
    history = [past(ago, "a", (10_000, 0)) for ago in range(100, 200)]
    assert order_after(history)[:10].count("a") >= 4
