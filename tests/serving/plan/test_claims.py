"""Who holds the GPUs when they are too few: by band, then by tenant, then by likely use."""

import pytest

from tests.serving.plan.world import Town, on_demand

COLD = ["x", "y", "z"]


def chat_on_every_gpu(priority, tenant="t", least=1, full=True, **keys):
    town = Town(4, full=full).apply(
        on_demand("chat", wants=4, least=least, **keys), *(on_demand(name, **keys) for name in COLD)
    )
    town.steady["chat"] = {"priority": priority, "tenant": tenant}
    town.until(lambda: town.awake() == ["chat"] * 4)
    return town


@pytest.mark.parametrize("keys", [{}, {"sleep": True, "replicas": 0}])
def test_sheddable_work_takes_no_gpu_from_a_busy_higher_band(keys):
    town = chat_on_every_gpu(10, least=0, **keys)
    for _ in range(16):
        for name in COLD:
            town.send(name, priority=-1)
        town.run(5)
    assert town.awake() == ["chat"] * 4 and not town.handovers()


def test_a_higher_band_takes_all_that_it_needs_but_a_written_minimum():
    town = chat_on_every_gpu(0)
    town.apply(on_demand("chat", wants=4, least=1), on_demand("urgent", wants=4))
    town.steady["urgent"] = {"priority": 5}
    assert town.run(60).awake() == ["chat", "urgent", "urgent", "urgent"]
    assert town.handovers() == [("chat", "urgent", "priority")] * 3
    town.restart_fleet()
    text = str(town.state.servings["chat"].handovers[0])
    assert text.endswith("was ended for urgent, which had work of a higher priority")


def test_an_urgent_request_takes_the_only_gpu_of_sheddable_work_without_waiting_for_a_node():
    town = Town(1, full=False).apply(on_demand("batch"), on_demand("chat"))
    town.steady["batch"] = {"priority": -1}
    assert town.run(10).ask("chat") < 15
    town.full = True
    assert town.run(50).awake() == ["chat"], "a pause is not the end of its work"
    assert town.run(30).awake() == ["batch"]
    assert town.handovers() == [("batch", "chat", "priority"), ("chat", "batch", "idle")]


def test_a_trickle_of_urgent_requests_speaks_for_one_replica():
    town = chat_on_every_gpu(0, least=0)
    town.apply(on_demand("chat", wants=4), on_demand("other", wants=4))
    town.steady["other"] = {"priority": 5}
    for _ in range(12):
        town.send("chat", priority=10).run(5)
    assert town.awake() == ["chat", "other", "other", "other"]


def test_a_tenant_gets_its_share_and_no_more_however_many_models_it_uses():
    town = chat_on_every_gpu(0, tenant="one", least=0)
    town.steady |= {name: {"tenant": "many"} for name in COLD}
    assert town.run(90).awake().count("chat") == 2
    assert [why for *_, why in town.handovers()] == ["first-replica"] * 2


def test_two_tenants_busy_models_end_up_level_and_stay_so():
    town = chat_on_every_gpu(0, tenant="early", least=0)
    town.apply(on_demand("chat", wants=4), on_demand("other", wants=4))
    town.steady["other"] = {"tenant": "late"}
    assert town.run(120).awake() == ["chat", "chat", "other", "other"]
    assert [why for *_, why in town.handovers()] == ["first-replica", "fair-share"]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(("uses", "stays"), [("ba", "a"), ("b" * 9 + "a", "b")])
def test_the_idle_model_least_likely_to_be_used_next_goes_first(order, uses, stays):
    town = Town(2).apply(*map(on_demand, [*order, "new"]))
    for name in uses:
        town.ask(name)
    town.run(15).ask("new")
    assert town.awake() == [stays, "new"]


def test_a_replica_that_only_waits_out_its_delay_takes_nothing():
    town = Town(1).apply(on_demand("a"), on_demand("b"))
    town.ask("a")
    town.ask("b")
    assert town.run(120).handovers() == [("a", "b", "idle")]
