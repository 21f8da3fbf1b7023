"""A prompt that no engine read costs no share, and gains none."""

import pytest

from policies.fairness import VirtualTokenCount
from router.flow.events import Finished
from tests.router.flow.harness import Client, Load, Rig, ref

HUGE = 200_000


class OwnCount(VirtualTokenCount):
    """A user's policy, which runs behind a guard."""


def end_unanswered(rig, request, billed=(0, 0)):
    del rig.running[request]
    rig.event(Finished(request, billed))


def share_after_a_huge_prompt(billed, seconds=0.0, **settings):
    rig = Rig(slots=4, **settings)
    load = Load(rig, Client("a", input_tokens=200), Client("b", input_tokens=200))
    load.run(50)
    huge = rig.send("a", input_tokens=HUGE, ttft=0.001)
    while huge not in rig.running:
        load.run(1)
    rig.wait(seconds)
    end_unanswered(rig, huge, billed)
    return load.run(300)["a"]


@pytest.mark.parametrize("policy", ["virtual-token-count", f"{__name__}:OwnCount"])
def test_a_refused_prompt_costs_no_share(policy):
    share = share_after_a_huge_prompt((0, 0), fairnessPolicy=ref(policy))
    assert share == pytest.approx(0.5, abs=0.03)


def test_a_prompt_that_is_cancelled_at_the_engine_is_paid_for():
    assert share_after_a_huge_prompt((HUGE, 0)) < 0.03


def test_a_request_that_fails_after_holding_its_room_for_long_is_paid_for():
    assert share_after_a_huge_prompt((0, 0), seconds=30) < 0.03


def test_a_refund_earns_no_credit_over_a_tenant_that_came_meanwhile():
    rig = Rig(slots=1)
    huge = rig.send("a", input_tokens=HUGE)
    rig.send_many(50, "a", input_tokens=2000)
    rig.send_many(50, "b", input_tokens=2000)
    end_unanswered(rig, huge)
    assert rig.tenants(rig.drain()[:40]).count("b") >= 19


@pytest.mark.parametrize("refusal_takes", [0.0, 0.05])
def test_a_stream_of_refused_prompts_does_not_keep_the_pool_from_others(refusal_takes):
    rig = Rig(slots=1, defaultRequestTTL="none")
    rig.send_many(300, "a", input_tokens=HUGE)
    rig.send_many(100, "b", input_tokens=100)
    for _ in range(200):
        (request,) = rig.running
        if rig.arrivals[request].tenant == "a":
            rig.wait(refusal_takes)
            end_unanswered(rig, request)
        else:
            rig.wait(0.1)
            rig.finish(request)
    assert rig.tenants(rig.started).count("b") >= 95
