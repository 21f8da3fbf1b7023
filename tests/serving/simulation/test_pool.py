"""Several models on a pool of GPUs, through the real flow core, autoscaler and planner."""

import pytest

from serving.config.file import parse_args
from serving.simulation import Request, by_model, evenly, merge, simulate

OBJECTIVES = [{"name": "urgent", "priority": 10}, {"name": "batch", "priority": -1}]


def model(name, most=1, engine_args=None, gpus=None, **keys):
    role = {"engine": "simulated", "engineArgs": engine_args or {}, "resources": {"gpus": gpus}}
    scaling = {"minReplicas": 0, "maxReplicas": most}
    return {"name": name, "roles": [role], "autoscaling": scaling, **keys}


def run(models, workload, gpus, **keys):
    config = parse_args({"models": models, "objectives": OBJECTIVES, **keys})
    return simulate(config, workload, gpus=gpus, cold_start=20)


@pytest.mark.parametrize(
    ("engine_args", "swap"), [({}, 4), ({"sleep-seconds": 5, "wake-seconds": 1}, 6)]
)
def test_a_request_waits_for_one_swap(engine_args, swap):
    models = [model(name, engine_args=engine_args, sleep=True, replicas=1) for name in "ab"]
    asked = [Request(20 * n, 10, 1, model=name) for n, name in enumerate("abba")]
    result = run(models, asked, gpus=1)
    assert [each.ttft for each in result.results[1:]] == pytest.approx([swap, 0, swap], abs=0.8)
    assert result.replica_seconds == pytest.approx(result.duration) and not result.cold_starts


def test_a_swap_loses_the_prefix_cache():
    models = [model(name, sleep=True, replicas=1) for name in "ab"]
    asked = [Request(9 * n, 600, 1, model=name, prefix_ids=(1,)) for n, name in enumerate("aaba")]
    cached = [each.cached_tokens for each in run(models, asked, gpus=1).results]
    assert cached == [0, 512, 0, 0]


@pytest.mark.parametrize(("gpus", "wakes"), [(3, 2), (4, 0)])
def test_an_engine_takes_all_its_gpus(gpus, wakes):
    models = [model(name, gpus=2, sleep=True, replicas=1) for name in "ab"]
    asked = [Request(9 * n, 10, 1, model=name) for n, name in enumerate("ab")]
    assert run(models, asked, gpus).wakes == wakes


@pytest.mark.slow
@pytest.mark.parametrize("sleep", [False, True])
@pytest.mark.parametrize(("objective", "is_served"), [("batch", False), ("urgent", True)])
def test_only_a_higher_band_takes_a_busy_models_gpu_at_once(sleep, objective, is_served):
    models = [model("chat", replicas=1, sleep=sleep), model("cold", replicas=0, sleep=sleep)]
    chat = evenly(2, 45, [(10, 2)], model="chat")
    cold = evenly(0.2, 5, [(10, 2)], start=2, model="cold", objective=objective)
    [result] = by_model(run(models, merge(chat, cold), gpus=1).results)["cold"]
    assert (result.completed and result.ended_at < 45) == is_served


@pytest.mark.slow
def test_tenants_weights_divide_the_gpus():
    busy = {"metrics": [{"name": "request-rate", "targetValue": 0.1}]}
    models = [model(name, most=4, replicas=count) for name, count in (("a", 4), ("b", 0))]
    for each in models:
        each["autoscaling"]["scalingPolicy"] = {"pluginRef": "target-metric", "parameters": busy}
    asked = merge(*(evenly(2, 120, [(10, 2)], model=name, tenant=name) for name in "ab"))
    result = run(models, asked, gpus=4, tenants=[{"name": "b", "weight": 3}])
    assert result.handovers == {"first-replica": 1, "fair-share": 2}
