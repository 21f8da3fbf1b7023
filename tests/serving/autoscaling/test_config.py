import pytest

from serving.autoscaler import Counts
from serving.config.file import ConfigError, parse_args
from serving.config.show import effective


def config(**keys):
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
def test_a_mistake_is_named(keys, words):
    with pytest.raises(ConfigError) as raised:
        config(**keys)
    assert words in str(raised.value)


def test_it_starts_at_the_minimum_and_is_shown_so():
    assert effective(config(**between(0, 4)))["models"][0]["replicas"] == 0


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
    spec = config(roles=roles, **groups).models[0]
    assert Counts.holding(spec, dict(zip(("prefill", "decode"), totals, strict=True))) == expected
