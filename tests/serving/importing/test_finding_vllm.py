"""However a pod starts vLLM, the import gives a vLLM role or refuses."""

import pytest
import yaml

from tests.serving.importing.importer import imported, invoke, model_serving, pod, refusal, shell

ARGS = ["org/m", "--max-model-len", "64"]
FLAGS = " ".join(ARGS)
FILES = {
    "run.sh": '#!/bin/sh\nexec vllm serve "$@"\n',
    "run.py": "from vllm.entrypoints.openai.api_server import run_server",
    "vllm.yaml": "model: org/m\nmax_model_len: 32\napi-key: s3cr3t\nseed:\n",
}
GPU = {"limits": {"nvidia.com/gpu": 1}}


def manifests(container):
    """Return a ModelServing of this container, and a ConfigMap that it mounts at /files."""
    mounted = {"image": "team/engine", "volumeMounts": [{"name": "v", "mountPath": "/files"}]}
    template = pod(mounted | container, volumes=[{"name": "v", "configMap": {"name": "c"}}])
    files = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": FILES}
    return model_serving({"name": "server", "entryTemplate": template}), files


@pytest.mark.parametrize(
    "container",
    [
        {"image": "example.com/team/engine:vllm-0.11", "args": ARGS},
        {"image": "example.com:5000/vLLM/runtime@sha256:0a", "args": ["serve", *ARGS]},
        {"image": "vllm/vllm-openai", "args": ["vllm", "serve", *ARGS]},
        {"args": ["--model", *ARGS]},
        {"args": [f"vllm serve {FLAGS}"]},
        {"args": ["bash", "-c", f"vllm serve {FLAGS}"]},
        {"command": ["python3", "-um", "vllm.entrypoints.cli.main", "serve"], "args": ARGS},
        {"command": ["python", "-mvllm.entrypoints.openai.api_server", "--model", *ARGS]},
        {"command": ["python", "/src/vllm/entrypoints/openai/api_server.py", "--model", *ARGS]},
        {"command": ["uv", "run", "/opt/venv/bin/vllm", "serve", *ARGS]},
        {"command": ["tini", "--", "/usr/bin/env", "bash", "-lc", f"vllm serve {FLAGS}"]},
        {"command": ["bash", "-o", "pipefail", "-c", "--", f"vllm serve {FLAGS}"]},
        {"command": ["su", "app", "-c", f"vllm serve {FLAGS}"]},
        {"command": ["sh", "-c", 'vllm serve "$1" $2 ${3}', "sh"], "args": ARGS},
        {"command": ["/files/run.sh"], "args": ARGS},
        {"command": ["dumb-init", "--", "/files/run.sh", *ARGS]},
        {"command": ["/opt/entrypoint.sh"], "args": ARGS},
        {"command": ["vllm", "serve", "--config", "/files/vllm.yaml", *ARGS[1:]]},
        shell(f"cd /files && ./run.sh {FLAGS}"),
        shell(f'CMD="vllm serve {FLAGS}"; eval "$CMD"'),
        shell(f"echo vllm serve other; pkill -f vllm serve; (vllm serve {FLAGS}) & wait"),
        shell(f"until vllm serve {FLAGS}; do sleep 1; done"),
        shell(f"main() {{\n  vllm serve {FLAGS}\n}}\nmain"),
        shell('A=(\n  org/m  # (why)\n)\nA+=(--max-model-len 64)\nvllm serve "${A[@]}"'),
        shell('A=org/m; A+=" --max-model-len 64"; vllm serve $A'),
        shell(f"cat > note <<'END'\nit's here\nEND\nvllm serve {FLAGS}"),
    ],
)
def test_vllm_is_found(container):
    done = imported(*manifests(container))
    assert done.model["model"] == "org/m"
    assert done.role == {"name": "server", "replicas": 1, "engineArgs": {"max-model-len": 64}}


def test_what_env_sets_before_vllm_is_kept():
    done = imported(model_serving({"command": ["env", "A=b", "vllm", "serve", "m"]}))
    assert done.role["env"] == {"A": "b"}


@pytest.mark.parametrize(
    ("container", "words"),
    [
        ({}, "image: cannot tell which engine"),
        ({"image": "lmsysorg/sglang", "args": ["--model-path", "m"]}, "cannot tell which engine"),
        ({"image": "nginx", "resources": GPU}, "cannot tell which engine"),
        ({"image": "vllm/vllm-openai"}, "cannot tell which model"),
        (
            {"image": "vllm/vllm-openai", "command": ["/bin/bash", "/start.sh"]},
            "how it starts vLLM",
        ),
        ({"command": ["python", "/files/run.py"]}, "how it starts vLLM"),
        (shell("$VLLM_BIN serve m"), "how it starts vLLM"),
        (shell("bash <<END\nvllm serve m\nEND"), "how it starts vLLM"),
        ({"command": ["sh", "-c", 'shift; vllm serve "$@"', "sh", "x", "m"]}, "which model"),
        ({"command": ["vllm", "serve", "m", "--config", "/elsewhere.yaml"]}, "--config file"),
    ],
)
def test_an_engine_that_cannot_be_told_is_refused(container, words):
    assert words in refusal(*manifests(container))


@pytest.mark.parametrize("image", ["nginx:1.28", "ghcr.io/llm-d/llm-d-inference-sim:latest"])
def test_only_a_placeholder_becomes_a_simulated_engine(image):
    done = imported(model_serving({"image": image, "args": ["--model", *ARGS]}))
    assert done.role["engine"] == "simulated" and done.noted("entryTemplate", "placeholder")


def test_a_placeholder_beside_an_engine_is_not_taken_for_it():
    template = pod({"image": "nginx"}, {"image": "team/engine"})
    assert "containers[1].image" in refusal(model_serving({"name": "a", "entryTemplate": template}))


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_name_is_printed_as_it_is_written(options):
    text = invoke(model_serving(shell("vllm serve m"), name="Zoë-模型"), *options).stdout
    assert "Zoë-模型" in text and "Zoë-模型" in str(yaml.safe_load(text))


@pytest.mark.parametrize("resource", ["nvidia.com/mig-3g.40gb", "amd.com/gpu"])
def test_a_slice_or_another_makers_gpu_is_a_gpu(resource):
    limits = {resource: 1, "rdma/ib": 4}
    done = imported(*manifests({"args": ["--model", *ARGS], "resources": {"limits": limits}}))
    assert done.role["resources"] == {"gpus": 1}
