import random
from collections import Counter

import pytest

from router.flow.config import TenantLimits
from router.flow.events import (
    LimitsChanged,
    Outcome,
    Outlook,
    OutlookChanged,
    Rule,
    TimerDue,
)
from router.flow.ticket import State
from tests.router.flow.harness import MODEL, Rig, endpoint, ref


def watched(*arguments, **settings):
    return Rig(*arguments, explains=True, **settings)


def spans(rig, request):
    return rig.core.snapshots.wait_spans(request, rig.now)


def waited(rig, request):
    return pytest.approx(dict(sum((Counter(leg.waited) for leg in spans(rig, request)), Counter())))


def limit(rig, **limits):
    rig.event(LimitsChanged({"t": TenantLimits.model_validate(limits)}))


def test_a_request_that_goes_at_once_has_waited_on_nothing():
    rig = watched()
    rig.wait(5)
    assert waited(rig, rig.send()) == {}


def test_each_second_goes_to_whoever_had_the_turn():
    rig = watched(fairnessPolicy=ref("global-strict"), headroom=False)
    running = rig.send()
    ahead = [rig.send("x", priority=1), rig.send("other"), rig.send()]
    last = rig.send()
    for seconds, request in zip((1, 2, 4, 8), (running, *ahead), strict=True):
        rig.wait(seconds)
        rig.finish(request)
    expected = {"higher-band": 1, "other-tenants": 2, "own-requests": 4, "full-replicas:slots": 8}
    assert waited(rig, last) == expected


def test_a_ceiling_is_told_from_a_full_replica():
    rig = watched(slots=2, priorityBands=[{"priority": -1, "ceiling": 0.5}], preemption=False)
    first, _ = rig.send_many(2)
    low = rig.send(priority=-1)
    rig.wait(1)
    rig.finish(first)
    rig.wait(2)
    assert waited(rig, low) == {"full-replicas:slots": 1, "ceiling": 2}


def test_a_wait_for_a_replica_says_whether_one_was_starting():
    rig = watched(replicas=())
    requests = rig.send_many(2)
    rig.wait(1)
    rig.event(OutlookChanged(MODEL, Outlook(patience=100)))
    rig.wait(2)
    assert [waited(rig, each) for each in requests] == [{"no-replica": 1, "cold-start": 2}] * 2
    for sleep in ("asleep", "waking"):
        rig.event(OutlookChanged(MODEL, Outlook(patience=100, sleep=sleep)))
        rig.wait(3)
    causes = {"no-replica": 1, "cold-start": 2, "asleep": 3, "waking": 3}
    assert [waited(rig, each) for each in requests] == [causes] * 2


def test_a_tenants_limits_and_a_missing_adapter_are_causes_of_their_own():
    rig = watched(slots=9)
    limit(rig, concurrency=1, requestsPerMinute=2)
    _, held, deferred = rig.send(), rig.send(), rig.send(waits_for_room=True)
    stranded = rig.send("other", adapter="gone")
    rig.wait(3)
    assert waited(rig, held) == {"tenant-concurrency": 3}
    assert waited(rig, deferred) == {"tenant-rate": 3}
    assert waited(rig, stranded) == {"no-suitable-replica": 3}


def test_a_pause_and_a_failure_each_begin_a_wait_span():
    rig = watched(replicas=("a",))
    low = rig.send(priority=-1)
    urgent = rig.send(priority=1)
    rig.pause()
    rig.wait(2)
    rig.finish(urgent)
    rig.set_replicas("a", "b")
    rig.requeue(low)
    rig.finish(low)
    assert [(leg.after, leg.replica, leg.waited, leg.choices) for leg in spans(rig, low)] == [
        ("arrival", "a", {}, (1, 1, 1)),
        ("pause", "a", {"full-replicas:slots": 2}, (1, 1, 1)),
        ("failure", "b", {}, (2, 1, 1)),
    ]


def test_a_wait_span_has_what_the_picker_chose_from():
    rig = watched(replicas=("a", "b"), slots=9)
    prompt = {"input_tokens": 1000, "prefix_hashes": (1, 2, 3), "prefix_block_tokens": 256}
    rig.finish(rig.send(**prompt))
    (leg,) = spans(rig, rig.send(**prompt))
    assert (leg.replica, leg.choices, leg.picker) == ("a", (2, 2, 2), "least-work")
    assert (leg.cached_tokens, leg.most_cached) == (768, True)


def test_a_split_request_counts_only_those_that_could_answer():
    rig = watched([endpoint("p", stage="prefill"), endpoint("d", stage="decode")])
    (leg,) = spans(rig, rig.send())
    assert (leg.replica, leg.prefill, leg.choices) == ("d", "p", (1, 1, 1))


