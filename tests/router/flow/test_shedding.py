import pytest

from router.flow.events import Outcome
from tests.router.flow.harness import Rig, busy_rig, endpoint

SHEDS = {"sheds_on_miss": True}


def learned_rig(replicas="a"):
    """Its engines have taken 1 ms for each prompt token. The first replica is busy."""
    rig = Rig(replicas)
    for size in [500, 1500] * 20:
        request = rig.send(input_tokens=size)
        rig.wait(size / 1000)
        rig.progress(request, size)
        rig.finish(request)
    rig.send(adapter="lora" if len(replicas) > 1 else None)
    return rig


def draining_rig():
    """40 are queued with a target of 50 s, and one has left each second for 30 s."""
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
    rig.send(adapter="lora", priority=1)  # it blocks the queue, though "b" is idle
    late = rig.send(ttft=2, input_tokens=5000, **SHEDS)
    rig.wait(1.9)
    assert rig.rejected == {}
    rig.wait(0.2)
    assert rig.rejected == {late: Outcome.SHED}


def test_a_request_that_will_not_get_its_turn_in_time_is_refused_on_arrival():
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
