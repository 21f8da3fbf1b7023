"""Prices and budgets of money, as a user writes them."""

import pytest
from pydantic import ValidationError

from policies.settings import describe
from router.config.keys import hash_of
from serving.config.root import Config
from serving.plan.records import Revision

FREE = {"name": "free", "model": "org/free"}
PRICED = {"name": "chat", "model": "org/chat", "prices": {"input": "0.15", "output": 0.6}}
KEY = {"name": "ann", "hash": hash_of(b"ann")}


def config(*models, **tenant):
    return Config.model_validate({"models": list(models), "tenants": [{"name": "t"} | tenant]})


def test_prices_reach_the_router_also_for_endpoints():
    outside = {"name": "chat", "endpoints": ["http://127.0.0.1:9"], "prices": PRICED["prices"]}
    routing = config(outside, limits={"costPerMonth": 99.5}).routing()
    assert routing.models["chat"].pool_settings.tariff.charge(1000, 100, 500) == (1100, 210_000)


def test_a_new_price_is_no_new_revision():
    dearer = PRICED | {"prices": {"input": 1, "output": 2}}
    before, after = (Revision.of(config(each).models[0], "cpu") for each in (PRICED, dearer))
    assert before == after


@pytest.mark.parametrize(
    ("models", "tenant", "problem"),
    [
        ([FREE], {"limits": {"costPerDay": 5}}, "limits.costPerDay: would never be spent"),
        ([FREE], {"keys": [KEY | {"limits": {"costPerDay": 5}}]}, "keys[0].limits.costPerDay"),
        (
            [FREE, PRICED],
            {"limits": {"costPerDay": 5, "models": [{"name": "free", "costPerMonth": 5}]}},
            "limits.models[0].costPerMonth: would never be spent",
        ),
        ([PRICED], {"limits": {"models": [{"name": "caht"}]}}, "did you mean 'chat'"),
        ([PRICED], {"limits": {"costPerDay": "$5"}}, "with no currency"),
        ([PRICED | {"prices": {"input": 1}}], {}, "prices.output: is required"),
    ],
)
def test_a_mistake_is_one_plain_error(models, tenant, problem):
    with pytest.raises(ValidationError) as raised:
        config(*models, **tenant)
    (line,) = describe(raised.value)
    assert problem in line
