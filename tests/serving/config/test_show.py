"""Showing a config, and the differences between two."""

import pytest

from router.config.keys import hash_of
from serving.config.file import ConfigError, parse_args
from serving.config.show import differences, effective
from tests.serving.config.test_root import with_model, with_role


def test_a_secret_written_in_the_config_is_never_shown():
    def config(secret):
        args = with_role(env={"HF_TOKEN": secret, "MAX_TOKENS": 5, "KEY": {"fromEnv": "SOURCE"}})
        args["models"].append({"name": "other", "endpoints": ["http://h"], "apiKey": secret})
        return parse_args(args)

    shown = str(effective(config("s3cret")))
    changes = differences(config("s3cret"), config("s3cret-too"))

    assert "s3cret" not in shown + str(changes)
    assert "'MAX_TOKENS': '5'" in shown and "SOURCE" in shown
    assert len(changes) == 2


def test_a_copy_of_what_is_shown_keeps_caches_apart_once_it_has_keys():
    def is_apart(**written):
        copy = effective(parse_args(with_model() | written))
        copy["tenants"] = [{"name": "t", "keys": [hash_of(b"a")]}]
        access = parse_args(copy).routing().access
        assert access.owners
        return access.isolate_prefix_caches

    assert is_apart() and not is_apart(isolatePrefixCaches=False)


def test_differences_go_by_name_and_ignore_spelling():
    old = with_model(drainTimeout="10m") | {"tenants": [{"name": "b"}]}
    new = with_model(drainTimeout=600) | {"tenants": [{"name": "a"}, {"name": "b", "weight": 2}]}
    assert differences(parse_args(old), parse_args(new)) == [
        "tenants.b.weight: 1.0 -> 2.0",
        'tenants.a: added {"name": "a", "weight": 1.0}',
    ]


def test_rotating_a_key_shows_which_is_added_and_which_removed():
    def config(key):
        return parse_args(with_model() | {"tenants": [{"name": "t", "keys": [key]}]})

    old = hash_of(b"a")
    new = hash_of(b"b")
    assert differences(config(old), config(new)) == [
        f"tenants.t.keys: added {new[:15]}...",
        f"tenants.t.keys: removed {old[:15]}...",
    ]


@pytest.mark.parametrize(
    "role",
    [
        lambda secret: {"command": ["serve", "--hf-token", secret]},
        lambda secret: {"command": ["sh", "-c", f"{'x ' * 50}; serve --api-key={secret}"]},
        lambda secret: {"engineArgs": {"model-loader-extra-config": {"secret_key": secret}}},
        lambda secret: {"env": {"HF_ENDPOINT": f"https://me:{secret}@mirror"}},
        lambda secret: {"runtimeEnv": {"env_vars": {"db_password": secret}}},
    ],
)
def test_a_secret_is_hidden_wherever_it_is_and_a_hidden_one_is_not_taken_back(role):
    old, new = (parse_args(with_role(**role(secret))) for secret in ("s3cret-1", "s3cret-2"))
    (line,) = differences(old, new)
    assert "s3cret" not in line + str(effective(new))
    with pytest.raises(ConfigError, match="<hidden> in place of a secret"):
        parse_args(effective(new))


def test_of_a_long_value_only_the_parts_that_differ_are_shown():
    def config(size, last):
        words = ["serve", *map(str, range(40)), "--size", size, *map(str, range(40)), last]
        return parse_args(with_role(command=words))

    (line,) = differences(config("8", "a"), config("16", "b"))
    assert line.partition(": ")[2] == (
        '..."39", "--size", "8", "0", "1",... -> ..."39", "--size", "16", "0", "1",...; '
        '..."38", "39", "a"] -> ..."38", "39", "b"]'
    )


def test_a_named_key_goes_by_its_name():
    def config(*keys):
        return parse_args(with_model() | {"tenants": [{"name": "t", "keys": list(keys)}]})

    ann = {"name": "ann", "hash": hash_of(b"a")}
    assert differences(config(), config(ann))[0] == "tenants.t.keys: added ann"
    (line,) = differences(config(ann), config(ann | {"expires": "2030-03-01"}))
    assert line.startswith("tenants.t.keys.ann.expires: added")
