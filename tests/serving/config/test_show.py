"""Showing a config, and the differences between two."""

from router.config.keys import hash_of
from serving.config.file import parse_args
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
