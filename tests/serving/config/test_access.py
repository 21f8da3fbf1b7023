import pytest

from router.config.keys import hash_of, new_key
from serving.config.file import ConfigError, parse_args
from serving.config.show import differences

A, B = hash_of(b"a"), hash_of(b"b")
KEY = new_key()
MODEL = {
    "name": "chat",
    "model": "org/m",
    "adapters": [{"name": "support", "source": "org/s"}],
    "objectives": [{"name": "own"}],
}


def config(*tenants, **settings):
    named = [{"name": f"t{index}"} | tenant for index, tenant in enumerate(tenants)]
    return parse_args({"models": [MODEL], "tenants": named} | settings)


def problem(*tenants, **settings):
    with pytest.raises(ConfigError) as raised:
        config(*tenants, **settings)
    (only,) = raised.value.problems
    return only


def test_a_hash_is_read_in_any_letter_case():
    assert config({"keys": [f" {A.upper()}\n"]}).routing().access.owners == {A: "t0"}


@pytest.mark.parametrize("written", ["hunter2", "sha256:hunter2", A[7:], A[:-1], 31337, [A]])
def test_only_a_hash_is_taken_and_nothing_else_is_repeated(written):
    message = problem({"keys": [written]})
    assert message.startswith("tenants[0].keys[0]: should be sha256:")
    assert str(written) not in message


@pytest.mark.parametrize("tenant", [{KEY: None}, {"models": [KEY]}, {"keys": KEY}, {"key": KEY}])
def test_a_key_in_the_wrong_place_is_not_repeated_either(tenant):
    assert KEY not in problem(tenant)


@pytest.mark.parametrize(
    ("tenants", "settings", "words"),
    [
        ([{"keys": [A]}, {"keys": [A.upper()]}], {}, "tenants[1].keys[0]: is also a key of"),
        ([{"keys": [A]}], {"auth": "none"}, "auth: is none, but tenants have keys"),
        ([{"keys": [hash_of(b"")]}], {}, "an empty key"),
        ([{"models": ["chta"]}], {}, "models[0]: there is no model 'chta'; did you mean 'chat'"),
        ([{"objectives": ["own", "x"]}], {}, "objectives[1]: there is no objective 'x'"),
        ([], {"auth": False}, "auth: should be 'auto', 'keys' or 'none'"),
        ([], {"allowedMediaDomains": ["https://a.example"]}, "no scheme"),
        ([], {"allowedMediaDomains": ["*.example"]}, "one host"),
    ],
)
def test_a_mistake_is_named(tenants, settings, words):
    assert words in problem(*tenants, **settings)


def test_a_tenant_may_list_adapters_aliases_and_a_models_own_objective():
    tenant = {"models": ["support", "any"], "objectives": ["own"]}
    access = config(tenant, aliases=[{"name": "any", "targets": [{"model": "chat"}]}])
    assert access.routing().access.models == {"t0": ["support", "any"]}


@pytest.mark.parametrize(("auth", "owners"), [("auto", None), ("none", None), ("keys", {})])
def test_with_no_key_only_auth_closes_the_door(auth, owners):
    assert config({"keys": []}, auth=auth).routing().access.owners == owners


def test_a_rotation_shows_which_key_goes():
    assert differences(config({"keys": [A]}), config({"keys": [B]})) == [
        f"tenants.t0.keys: added {B[:15]}...",
        f"tenants.t0.keys: removed {A[:15]}...",
    ]
