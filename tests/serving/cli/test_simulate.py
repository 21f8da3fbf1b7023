"""`sluice simulate`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from serving.cli.main import app
from tests.serving.simulation.configs import NO_GATE, args, limit

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    objectives = [{"name": "quick", "ttft": "100ms"}]
    for name, gate in (("one", limit(1)), ("open", NO_GATE), ("default", None)):
        served = {"import_path": "serving.app:build", "args": args(gate, objectives=objectives)}
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"applications": [served]}))
    Path("burst.csv").write_text("arrival_s,input_tokens,output_tokens\n" + "0,100,50\n" * 3)
    Path("late.csv").write_text("arrival_s,input_tokens,output_tokens\n20,100,1\n")


def run(line, *more):
    return CliRunner().invoke(app, ["simulate", *line.split(), *more], catch_exceptions=False)


def figures(line):
    """Run the command, and return the JSON of each config by its name."""
    return json.loads(run(f"{line} --json").stdout)["configs"]


def test_the_command_runs_with_no_trace():
    result = run("default.yaml --duration 11s")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("Simulated", "bulk", "chat", "search"))
    assert "Simulating default" in result.stderr


def test_configs_are_compared_on_the_same_workload():
    configs = figures("one.yaml burst.csv --compare open.yaml --objective quick")
    assert {name: each["total"]["onTime"] for name, each in configs.items()} == {
        "one": 1,
        "open": 3,
    }


def test_preemptions_are_shown_and_follow_the_scheduler_plugin():
    for name, has_plugin in (("with", True), ("without", False)):
        role = {"engine": "simulated", "schedulerPlugin": has_plugin}
        settings = args(model={"roles": [role | {"engineArgs": {"max-num-seqs": 4}}]})
        served = {"import_path": "serving.app:build", "args": settings}
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"applications": [served]}))
    header = "arrival_s,input_tokens,output_tokens,tenant,streamed\n"
    Path("held.csv").write_text(header + "0,100,400,heavy,false\n" * 8 + "1,100,5,light,true\n")
    line = "with.yaml held.csv --compare without.yaml"
    assert [each["enginePreemptions"] for each in figures(line).values()] == [1, 0]
    assert "with: 1 preempted inside engines" in run(line).stdout


def test_an_option_for_one_file_wins_over_that_for_all():
    [one] = figures("one.yaml burst.csv late.csv --tenant 1=a --speed late=4 --speed 2").values()
    assert {name: each["requests"] for name, each in one["tenants"].items()} == {"a": 3, "late": 1}
    assert one["duration"] == pytest.approx(5, abs=0.1)


def test_the_replicas_and_the_delay_can_be_set():
    [one] = figures("one.yaml burst.csv --replicas 3 --delay 1s").values()
    assert one["total"]["ttftP99"] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("options", "fewest"),
    [("", 3), ("--target-percent 60", 2), ("--target-tenant late", 1), ("--max-replicas 2", None)],
)
def test_the_fewest_replicas_are_found(options, fewest):
    line = f"one.yaml burst.csv late.csv --target-ttft 100ms {options}"
    assert figures(line)["one"]["fewestReplicas"] == fewest
    result = run(line)
    assert result.exit_code == (0 if fewest else 1)
    assert (f"within 0.1 s: {fewest}" if fewest else "no count up to 2") in result.stdout


@pytest.fixture
def pool():
    """Write a config of three sleeping models, and a trace that asks for each in turn."""
    keys = {"sleep": True, "replicas": 1, "autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    models = [{"name": name, "roles": [{"engine": "simulated"}], **keys} for name in "abc"]
    served = {"import_path": "serving.app:build", "args": {"models": models}}
    Path("pool.yaml").write_text(yaml.safe_dump({"applications": [served]}))
    rows = "".join(f"{10 * n},{name},100,5\n" for n, name in enumerate("abcabc"))
    Path("many.csv").write_text("arrival_s,model,input_tokens,output_tokens\n" + rows)


def test_every_model_runs_on_a_pool(pool):
    [one] = figures("pool.yaml many.csv --gpus 1").values()
    assert (one["gpus"], one["wakes"], one["handovers"]) == (1, 6, {"idle": 6})
    assert {name: each["completed"] for name, each in one["models"].items()} == dict.fromkeys(
        "abc", 2
    )
    assert "GPUs: 1, cold starts: 0, wakes: 6" in run("pool.yaml many.csv --gpus 1").stdout


@pytest.mark.parametrize(("target", "fewest"), [("5s", 1), ("1s", 3)])
def test_the_fewest_gpus_are_found(pool, target, fewest):
    line = f"pool.yaml many.csv --gpus 4 --target-ttft {target}"
    assert figures(line)["pool"]["fewestGpus"] == fewest
    assert "the fewest GPUs" in run(line).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pool.yaml burst.csv --gpus 1", "some requests name no model"),
        ("one.yaml many.csv --gpus 1", "there is no model 'a'"),
        ("pool.yaml many.csv --gpus 1 --replicas 2", "cannot go with --replicas"),
    ],
)
def test_a_pool_that_cannot_be_run_is_explained(pool, line, message):
    result = run(line)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [r"$\nope$", "[/bold]", "_2024"])
@pytest.mark.slow
def test_a_tenants_name_stays_text(name):
    result = run("one.yaml burst.csv --compare open.yaml --plots out --tenant", name)
    assert name in result.stdout
    pictures = {path.name: path.read_bytes()[1:4] for path in Path("out").iterdir()}
    assert pictures == dict.fromkeys(("ttft.png", "service.png", "queue.png"), b"PNG")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_a_workload_that_gets_no_answer_is_explained():
    Path("huge.csv").write_text("arrival_s,input_tokens,output_tokens\n0,1000000,1\n")
    assert "1 longer than the engine's context" in run("one.yaml huge.csv --plots out").stdout
    assert figures("one.yaml huge.csv")["one"]["total"]["ttftP99"] is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("one.yaml missing.csv", "cannot read missing.csv"),
        ("burst.csv", "burst.csv: applications: is required"),
        ("one.yaml open.yaml", "--compare open.yaml"),
        ("one.yaml burst.csv --objective quik", "did you mean 'quick'"),
        ("one.yaml burst.csv --tenant brust.csv=a", "did you mean 'burst.csv'"),
        ("one.yaml burst.csv --speed 0", "above 0"),
        ("one.yaml late.csv --speed 1e-9", "over a year"),
        ("one.yaml burst.csv --plots late.csv", "cannot make the folder"),
        ("one.yaml burst.csv --max-replicas 3", "need --target-ttft"),
        ("one.yaml burst.csv --target-ttft 1s --replicas 3", "cannot go with"),
        ("one.yaml burst.csv --target-ttft 1s --target-tenant x", "no tenant 'x'"),
    ],
)
def test_a_mistake_is_one_clear_line(line, message):
    result = run(line)
    assert result.exit_code == 1
    [error] = result.stderr.splitlines()
    assert message in error


@pytest.mark.slow
def test_any_process_prints_the_same_and_imports_no_more_than_it_needs():
    script = """
import sys
from serving.cli.main import app
assert "serving.simulation" not in sys.modules
app("simulate default.yaml --duration 11s --replicas 2 --json".split(), standalone_mode=False)
assert not {"ray", "matplotlib"} & sys.modules.keys()
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)},
        )
        for seed in "12"
    }
    assert len(outputs) == 1
