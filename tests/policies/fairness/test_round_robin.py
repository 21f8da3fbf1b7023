import pytest

from tests.router.flow.harness import Client, Load, Rig, busy_rig, ref


@pytest.mark.parametrize(("policy", "share"), [("round-robin", 0.5), ("global-strict", 0.9)])
def test_a_flood_gets_one_turn_like_anyone(policy, share):
    rig = Rig(slots=2, fairnessPolicy=ref(policy), weights={"flood": 5})
    shares = Load(rig, Client("flood", threads=90), Client("light", threads=10)).run(2500)
    assert shares["flood"] == pytest.approx(share, abs=0.02)


def test_a_flow_that_empties_leaves_the_ring():
    rig = busy_rig(fairnessPolicy=ref("round-robin"))
    for tenant in "aaabcc":
        rig.send(tenant)
    assert rig.tenants(rig.drain()) == "_abcaca"


def test_a_cancel_does_not_use_up_a_turn():
    rig = busy_rig(fairnessPolicy=ref("round-robin"))
    cancelled, *_ = [rig.send(tenant) for tenant in "aab"]
    rig.finish(cancelled)
    assert rig.tenants(rig.drain()) == "_ab"
