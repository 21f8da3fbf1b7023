"""A model with no ready replica, and the traffic that the fleet is told of."""

import math

from policies.views import Tokens
from router.flow.events import (
    Outcome,
    Outlook,
    OutlookChanged,
)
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
    assert not rig.rejected and not rig.model.can_serve(None)
    rig.wait(2)
    assert rig.rejected == {request: Outcome.NO_ENDPOINTS}


def test_if_none_can_come_every_caller_is_told_why_at_once():
    rig = cold_rig(Outlook(patience=600))
    rig.send(ttl=math.inf)
    assert rig.model.can_serve(None)
    [reject] = rig.event(OutlookChanged(MODEL, Outlook(hopeless=True, why="Too large.")))
    assert (reject.outcome, reject.detail) == (Outcome.NO_ENDPOINTS, "Too large.")
    assert rig.send() in rig.rejected
    assert traffic(rig).firm.arrivals == 2


def test_refused_requests_are_offered_work_and_sheddable_ones_count_apart():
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
