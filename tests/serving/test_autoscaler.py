"""The autoscaler and its policies, over the real flow core in the simulator, and its config."""

import pytest

from policies import ScalingPolicy
from policies.faults import Faults
from router.flow.traffic import Traffic
from serving.autoscaler import Counts, Scaler, Supply
from serving.config.file import ConfigError, parse_args
from serving.config.show import effective
from serving.simulation.simulator import simulate
from serving.simulation.workload import Request, evenly, merge, poisson

# An engine with two slots answers about one of these a second.
LENGTHS = [(50, 28)]
ENGINE = {"engine": "simulated", "engineArgs": {"max-num-seqs": 2, "speed": 0.1}}


class Always(ScalingPolicy):
    """A policy that always wants the same number of replicas."""

    replicas: float

    def desired(self, state, load, now):
        return self.replicas


def config(roles=(ENGINE,), start=1, flow_control=None, **scaling):
    limits = {"minReplicas": 0, "maxReplicas": 12}
    model = {"name": "m", "roles": list(roles), "replicas": start, "autoscaling": limits | scaling}
    objectives = [{"name": "batch", "priority": -1, "ttl": "none"}]
    return parse_args({"models": [model], "objectives": objectives, "flowControl": flow_control})


def run(config, *workloads):
    """Simulate the workloads together, and return the run."""
    return simulate(config, merge(*workloads), report_every=32)


def counts(run, role="server"):
    """Return each number of replicas that a role was scaled to, in order."""
    return [decision.after for _, decision in run.decisions if decision.role == role]


def test_the_first_request_waits_for_a_cold_start_longer_than_its_ttl():
    done = run(config(start=0, flow_control={"defaultRequestTTL": 5}), [Request(3, 50, 28)])
    assert done.results[0].completed and done.results[0].ttft == pytest.approx(60.5, abs=0.5)
    assert [decision.reason for _, decision in done.decisions] == ["first-request"]


@pytest.mark.slow
def test_steady_load_settles_and_does_not_flap():
    done = run(config(start=5), poisson(1.3, 1000, LENGTHS))
    assert counts(done) == sorted(counts(done), reverse=True) and counts(done)[-1] in (2, 3)


def test_a_step_up_is_ordered_once_and_comes_down_only_after_the_delay():
    step = evenly(3, 240, LENGTHS, start=100)
    done = run(config(scaleDownDelay=100), evenly(0.5, 500, LENGTHS), step)
    ups = [at for at, decision in done.decisions if decision.after > decision.before]
    downs = [at for at, decision in done.decisions if decision.after < decision.before]
    assert min(ups) > 100 and max(ups) < 130, "the order stands once the step is measured"
    assert min(downs) > max(ups) + 100
    # 4.1 replicas' work at 80% use, and 3.1 to clear what queues during the cold start.
    assert max(counts(done)) == 9 and counts(done)[-1] == 1
    assert all(result.completed for result in done.results)


def test_rejected_requests_are_load():
    done = run(config(flow_control={"maxRequests": 1}), evenly(4, 150, LENGTHS))
    assert all(result.completed for result in done.results if result.request.arrival > 100)


@pytest.mark.parametrize(("counted", "most"), [(False, 1), (True, 3)])
def test_sheddable_work_adds_replicas_only_if_asked_or_there_are_none(counted, most):
    batch = evenly(3, 100, LENGTHS, objective="batch")
    done = run(config(start=0, maxReplicas=3, scaleForSheddable=counted), batch)
    assert max(counts(done)) == most and all(result.completed for result in done.results)


@pytest.mark.parametrize(
    ("lengths", "rate", "grows"), [((6000, 2), 1.5, "prefill"), ((20, 56), 1.2, "decode")]
)
def test_prefill_and_decode_scale_each_on_its_own_load(lengths, rate, grows):
    roles = [ENGINE | {"name": "prefill"}, ENGINE | {"name": "decode"}]
    if grows == "prefill":
        roles[1]["engineArgs"] = {"speed": 0.1}
    roles = [role | {"autoscaling": {"maxReplicas": 6}} for role in roles]
    split = parse_args({"models": [{"name": "m", "roles": roles}]})
    done = run(split, evenly(rate, 200, [lengths]))
    assert {decision.role for _, decision in done.decisions} == {grows}
    assert done.results[-1].ttft < 3


def test_a_model_with_no_saturation_controller_scales_too():
    ungated = config(flow_control={"saturationController": {"pluginRef": "none"}})
    assert max(counts(run(ungated, evenly(3, 100, LENGTHS)))) >= 4


