import math

import pytest

from policies import Reading
from router.flow.config import FlowControl, PoolSettings
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Configured,
    Finished,
    MetricsSeen,
    Outcome,
    Prefilled,
    Progressed,
    Reject,
    ReplicaLost,
    ReplicasChanged,
    Revoke,
)
from tests.router.flow.harness import MODEL, Rig, busy_rig, endpoint, ref

TOKEN_CAP = ref("tests.policies.own_policies:TokenCap", maxTokens=100)


def test_a_request_expires_at_its_own_ttl_else_its_bands_else_the_default():
    rig = busy_rig(defaultRequestTTL=30, priorityBands=[{"priority": 1, "defaultRequestTTL": 20}])
    due = [rig.send(priority=1, ttl=10), rig.send(priority=1), rig.send()]
    patient = rig.send(ttl=math.inf)
    for count in (1, 2, 3):
        assert rig.core.next_timer == 10 * count
        rig.wait(10)
        assert rig.rejected == dict.fromkeys(due[:count], Outcome.TTL_EXPIRED)
    assert rig.core.next_timer == math.inf
    assert rig.drain() == [0, patient]


def test_an_expired_request_is_not_dispatched_when_the_timer_is_late():
    rig = busy_rig()
    late = rig.send(ttl=1)
    rig.now = 1
    [reject] = rig.finish(0)
    assert (reject.request, reject.outcome) == (late, Outcome.TTL_EXPIRED)


def test_no_timer_frees_a_running_requests_place():
    rig = busy_rig()
    rig.wait(10**6)
    rig.send()
    assert (rig.started, rig.rejected) == ([0], {})


def test_nothing_passes_a_head_that_does_not_fit_until_it_expires():
    rig = Rig(saturationController=TOKEN_CAP, orderingPolicy=ref("fcfs"))
    first = rig.send(input_tokens=50)
    rig.send(input_tokens=60, ttl=5)
    small, lower = rig.send(input_tokens=1), rig.send(input_tokens=1, priority=-1)
    assert rig.started == [first]
    rig.wait(5)
    assert rig.started == [first, small, lower]


def test_a_token_that_passes_the_turn_to_a_request_that_fits_dispatches_it():
    rig = Rig(saturationController=TOKEN_CAP)
    stream = rig.send("a", input_tokens=10)
    rig.progress(stream, 10, 1)
    rig.send("a", input_tokens=100)
    small = rig.send("b", input_tokens=1)
    assert rig.started == [stream]
    rig.progress(stream, 10, 2)
    assert rig.started == [stream, small]


def test_with_no_replica_requests_wait_and_that_is_why_they_are_refused():
    rig = Rig(replicas=(), maxRequests=2)
    expires, waits, no_room = rig.send(ttl=1), rig.send(), rig.send()
    rig.wait(5)
    assert rig.rejected == dict.fromkeys([no_room, expires], Outcome.NO_ENDPOINTS)
    rig.set_replicas("a")
    assert rig.started == [waits]


def test_events_about_what_has_ended_or_never_was_are_ignored():
    rig = Rig()
    rig.finish(ended := rig.send())
    rig.send_many(2)
    events = [
        Finished(ended),
        Progressed(ended, 1, 1),
        Prefilled(ended),
        AttemptFailed(ended, "a"),
        ReplicaLost(MODEL, "unknown"),
        MetricsSeen("unknown", "a", Reading(0, 0, 0)),
        ReplicasChanged("unknown", [endpoint("a")]),
    ]
    assert [rig.event(event) for event in events] == [[]] * len(events)
    assert rig.replica("a").in_flight == 1


def test_a_retry_takes_its_old_place_on_another_replica():
    rig = Rig("ab")
    failed, other, later = rig.send_many(3)
    rig.requeue(failed)
    assert list(rig.running) == [other]
    rig.finish(other)
    assert (rig.where(failed), rig.where(later)) == ("b", "a")
    assert rig.started[2:] == [failed, later]


def test_a_retry_is_refused_when_only_the_replica_that_failed_it_is_ready():
    rig = busy_rig()
    assert rig.requeue(0) == [Reject(0, Outcome.ENGINE_ERROR)]


def test_a_retry_waits_for_a_replica_with_what_was_left_of_its_ttl():
    rig = Rig(replicas=())
    request = rig.send(ttl=10)
    rig.wait(4)
    rig.set_replicas("a")
    rig.wait(100)
    rig.set_replicas()
    rig.requeue(request)
    assert rig.core.next_timer == 110
    rig.set_replicas("a")
    assert rig.where(request) == "a"


def test_a_retrys_input_is_charged_once():
    rig = Rig(replicas=())
    failed, _ = rig.send_many(2, "a", input_tokens=100)
    rig.send_many(3, "b", input_tokens=60)
    rig.set_replicas("r")
    rig.set_replicas("s")
    rig.requeue(failed)
    rig.drain()
    assert rig.tenants(rig.started) == "ab" + "abab"


def test_a_lost_replicas_attempts_are_revoked_but_hold_their_place_until_reported():
    rig = Rig("ab", slots=2)
    lost = [request for request in rig.send_many(4) if rig.where(request) == "a"]
    rig.set_replicas("b")
    revoked = rig.event(ReplicaLost(MODEL, "a"))
    assert revoked == [Revoke(request, rig.running[request].answer.attempt) for request in lost]
    assert rig.replica("a").in_flight == 2
    rig.requeue(lost[0])
    rig.finish(lost[1])
    assert rig.replica("a").in_flight == 0


def test_models_share_no_queue():
    rig = busy_rig()
    control = FlowControl.model_validate({"maxRequests": 1})
    rig.event(Configured(dict.fromkeys([MODEL, "other"], PoolSettings(control)), {}))
    rig.event(Arrival(100, "other", "t"))
    request = rig.send()
    assert (rig.started, rig.rejected) == ([0, request], {})


def test_removing_a_model_refuses_what_waits_and_lets_the_rest_finish():
    rig = busy_rig()
    waiting = rig.send()
    rig.event(Configured({}, {}))
    late = rig.send()
    assert rig.rejected == dict.fromkeys([waiting, late], Outcome.NO_ENDPOINTS)
    rig.progress(0, 3, 4)
    assert rig.replica("a").tokens == 7


@pytest.mark.parametrize("end", [Rig.finish, Rig.requeue])
def test_a_removed_model_is_forgotten_with_its_last_request(end):
    rig = busy_rig()
    rig.event(Configured({}, {}))
    end(rig, 0)
    assert rig.core._models == {}


def test_a_model_that_is_put_back_still_counts_what_is_running():
    rig = busy_rig()
    rig.event(Configured({}, {}))
    rig.configure()
    rig.set_replicas("a")
    request = rig.send()
    assert rig.started == [0]
    assert rig.drain() == [0, request]
