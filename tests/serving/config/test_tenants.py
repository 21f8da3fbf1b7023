"""The config of tenants: their keys, what they may use, and their limits."""

import pickle
from datetime import UTC, datetime

import pytest

from router.config.keys import hash_of, new_key
from serving.config.file import ConfigError, parse_args
from serving.plan.records import Revision

A = hash_of(b"a")
KEY = new_key()
ALICE = {"name": "alice", "hash": A}
MODEL = {
    "name": "chat",
    "model": "org/m",
    "adapters": [{"name": "support", "source": "org/s"}],
    "objectives": [{"name": "own"}],
}


def config(*tenants, **settings):
    """Return a config with these tenants, named t0, t1 and so on."""
    named = [{"name": f"t{index}"} | tenant for index, tenant in enumerate(tenants)]
    return parse_args({"models": [MODEL], "tenants": named} | settings)


def problem(*tenants, **settings):
    """Return the only error in such a config."""
    with pytest.raises(ConfigError) as raised:
        config(*tenants, **settings)
    (only,) = raised.value.problems
    return only


@pytest.mark.parametrize("expires", ["2030-03-01", "2030-03-01 00:00", "2030-03-01T01:00+01:00"])
def test_a_keys_name_expiry_and_limits_reach_the_router(expires):
    bare = hash_of(b"b")
    key = ALICE | {"expires": expires, "limits": {"tokensPerDay": "2k"}}
    routing = pickle.loads(pickle.dumps(config({"keys": [key, bare]}).routing()))
    assert routing.access.key_names == {A: "alice", bare: bare[7:19]}
    assert routing.access.expiries == {A: datetime(2030, 3, 1, tzinfo=UTC).timestamp()}
    assert routing.key_limits["t0", "alice"].tokens_per_day == 2000


def test_a_hash_is_read_in_any_letter_case():
    assert config({"keys": [f" {A.upper()}\n"]}).routing().access.owners == {A: "t0"}


@pytest.mark.parametrize("written", ["hunter2", "sha256:hunter2", A[7:], A[:-1], 31337, [A]])
def test_only_a_hash_is_accepted_and_the_error_does_not_quote_the_value(written):
    message = problem({"keys": [written]})
    assert message.startswith("tenants[0].keys[0]: should be sha256:")
    assert str(written) not in message


@pytest.mark.parametrize("tenant", [{KEY: None}, {"models": [KEY]}, {"keys": KEY}, {"key": KEY}])
def test_an_error_does_not_quote_a_key_that_is_in_the_wrong_place(tenant):
    assert KEY not in problem(tenant)


@pytest.mark.parametrize(
    ("tenants", "settings", "words"),
    [
        ([{"keys": [A]}, {"keys": [A.upper()]}], {}, "tenants[1].keys[0]: is also a key of"),
        ([{"keys": [A]}, {"keys": [ALICE]}], {}, "tenants[1].keys[0]: is also a key of"),
        ([{"keys": [A, ALICE]}], {}, "keys[1]: is listed already, by another name"),
        ([{"keys": [ALICE, ALICE | {"hash": hash_of(b"b")}]}], {}, "'alice' is listed twice"),
        ([{"keys": [ALICE | {"name": KEY}]}], {}, "keys[0].name: should say whose key it is"),
        ([{"keys": [ALICE | {"hash": KEY}]}], {}, "keys[0].hash: should be sha256:"),
        ([{"keys": [ALICE | {"expires": "03/04/2030"}]}], {}, "expires: should be a date"),
        ([{"keys": [ALICE | {"limit": {}}]}], {}, "did you mean 'limits'"),
        ([{"keys": [A]}], {"auth": "none"}, "auth: is none, but tenants have keys"),
        ([{"keys": [hash_of(b"")]}], {}, "an empty key"),
        ([{"models": ["chta"]}], {}, "models[0]: there is no model 'chta'; did you mean 'chat'"),
        ([{"objectives": ["own", "x"]}], {}, "objectives[1]: there is no objective 'x'"),
        ([], {"auth": False}, "auth: should be 'auto', 'keys' or 'none'"),
        ([], {"allowedMediaDomains": ["https://a.example"]}, "no scheme"),
        ([], {"allowedMediaDomains": ["*.example"]}, "one host"),
    ],
)
def test_a_mistake_in_keys_or_access_is_named(tenants, settings, words):
    assert words in problem(*tenants, **settings)


def test_a_tenant_may_list_adapters_aliases_and_a_models_own_objective():
    tenant = {"models": ["support", "any"], "objectives": ["own"]}
    access = config(tenant, aliases=[{"name": "any", "targets": [{"model": "chat"}]}])
    assert access.routing().access.models == {"t0": ["support", "any"]}


@pytest.mark.parametrize(("auth", "owners"), [("auto", None), ("none", None), ("keys", {})])
def test_with_no_key_listed_only_auth_keys_requires_one(auth, owners):
    assert config({"keys": []}, auth=auth).routing().access.owners == owners


def test_limits_and_token_weights_reach_the_router_also_for_endpoints():
    model = {"name": "chat", "endpoints": ["http://127.0.0.1:9"], "tokenWeights": {"output": 4}}
    limits = {"tokensPerMonth": "2G", "objectives": [{"name": "batch", "concurrency": 8}]}
    routing = config({"limits": limits}, models=[model], objectives=[{"name": "batch"}]).routing()
    assert routing.limits["t0"].tokens_per_month == 2 * 10**9
    assert routing.limits["t0"].objectives[0].concurrency == 8
    assert routing.models["chat"].pool_settings.token_weights.cost(1, 1) == 5


def test_changing_token_weights_restarts_no_engine():
    [plain] = config().models
    [weighted] = config(models=[MODEL | {"tokenWeights": {"input": 2}}]).models
    assert Revision.of(plain, "cpu") == Revision.of(weighted, "cpu")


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
def test_a_mistake_in_limits_is_named(limits, message):
    line = problem({"limits": limits}, objectives=[{"name": "batch"}])
    assert line.startswith("tenants[0].limits.") and message in line


@pytest.mark.parametrize(
    ("settings", "apart"),
    [
        ({}, False),
        ({"auth": "keys"}, True),
        ({"tenants": [{"name": "t", "keys": [hash_of(b"a")]}]}, True),
        ({"auth": "keys", "isolatePrefixCaches": False}, False),
        ({"isolatePrefixCaches": True}, True),
    ],
)
def test_prefix_caches_are_apart_once_there_are_keys(settings, apart):
    config = parse_args({"models": [{"name": "chat", "model": "m"}], **settings})
    assert config.routing().access.isolate_prefix_caches is apart
