"""How long a request may wait: through a cold start, and until it is shed."""

import math

import pytest

from policies.views import Tokens
from router.flow.events import LoadUnknown, Outcome, Outlook, OutlookChanged
from tests.router.flow.harness import MODEL, Rig, busy_rig, endpoint


def cold_rig(outlook, **settings):
    rig = Rig(replicas=(), defaultRequestTTL=10, **settings)
    rig.event(OutlookChanged(MODEL, outlook))
    return rig


def traffic(rig):
    return rig.core.take_traffic(MODEL, rig.now)


def test_the_ttl_starts_when_the_first_replica_is_ready():
    rig = cold_rig(Outlook(patience=600))
    first, second = rig.send_many(2)
    rig.wait(100)
    rig.set_replicas("a")
    rig.wait(9)
    assert (rig.started, rig.rejected) == ([first], {})
    rig.wait(2)
    assert rig.rejected == {second: Outcome.TTL_EXPIRED}


def test_the_wait_for_a_first_replica_has_an_end():
    rig = cold_rig(Outlook(patience=600))
    request = rig.send()
    rig.wait(609)
    assert not rig.rejected
    rig.wait(2)
    assert rig.rejected == {request: Outcome.NO_ENDPOINTS}


def test_the_ttl_runs_again_once_no_replica_is_on_its_way():
    rig = cold_rig(Outlook(patience=600))
    request = rig.send()
    rig.wait(100)
    rig.event(OutlookChanged(MODEL, Outlook(why="No room.")))
    rig.wait(9)
    assert not rig.rejected and not rig.snapshots.can_serve(MODEL, None)
    rig.wait(2)
    assert rig.rejected == {request: Outcome.NO_ENDPOINTS}


def test_if_none_can_come_every_caller_is_told_why_at_once():
    rig = cold_rig(Outlook(patience=600))
    rig.send(ttl=math.inf)
    assert rig.snapshots.can_serve(MODEL, None)
    [reject] = rig.event(OutlookChanged(MODEL, Outlook(hopeless=True, why="Too large.")))
    assert (reject.outcome, reject.detail) == (Outcome.NO_ENDPOINTS, "Too large.")
    assert rig.send() in rig.rejected
    assert traffic(rig).firm.arrivals == 2


def test_rejected_requests_are_offered_work_and_sheddable_ones_count_apart():
    rig = busy_rig(maxRequests=2)
    rig.progress(0, 100, 20)
    rig.finish(0)
    traffic(rig)
    rig.send_many(5, input_tokens=100)
    rig.send(input_tokens=7, priority=-1)
    rig.wait(2)
    seen = traffic(rig)
    assert len(rig.rejected) == 3
    assert (seen.seconds, seen.firm.arrivals, seen.firm.queued) == (2, 5, 2)
    assert seen.firm.offered.output == 5 * 20 and seen.firm.offered.input >= 500
    assert seen.sheddable.arrivals == 1
    assert traffic(rig).firm.offered == Tokens()


def test_only_the_stage_that_blocks_is_full():
    prefill = [endpoint(name, stage="prefill") for name in "pq"]
    rig = Rig([*prefill, endpoint("d", stage="decode")], slots=2)
    rig.send_many(3)
    stages = traffic(rig).stages
    assert (stages["prefill"].fullness, stages["decode"].fullness) == (0.5, 1)


SHEDS = {"sheds_on_miss": True}


def learned_rig(replicas="a"):
    """Return a rig whose first replica is busy, and which has seen 1 ms for each prompt token."""
    rig = Rig(replicas)
    for size in [500, 1500] * 20:
        request = rig.send(input_tokens=size)
        rig.wait(size / 1000)
        rig.progress(request, size)
        rig.finish(request)
    rig.send(adapter="lora" if len(replicas) > 1 else None)
    return rig


def draining_rig():
    """Return a rig with 40 queued on a target of 50 s, where one left each second for 30 s."""
    rig = busy_rig()
    rig.send_many(70, ttft=50)
    for _ in range(30):
        rig.wait(1)
        rig.finish(next(iter(rig.running)))
    return rig


def test_only_a_request_that_asks_for_it_is_shed_at_its_deadline():
    rig = busy_rig()
    _, shed = rig.send(ttft=2), rig.send(ttft=2, **SHEDS)
    rig.wait(1.9)
    assert rig.rejected == {}
    rig.wait(10)
    assert rig.rejected == {shed: Outcome.SHED}


def test_it_is_shed_once_its_own_prefill_would_make_it_late():
    rig = learned_rig()
    hopeless, long, short = (rig.send(ttft=2, input_tokens=n, **SHEDS) for n in (5000, 1200, 100))
    assert list(rig.rejected) == [hopeless]
    rig.wait(1)
    assert list(rig.rejected) == [hopeless, long]
    rig.finish(next(iter(rig.running)))
    assert short in rig.running


def test_what_was_learned_fades():
    rig = learned_rig()
    rig.wait(300)
    rig.send(ttft=2, input_tokens=5000, **SHEDS)
    assert rig.rejected == {}


def test_nothing_is_shed_on_a_prediction_while_a_replica_is_idle():
    rig = learned_rig([endpoint("a", adapters=frozenset({"lora"})), "b"])
    rig.event(LoadUnknown())  # nothing is dispatched, though "b" is idle
    late = rig.send(ttft=2, input_tokens=5000, **SHEDS)
    rig.wait(1.9)
    assert rig.rejected == {}
    rig.wait(0.2)
    assert rig.rejected == {late: Outcome.SHED}


def test_a_request_that_will_not_get_its_turn_in_time_is_rejected_on_arrival():
    rig = draining_rig()
    late = rig.send(ttft=25, **SHEDS)
    assert rig.rejected == {late: Outcome.SHED}
    assert rig.retry_after[late] == pytest.approx(41, rel=0.15)


@pytest.mark.parametrize(
    "fields", [{"ttft": 45}, {"ttft": 5}, {"ttft": 25, "tenant": "other"}], ids=str
)
def test_only_what_is_really_ahead_of_it_counts(fields):
    rig = draining_rig()
    rig.send(**fields, **SHEDS)
    assert rig.rejected == {}


def test_a_request_whose_turn_has_come_in_a_moving_queue_outlasts_its_ttl_a_little():
    rig = busy_rig(defaultRequestTTL=20)
    _, next_up, behind = rig.send_many(3)
    rig.wait(19.5)
    rig.finish(0)
    rig.wait(1)
    assert rig.rejected == {behind: Outcome.TTL_EXPIRED}
    rig.wait(1)
    assert rig.rejected[next_up] is Outcome.TTL_EXPIRED