@pytest.mark.parametrize(("delay", "earliest"), [(0, 0), (30, 30)])
def test_a_metric_is_held_at_its_target(delay, earliest):
    parameters = {"metrics": [{"name": "request-rate", "targetValue": 0.5}], "scaleUpDelay": delay}
    policy = {"pluginRef": "target-metric", "parameters": parameters}
    done = run(config(scalingPolicy=policy, maxReplicas=4), evenly(2, 100, LENGTHS))
    assert counts(done) == [4] and earliest <= done.decisions[0][0] < earliest + 2
    assert done.decisions[0][1].figures["request-rate"] >= 1.9


@pytest.mark.parametrize(("wish", "given"), [(2.5, 3), (1e9, 12), (0, 1)])
def test_a_users_policy_is_kept_within_the_limits(wish, given):
    policy = {"pluginRef": f"{__name__}:Always", "parameters": {"replicas": wish}}
    assert counts(run(config(start=0, scalingPolicy=policy), [Request(1, 5, 5)])) == [given]


def test_a_restart_or_a_silent_router_is_not_idleness():
    spec, scaler = config(scaleDownDelay=10).models[0], Scaler(Faults("m"))
    adopted, supplies = Counts(5, {"server": 1}), {"server": Supply(5)}
    for seconds in (0, 1, 0, 9):
        assert scaler.decide(spec, adopted, supplies, Traffic(seconds)) == (adopted, [])
    after, [decision] = scaler.decide(spec, adopted, supplies, Traffic(2))
    assert (after.groups, decision.reason) == (0, "idle")


def test_a_role_takes_what_it_leaves_unset_from_its_models_autoscaling():
    roles = [
        ENGINE | {"name": "a", "autoscaling": {"maxReplicas": 3}},
        ENGINE | {"name": "b", "autoscaling": {"maxReplicas": 3, "scaleDownDelay": 50}},
    ]
    spec, scaler = config(roles, minReplicas=1, scaleDownDelay=10).models[0], Scaler(Faults("m"))
    counts, supplies = Counts(1, {"a": 3, "b": 3}), {"a": Supply(3), "b": Supply(3)}
    for seconds in (1, 11):
        counts, _ = scaler.decide(spec, counts, supplies, Traffic(seconds))
    assert counts == Counts(1, {"a": 1, "b": 3})
    assert [tuple(role.replica_range) for role in spec.roles] == [(1, 3), (1, 3)]


def plain_config(**keys):
    return parse_args({"models": [{"name": "m", "model": "org/m", **keys}]})


def between(least, most):
    return {"autoscaling": {"minReplicas": least, "maxReplicas": most}}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"autoscaling": {}}, "autoscaling.maxReplicas: is required"),
        (between(3, 2), "autoscaling.minReplicas: is more than maxReplicas"),
        (between(0, 0), "autoscaling.maxReplicas"),
        (between(2, 4) | {"replicas": 1}, "replicas: is the count to start at"),
        ({"roles": [between(2, 4) | {"replicas": 5}]}, "roles[0].replicas: is the count"),
        (between(0, 1) | {"endpoints": ["http://127.0.0.1:1"]}, "autoscaling: has no effect"),
        (
            {"autoscaling": {"maxReplicas": 2, "scalingPolicy": {"pluginRef": "target-metric"}}},
            "parameters.metrics: is required",
        ),
    ],
)
def test_a_mistake_in_the_config_is_named(keys, words):
    with pytest.raises(ConfigError) as raised:
        plain_config(**keys)
    assert words in str(raised.value)


def test_a_model_starts_at_its_minimum_and_is_shown_so():
    assert effective(plain_config(**between(0, 4)))["models"][0]["replicas"] == 0


@pytest.mark.parametrize(
    ("groups", "totals", "expected"),
    [
        (between(0, 3), (0, 0), Counts(0, {"prefill": 1, "decode": 1})),
        (between(0, 3), (1, 4), Counts(1, {"prefill": 1, "decode": 4})),
        (between(0, 3), (1, 6), Counts(2, {"prefill": 1, "decode": 3})),
        (between(0, 3), (99, 1), Counts(3, {"prefill": 2, "decode": 1})),
        ({"replicas": 2}, (3, 99), Counts(2, {"prefill": 2, "decode": 4})),
    ],
)
def test_roles_grow_within_as_few_groups_as_hold_them(groups, totals, expected):
    roles = [{"name": "prefill", **between(1, 2)}, {"name": "decode", **between(1, 4)}]
    spec = plain_config(roles=roles, **groups).models[0]
    assert (
        Counts.for_totals(spec, dict(zip(("prefill", "decode"), totals, strict=True))) == expected
    )
