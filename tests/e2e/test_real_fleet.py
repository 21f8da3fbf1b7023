"""What the fleet asks of vLLM itself: one engine over two processes, and LoRA adapters."""

import json
import shutil

import psutil
import pytest

from tests.e2e.harness import ServeRun, engine_processes, example, is_running, wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.long]

WIDTH, LAYERS = 576, 30  # of SmolLM2-135M
LONG = 64  # tokens, which take longer than a change of adapter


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


def write_adapter(folder, seed=0, rank=8):
    """Write a LoRA adapter whose random weights are large enough to change every answer."""
    import numpy
    from safetensors.numpy import save_file

    random = numpy.random.default_rng(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": (
            random.normal(0, 0.3, shape).astype("float32")
        )
        for layer in range(LAYERS)
        for half, shape in (("A", (rank, WIDTH)), ("B", (WIDTH, rank)))
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["o_proj"], "peft_type": "LORA"}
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


def test_a_changed_adapter_has_its_new_weights_and_a_running_answer_its_old(served, tmp_path):
    app, args = served.app, served.document["applications"][0]["args"]
    ask = {"model": "tuned", "prompt": "One, two, three. " * 30, "temperature": 0}
    ask["extra_body"] = {"ignore_eos": True}

    def serve(source):
        adapters = [{"name": "tuned", "source": source}]
        app.configure(args | {"models": [args["models"][0] | {"adapters": adapters}]})

    serve(write_adapter(tmp_path / "old", seed=1))
    app.settled()
    shutil.rmtree(tmp_path / "old")
    old = app.openai.completions.create(**ask, max_tokens=LONG).choices[0].text
    running = app.openai.completions.create(**ask, max_tokens=LONG, stream=True)
    chunks = [next(running)]

    serve(write_adapter(tmp_path / "new", seed=2))
    app.settled()
    assert app.replicas()["chat-0-server-0-0"]["inFlight"] == 1
    new = app.openai.completions.create(**ask, max_tokens=8)
    chunks += running

    assert "".join(chunk.choices[0].text for chunk in chunks) == old
    assert not old.startswith(new.choices[0].text)
    assert not new.usage.prompt_tokens_details.cached_tokens
    assert {chunk.model for chunk in chunks} == {new.model} == {"tuned"}

    too_large = write_adapter(tmp_path / "bad", seed=3, rank=32)
    serve(too_large)
    errors = wait_for(lambda: app.replicas()["chat-0-server-0-0"].get("adapterErrors"))
    assert "max_lora_rank" in errors["tuned"]
    assert app.openai.completions.create(**ask, max_tokens=8).choices == new.choices


def test_ctrl_c_leaves_neither_process(served):
    engine = engine_processes()
    assert {process.environ().get("WORKER_INDEX") for process in engine} >= {"0", "1"}
    served.interrupt()
    wait_for(lambda: not any(map(is_running, engine)), timeout=10)
