from tests.router.flow.harness import busy_rig, ref


def test_with_fcfs_it_is_one_line():
    rig = busy_rig(fairnessPolicy=ref("global-strict"), orderingPolicy=ref("fcfs"))
    for tenant in "aaabac":
        rig.send(tenant)
    assert rig.tenants(rig.drain()) == "_aaabac"


def test_deadlines_compete_across_tenants_as_heads_change():
    rig = busy_rig(fairnessPolicy=ref("global-strict"))
    last, third = rig.send("a", ttft=9), rig.send("b", ttft=5)
    first, second = rig.send("a", ttft=2), rig.send("c", ttft=3)
    rig.finish(rig.send("b", ttft=1))
    assert rig.drain() == [0, first, second, third, last]
