import pytest
from pydantic import ValidationError

from router.flow.config import FlowControl
from tests.router.flow.harness import Client, Load, Rig


def filled(*seen, after=0, **settings):
    """How many of 20 slots band 0 takes, some time after these bands were seen."""
    rig = Rig(slots=20, **settings)
    for priority in seen:
        rig.finish(rig.send(priority=priority))
    rig.wait(after)
    rig.send_many(30)
    return len(rig.running)


def test_room_is_kept_only_while_higher_bands_have_lately_been_seen():
    assert [filled(), filled(-1), filled(1), filled(1, 2), filled(1, 2, 3)] == [20, 20, 17, 15, 15]
    assert [filled(1, after=29), filled(1, after=31)] == [17, 20]
    assert filled(1, headroom=False) == 20


def test_a_ceiling_holds_whatever_has_been_seen():
    assert filled(priorityBands=[{"priority": 0, "ceiling": 0.5}]) == 10
    assert filled(1, priorityBands=[{"priority": 0, "ceiling": 1}]) == 20


def test_an_idle_replica_takes_one_request_above_any_ceiling():
    assert filled(priorityBands=[{"priority": 0, "ceiling": 0.001}]) == 1


@pytest.mark.parametrize("priority", [0, -1], ids=["plain", "sheddable"])
@pytest.mark.parametrize("share", [None, 0.1, 0.4])
def test_min_share_is_what_a_band_gets_under_a_flood(share, priority):
    rig = Rig(slots=8, priorityBands=[{"priority": priority, "minShare": share}])
    shares = Load(rig, Client("high", priority=5), Client("low", priority=priority)).run(400)
    assert shares["low"] == pytest.approx(share or 0, abs=0.02)
    assert rig.pausing == []


def test_time_alone_in_the_pool_is_no_debt_against_min_share():
    rig = Rig(slots=8, priorityBands=[{"priority": 0, "minShare": 0.25}])
    load = Load(rig, Client("high", priority=5, start=300), Client("low"))
    load.run(320)
    assert load.run(200)["low"] == pytest.approx(0.25, abs=0.03)


def test_the_shares_cannot_exceed_the_whole():
    bands = [{"priority": priority, "minShare": 0.6} for priority in (0, 1)]
    with pytest.raises(ValidationError, match="add up to more than 1"):
        FlowControl.model_validate({"priorityBands": bands})
