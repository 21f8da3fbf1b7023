"""The `flowControl` section, and how a band's rules follow from it."""

import math

import pytest
from pydantic import ValidationError

from policies.settings import describe
from router.flow.config import FlowControl
from tests.router.flow.harness import ref

LISTED = [{"priority": -10, "maxRequests": 1}, {"priority": 10, "maxRequests": 2}]


@pytest.mark.parametrize(
    ("unlisted", "bounds"),
    [
        ("default", [math.inf, 1, math.inf, math.inf, 2, math.inf]),
        ("floor", [math.inf, 1, 1, 1, 2, 2]),
        ("ceiling", [1, 1, 2, 2, 2, math.inf]),
    ],
)
def test_an_unlisted_band_takes_the_defaults_or_its_neighbours_settings(unlisted, bounds):
    control = FlowControl.model_validate({"priorityBands": LISTED, "unlistedBands": unlisted})
    assert [control.rules_for(p).capacity.requests for p in (-11, -10, -9, 9, 10, 11)] == bounds


def test_a_band_follows_flow_control_unless_it_says_otherwise():
    bands = [{"priority": 1, "defaultRequestTTL": "none"}]
    written = {"defaultRequestTTL": 5, "maxRequestsPerFlow": 7, "priorityBands": bands}
    rules = FlowControl.model_validate(written).rules_for(1)
    assert (rules.ttl, rules.flow_capacity.requests) == (math.inf, 7)


def test_a_model_overrides_key_by_key():
    shared = FlowControl.model_validate({"maxRequests": 5, "defaultRequestTTL": 5, "maxBytes": 5})
    own = FlowControl.model_validate({"defaultRequestTTL": 60, "maxBytes": None})
    merged = shared.overridden_by(own)
    assert (merged.max_requests, merged.default_request_ttl, merged.max_bytes) == (5, 60, 5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_reads_back_what_it_writes():
    bands = [{"priority": 1, "fairnessPolicy": ref("round-robin"), "defaultRequestTTL": "none"}]
    gate = ref("concurrency-limit", maxConcurrency="none")
    control = FlowControl.model_validate({"priorityBands": bands, "saturationController": gate})
    again = FlowControl.model_validate_json(control.model_dump_json())
    assert again.rules_for(1) == control.rules_for(1)
    assert again.saturation_controller.policy.max_concurrency == math.inf


def test_every_error_has_its_path():
    written = {
        "saturationController": ref("concurrency-limit", maxConcurrency=0),
        "priorityBands": [{"priority": 1}, {"priority": 1}, {"priority": 2**31}],
        "defaultRequestTtl": 5,
    }
    with pytest.raises(ValidationError) as caught:
        FlowControl.model_validate(written)
    assert describe(caught.value) == [
        "saturationController.parameters.maxConcurrency: 0 is not allowed here; for no limit, "
        "write none",
        "priorityBands[2].priority: should be less than 2147483648",
        "defaultRequestTtl: unknown key; did you mean 'defaultRequestTTL'?",
        "priorityBands[1].priority: 1 is listed twice",
    ]
