import pytest
from pydantic import ValidationError

from policies.settings import describe
from serving.config.root import Config
from serving.plan.records import Revision

MODEL = {"name": "chat", "model": "org/chat"}


def parse(limits=None, model=MODEL):
    tenants = [{"name": "t", "limits": limits}]
    args = {"models": [model], "objectives": [{"name": "batch"}], "tenants": tenants}
    return Config.model_validate(args)


def test_limits_and_weights_reach_the_router_also_for_endpoints():
    model = {"name": "chat", "endpoints": ["http://127.0.0.1:9"], "tokenWeights": {"output": 4}}
    limits = {"tokensPerMonth": "2G", "objectives": [{"name": "batch", "concurrency": 8}]}
    routing = parse(limits, model).routing()
    assert routing.limits["t"].tokens_per_month == 2 * 10**9
    assert routing.limits["t"].objectives[0].concurrency == 8
    assert routing.models["chat"].pool_settings.token_weights.cost(1, 1) == 5


def test_weights_restart_no_engine():
    plain, weighted = (parse(model=MODEL | extra) for extra in ({}, {"tokenWeights": {"input": 2}}))
    assert Revision.of(plain.models[0], "cpu") == Revision.of(weighted.models[0], "cpu")


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"concurrency": 0}, "concurrency: 0 is not allowed here; for no limit, write none"),
        ({"tokensPerDay": "2E"}, "tokensPerDay: should be at most 1P"),
        ({"tokenPerMinute": 1}, "did you mean 'tokensPerMinute'?"),
        ({"objectives": [{"name": "bach"}]}, "objectives[0].name: there is no objective 'bach'"),
        ({"objectives": [{"name": "batch"}] * 2}, "'batch' is listed twice"),
    ],
)
def test_a_mistake_is_named(limits, message):
    with pytest.raises(ValidationError) as error:
        parse(limits)
    (line,) = describe(error.value)
    assert line.startswith("tenants[0].limits.") and message in line
