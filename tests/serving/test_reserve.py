"""Replicas that no waiting request needs: those for jobs, behind fallbacks, and asleep."""

import pytest

from policies import JobLoad, ScalingPolicy, Tokens
from policies.faults import Faults
from router.flow.events import JobLeft, Outlook, OutlookChanged
from router.flow.traffic import Traffic
from serving.autoscaler import Counts, Scaler, Supply
from serving.config.file import parse_args
from tests.router.flow.harness import MODEL, Rig


class OneForEachJob(ScalingPolicy):
    def desired(self, state, load, now):
        return 0

    def reserve(self, state, load, now):
        return len(load.jobs)


def spec(most=4, sleep=False, **scaling):
    scaling |= {"minReplicas": 0, "maxReplicas": most}
    model = {"name": "m", "model": "org/m", "sleep": sleep, "autoscaling": scaling}
    return parse_args({"models": [model]}).models[0]


def line(rig, lines, job="j"):
    return rig.send(priority=-1, ttl=1e9, input_tokens=100, job_left=JobLeft(job, lines, 600))


def test_the_traffic_has_a_jobs_work_by_its_own_lines_until_none_is_open():
    rig = Rig()
    chat = rig.send(input_tokens=5)
    rig.progress(chat, 5, 900)
    rig.finish(chat)
    first, second, third = line(rig, 1000), line(rig, 1000), line(rig, 999)
    rig.progress(first, 100, 20)
    rig.finish(first)
    rig.wait(100)
    assert rig.core.take_traffic(MODEL, rig.now).jobs == (
        JobLoad(Tokens(99_900, 19_980), 500, True),
    )
    rig.finish(second)
    assert not rig.core.take_traffic(MODEL, rig.now).jobs[0].queued
    rig.finish(third)
    assert not rig.core.take_traffic(MODEL, rig.now).jobs


def test_a_job_starts_a_model_from_zero():
    rig = Rig(replicas=())
    rig.core.take_traffic(MODEL, rig.now)
    line(rig, 1000)
    rig.wait(1)
    traffic = rig.core.take_traffic(MODEL, rig.now)
    model = spec()
    counts, _ = Scaler(Faults("m")).decide(
        model, Counts.first(model), {"server": Supply()}, traffic
    )
    assert counts.groups == 1


@pytest.mark.parametrize("wakes", [True, False])
def test_a_model_that_a_fallback_covers_is_waited_for_until_it_wakes_but_not_for_ever(wakes):
    rig = Rig(replicas=())
    rig.event(OutlookChanged(MODEL, Outlook(patience=600, sleep="asleep")))
    rig.send(leaves_if=("cold",))
    assert not rig.open_requests()
    rig.core.take_traffic(MODEL, rig.now)
    rig.wait(30)
    traffic = rig.core.take_traffic(MODEL, rig.now)
    assert (traffic.firm.queued, traffic.busy, len(traffic.tenants)) == (1, True, 1)
    rig.set_replicas("a") if wakes else rig.wait(100)
    assert not rig.core.take_traffic(MODEL, rig.now).busy


def sleepers_after(model, *periods):
    """Return a sleeping model's count after each period, which is a `Traffic` and a `Supply`."""
    scaler, counts = Scaler(Faults("m")), Counts.first(model)
    for traffic, supply in periods:
        counts, _ = scaler.decide(model, counts, {"server": supply}, traffic)
        yield counts.groups


def test_a_sleeping_model_has_two_engines_until_it_has_been_idle_for_a_day():
    used, idle = (Traffic(12 * 3600, busy=True), Supply(2)), (Traffic(13 * 3600), Supply(2))
    assert list(sleepers_after(spec(sleep=True), used, used, used, idle, idle)) == [2, 2, 2, 2, 0]
    brief = spec(sleep=True, scaleDownDelay="1h")
    assert list(sleepers_after(brief, used, used, idle)) == [2, 1, 0]
    assert Counts.first(spec(most=1, sleep=True)).groups == 1


def test_a_sleeping_model_gives_up_a_second_engine_that_has_nowhere_to_go():
    stuck = Traffic(1), Supply(unplaceable=2)
    assert list(sleepers_after(spec(sleep=True), stuck, stuck)) == [1, 1]


def test_a_reserve_adds_replicas_up_to_the_maximum_that_have_no_claim_on_others_gpus():
    model, scaler = (
        spec(scalingPolicy={"pluginRef": f"{__name__}:OneForEachJob"}),
        Scaler(Faults("m")),
    )
    traffic = Traffic(1, busy=True, jobs=(JobLoad(Tokens(), 1, True),) * 9)
    counts, [decision] = scaler.decide(
        model, Counts(1, {"server": 1}), {"server": Supply(1)}, traffic
    )
    assert (counts.groups, decision.reason, scaler.needed) == (4, "reserve", {"server": 1})