def cause_now(rig, ticket):
    """Return why a request is waiting, worked out afresh from the state of the queues."""
    front, own = rig.model.queues.next(), ticket.request
    if ticket.throttled:
        return "tenant-rate" if ticket.state is State.RATE_THROTTLED else "tenant-concurrency"
    if ticket in rig.model.parked:
        return "no-suitable-replica"
    if ticket.state is State.PARKED:
        return "full-replicas"
    if not rig.model.pool.ready:
        return "no-replica"
    if front.request.priority != own.priority:
        return "higher-band" if front.request.priority > own.priority else "min-share"
    if front.request.tenant != own.tenant:
        return "other-tenants"
    return "full-replicas:slots" if front is ticket else "own-requests"


@pytest.mark.parametrize("seed", range(20))
def test_the_totals_equal_a_stopwatch_on_each_request(seed):
    draw, bands = random.Random(seed), [{"priority": -1, "minShare": 0.3}]
    settings = {"slots": 2, "headroom": False, "maxRequests": 12, "priorityBands": bands}
    rig, expected = watched(**settings), {}
    limit(rig, concurrency=1, requestsPerMinute=20)

    def send():
        odd = draw.choice([{}, {}, {}, {"adapter": "lora"}, {"waits_for_room": True}])
        fields = {"priority": draw.choice([-1, 0, 1]), "input_tokens": 10, "resumable": True}
        expected[rig.send(draw.choice("tuv"), **fields, **odd)] = Counter()

    def pass_time():
        seconds = max(min(draw.uniform(0, 3), rig.core.next_timer - rig.now), 0)
        for request, ticket in rig.model.tickets.items():
            if not ticket.attempts:
                expected[request][cause_now(rig, ticket)] += seconds
        rig.now += seconds
        rig.event(TimerDue())

    def on_any(requests, action):
        return lambda: requests and action(draw.choice(list(requests)))

    supplies = [[], ["a"], ["a", "b"], ["a", endpoint("c", adapters=frozenset({"lora"}))]]
    steps = [send, send, send, pass_time, pass_time, on_any(rig.running, rig.finish)] * 2 + [
        on_any(rig.model.tickets, rig.finish),
        on_any(rig.model.tickets, lambda request: spans(rig, request)),
        on_any(rig.running, rig.requeue),
        on_any(rig.running, lambda request: rig.progress(request, 10, 50)),
        lambda: rig.set_replicas(*draw.choice(supplies)),
        lambda: rig.configure(fairnessPolicy=ref("round-robin"), **settings),
    ]
    for _ in range(300):
        draw.choice(steps)()
        rig.pause()
    for request, seconds in expected.items():
        assert waited(rig, request) == {cause: s for cause, s in seconds.items() if s > 1e-7}
    for request in list(rig.model.tickets):
        rig.finish(request)
    assert not [each for each in vars(rig.model.waits).values() if holds_requests(each)]


def holds_requests(value):
    """Return whether this is a table with an entry for a request, a flow or a band."""
    return isinstance(value, dict) and any(not isinstance(key, str) for key in value)


def rejection(rig, **fields):
    """Send two more requests, wait long, and return the rule behind the first rejection."""
    rejects, event = [], rig.event
    rig.event = lambda *arguments: rejects.extend(c for c in event(*arguments) if "rule" in dir(c))
    rig.send_many(2, body_bytes=10, **fields)
    rig.wait(100)
    return rejects[0].rule


@pytest.mark.parametrize(
    ("settings", "fields", "rule"),
    [
        ({"maxRequests": 1}, {}, ("model", "maxRequests", 1)),
        ({"maxBytes": 15}, {}, ("model", "maxBytes", 15)),
        ({"priorityBands": [{"priority": 0, "maxBytes": 15}]}, {}, ("band", "maxBytes", 15)),
        ({"maxRequestsPerFlow": 1}, {}, ("band", "maxRequestsPerFlow", 1)),
        ({"maxBytesPerFlow": 15}, {}, ("band", "maxBytesPerFlow", 15)),
        ({}, {}, ("band", "defaultRequestTTL", 60)),
        ({}, {"ttl": 5, "max_wait": 9}, ("objective", "ttl", 5)),
        ({}, {"ttl": 5, "max_wait": 2}, ("caller", "ttl", 2)),
        ({}, {"ttft": 1, "sheds_on_miss": True}, ("objective", "onMiss", "shed")),
    ],
)
def test_a_rejection_names_its_rule(settings, fields, rule):
    rig = Rig(**settings)
    rig.send()
    assert rejection(rig, **fields) == Rule(*rule)


def test_a_callers_own_ttl_ends_its_wait_and_gains_it_no_turn():
    rig = Rig(fairnessPolicy=ref("global-strict"))
    running, earlier = rig.send("a"), rig.send("a")
    hasty = rig.send("b", max_wait=2)
    rig.wait(1)
    rig.finish(running)
    assert list(rig.running) == [earlier]
    rig.wait(1)
    assert rig.rejected == {hasty: Outcome.TTL_EXPIRED}
