"""`serve run configs/app.yaml`, changed only in its port, on real vLLM. The tests run in order."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.harness import HELLO, ServeRun, engine_processes, example, is_running, wait_for
from tests.e2e.listening import open_to_others

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def served(home):
    with ServeRun(example("app.yaml")) as served:
        served.wait_until_ready(timeout=480)
        yield served


def test_says_what_it_is_waiting_for_while_the_model_loads(served):
    assert "Waiting for chat-0-server-0-0 to load" in served.output


def test_neither_vllm_nor_sluice_listens_beyond_loopback(served):
    assert not open_to_others(served)


def test_a_streamed_answer_equals_an_unstreamed_one(served):
    ask = {"model": "chat", "messages": HELLO, "max_tokens": 12, "temperature": 0}
    whole = served.app.openai.chat.completions.create(**ask)
    chunks = list(served.app.openai.chat.completions.create(**ask, stream=True))

    assert whole.choices[0].message.content.strip()
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert {chunk.model for chunk in chunks} == {whole.model} == {"chat"}
    assert not any(chunk.usage for chunk in chunks)


def test_structured_output_reaches_the_engine(served):
    answer = served.app.chat(max_tokens=8, structured_outputs={"choice": ["red", "green"]})
    assert answer.json["choices"][0]["message"]["content"] in ("red", "green")


def test_the_engines_own_400_comes_back(served):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        served.app.openai.completions.create(model="chat", prompt="Hi", temperature=-1)


def test_a_second_serve_app_is_answered_through_the_handle(served):
    seen = served.run_driver("second_app.py")
    assert seen["whole"]["choices"][0]["message"]["content"]
    assert seen["chunks"][-1]["choices"][0]["finish_reason"]


def test_a_light_tenant_goes_ahead_of_a_floods_backlog(served):
    app, ended = served.app, []

    def ask(tenant, tokens):
        headers = {"x-sluice-tenant": tenant, "x-sluice-objective": "batch"}  # which has no TTL
        reply = app.chat(headers=headers, max_tokens=tokens, ignore_eos=True)
        ended.append((tenant, reply.status))

    flood, tokens = 48, 16
    if app.replicas()["chat-0-server-0-0"]["gpus"]:  # a GPU would take this small flood whole
        gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 2}}
        args, tokens = served.document["applications"][0]["args"], 200
        app.configure(args | {"flowControl": {"saturationController": gate}})
    with ThreadPoolExecutor(flood) as pool:
        for _ in range(flood):
            pool.submit(ask, "flood", tokens)
        backlog = app.until(lambda model: model["queued"] >= flood * 2 // 3)["queued"]
        ask("light", 2)

    assert {status for _, status in ended} == {200}
    assert len(ended) - 1 - ended.index(("light", 200)) >= backlog // 2


def test_ctrl_c_leaves_no_engine_process(served):
    engine = engine_processes()
    assert len(engine) > 2  # the server and its children
    served.interrupt()
    wait_for(lambda: not any(map(is_running, engine)), timeout=10)
