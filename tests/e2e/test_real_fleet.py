"""What the fleet asks of vLLM itself: one engine over two processes, and LoRA adapters."""

import json

import psutil
import pytest

from tests.e2e.harness import ServeRun, engine_processes, example, is_running, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.long]

WIDTH, LAYERS = 576, 30  # of SmolLM2-135M
RANK = 8  # of the adapter


@pytest.fixture(scope="module")
def served(home):
    document = example("app.yaml")
    args = document["applications"][0]["args"]
    args["device"] = "cpu"
    (model,) = args["models"]
    model["adapters"] = []
    model["roles"][0] |= {"workerReplicas": 1}
    # The model's 9 heads cannot be split in two, and vLLM's CPU build cannot run a pipeline without
    # compiling. That leaves data parallelism.
    model["roles"][0]["engineArgs"]["data-parallel-size"] = 2
    with ServeRun(document) as served:
        served.wait_until_ready(timeout=540)
        yield served


def write_adapter(folder):
    """Write a LoRA adapter whose random weights are large enough to change every answer."""
    import numpy
    from safetensors.numpy import save_file

    random = numpy.random.default_rng(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": (
            random.normal(0, 0.3, shape).astype("float32")
        )
        for layer in range(LAYERS)
        for half, shape in (("A", (RANK, WIDTH)), ("B", (WIDTH, RANK)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def complete(app, model):
    ask = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    return app.openai.completions.create(model=model, **ask).choices[0].text


def test_an_entry_and_a_worker_run_one_engine(served):
    worker = served.app.replicas()["chat-0-server-0-1"]
    assert "--headless" in psutil.Process(worker["pid"]).cmdline()
    assert "Paris" in complete(served.app, "chat")


def test_an_adapter_comes_and_goes_with_no_restart(served, tmp_path):
    app, args = served.app, served.document["applications"][0]["args"]
    before = [replica["pid"] for replica in app.replicas().values()]
    adapters = [{"name": "noisy", "source": write_adapter(tmp_path)}]

    app.configure(args | {"models": [args["models"][0] | {"adapters": adapters}]})
    assert complete(app, "noisy") != complete(app, "chat")
    app.configure(args)

    assert [replica["pid"] for replica in app.settled().values()] == before
    assert app.chat("noisy").status == 404


def test_ctrl_c_leaves_neither_process(served):
    engine = engine_processes()
    assert {process.environ().get("WORKER_INDEX") for process in engine} >= {"0", "1"}
    served.interrupt()
    wait_for(lambda: not any(map(is_running, engine)), timeout=10)
