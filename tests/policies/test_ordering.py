"""The built-in ordering policies, run in the flow core. Request 0 fills `busy_rig`'s replica."""

import math

from tests.router.flow.harness import busy_rig, ref


def test_the_deadline_is_the_ttft_target_else_the_ttl():
    rig = busy_rig()
    never, default = rig.send(ttl=math.inf), rig.send()
    by_ttl, by_target = rig.send(ttl=5), rig.send(ttft=1, ttl=100)
    assert rig.drain() == [0, by_target, by_ttl, default, never]


def test_a_deadline_runs_from_arrival():
    rig = busy_rig()
    early = rig.send(ttft=5)
    rig.wait(4)
    late = rig.send(ttft=2)
    assert rig.drain() == [0, early, late]


def test_ties_go_by_arrival():
    rig = busy_rig()
    sent = rig.send_many(20, ttl=math.inf)
    assert rig.drain() == [0, *sent]


def test_a_tight_deadline_does_not_jump_another_tenants_turn():
    rig = busy_rig()
    rig.send_many(2, "a", input_tokens=10)
    rig.send_many(2, "b", input_tokens=10, ttft=0.001)
    assert rig.tenants(rig.drain()) == "_abab"


def test_fcfs_ignores_deadlines_and_a_band_may_choose_it():
    rig = busy_rig(priorityBands=[{"priority": 1, "orderingPolicy": ref("fcfs")}])
    sent = []
    for priority, ttft in [(1, 9), (1, 1), (0, 9), (0, 1)]:
        sent.append(rig.send(priority=priority, ttft=ttft))
        rig.wait(0.1)
    assert rig.drain() == [0, sent[0], sent[1], sent[3], sent[2]]
