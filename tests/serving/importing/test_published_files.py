"""Importing the files in EPP's and Kthena's own guides, which are kept outside this project."""

from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from serving.cli.main import app
from serving.config.file import parse_args
from tests.serving.importing.importer import SERVED, imported, invoke, refusal

FOLDER = Path(__file__).parents[4] / "shared/compat"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the files are not in ../shared/compat")


def epp(*numbers):
    return [next((FOLDER / "epp").glob(f"{number:02}-*")) for number in numbers]


@pytest.mark.parametrize(
    ("name", "model", "entries", "workers", "gpus", "gang"),
    [
        ("gpu-kvcache-aware", "Qwen/Qwen3-0.6B", 1, 0, 1, 1),
        ("gpu-pd-disaggregation", "Qwen/Qwen3-0.6B", 2, 0, 2, 2),
        ("multi-node", "meta-llama/Llama-3.1-405B-Instruct", 2, 2, 32, 2),
        ("gangPolicy", None, 4, 4, 0, 6),
        ("rollingupdate", None, 8, 8, 0, 4),
    ],
)
def test_a_model_serving_keeps_its_counts(name, model, entries, workers, gpus, gang):
    [spec] = parse_args(imported(FOLDER / f"modelserving/{name}.yaml").args).models
    replicas = [role for role in spec.roles for _ in range(role.replicas * spec.replicas)]
    least = spec.gang_policy.min_role_replicas
    assert spec.model == model
    assert len(replicas) == entries
    assert sum(role.worker_replicas for role in replicas) == workers
    assert sum(bundle.gpus for role in replicas for bundle in role.bundles("gpu")) == gpus
    assert sum(least.get(r.name, r.replicas) * (1 + r.worker_replicas) for r in spec.roles) == gang


def test_a_model_serving_with_no_roles_is_refused():
    assert "spec.template.roles: needs 1 to 4" in refusal(FOLDER / "modelserving/plugins-demo.yaml")


def test_flow_control_gives_each_objective_its_bands_capacity():
    config = parse_args(imported(*epp(4, 5), *SERVED).args)
    control = config.flow_control
    assert (control.max_requests, control.max_bytes) == (1000, 10 * 2**30)
    assert control.saturation_controller.policy.max_concurrency == 132
    bounds = [control.rules_for(each.priority).capacity for each in config.objectives]
    assert [(bound.requests, bound.bytes) for bound in bounds] == [
        (500, 1e9),
        (200, 1e9),
        (50, 1e9),
    ]


def test_holdback_ranks_band_zero_too():
    bands = imported(*epp(7), *SERVED).args["flowControl"]["priorityBands"]
    assert [band.get("ceiling", 1) for band in bands] == [1, 0.917, 0.833, 0.75, 0.667, 0.583, 0.5]


def test_two_detectors_both_apply():
    gate = parse_args(imported(*epp(8), *SERVED).args).flow_control.saturation_controller.policy
    assert (gate.max_concurrency, gate.queue_depth_threshold, gate.kv_cache_util_threshold) == (
        32,
        5,
        1,
    )


@pytest.mark.parametrize("numbers", [(1, 2), (3,), (4, 5), (6,), (7,), (8,)])
def test_the_output_passes_check(numbers, tmp_path):
    (file := tmp_path / "app.yaml").write_text(invoke(*epp(*numbers), *SERVED).stdout)
    done = CliRunner().invoke(app, ["check", str(file)])
    assert done.exit_code == 0 and yaml.safe_load(done.stdout)["models"][0]["name"] == "base"
