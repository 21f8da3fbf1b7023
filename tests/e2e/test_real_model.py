"""`serve run configs/app.yaml`, changed only in its port, on real vLLM. The tests run in order."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from router.engine_protocol import RANK_HEADER, REPORTS_PATH
from serving.replica.guard import KEY_VARIABLE
from tests.e2e.harness import HELLO, App, ServeRun, engine_processes, example, is_running, wait_for
from tests.e2e.listening import open_to_others

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def served(home):
    with ServeRun(example("app.yaml")) as served:
        served.wait_until_ready(timeout=480)
        yield served


def engine_of(app):
    """Return a client for the model's one engine, with the header that holds its key."""
    replica = app.replicas()["chat-0-server-0-0"]
    engine = App(replica["url"])
    key = psutil.Process(replica["pid"]).environ()[KEY_VARIABLE]
    engine.key = {"authorization": f"Bearer {key}"}
    return engine


def metric(engine, name):
    page = engine.request("GET", "/metrics", headers=engine.key).text
    values = re.findall(rf"^vllm:{name}{{.*}} (.+)$", page, re.M)
    return sum(map(float, values))


def test_says_what_it_is_waiting_for_while_the_model_loads(served):
    assert "Waiting for chat-0-server-0-0 to load" in served.output


def test_neither_vllm_nor_sluice_listens_beyond_loopback(served):
    assert not open_to_others(served)


def test_a_local_user_cannot_go_round_the_router(served):
    engine = engine_of(served.app)
    assert engine.chat().status == engine.request("POST", "/invocations", {}).status == 401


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


def test_a_light_tenant_takes_a_slot_from_long_answers_which_are_unchanged(served):
    app, engine = served.app, engine_of(served.app)
    if app.replicas()["chat-0-server-0-0"]["gpus"]:
        pytest.skip("on a GPU, the engine has too many slots to fill")
    slots, length = 8, 48
    answers = [[] for _ in range(slots)]

    def ask_at_length(tokens):
        for chunk in app.openai.completions.create(
            model="chat",
            prompt="Once upon a time",
            max_tokens=length,
            temperature=0,
            frequency_penalty=0.5,  # so that the Router cannot pause it
            stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
            extra_headers={"x-sluice-tenant": "long"},
        ):
            tokens += chunk.choices[0].token_ids

    with ThreadPoolExecutor(slots) as pool:
        asked = pool.map(ask_at_length, answers)
        wait_for(lambda: all(answers))
        light = app.chat(headers={"x-sluice-tenant": "light"}, max_tokens=1)
        longest = max(map(len, answers))
        list(asked)

    assert light.status == 200
    assert longest < length
    assert metric(engine, "num_preemptions_total") == 1
    assert len(answers[0]) == length
    assert answers == [answers[0]] * slots  # the victim's, and seven that were not disturbed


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


@pytest.mark.long
def test_an_urgent_embedding_passes_a_sheddable_list():
    document = example("app.yaml")
    [role] = document["applications"][0]["args"]["models"][0]["roles"]
    role["engineArgs"] |= {"runner": "pooling", "max-num-seqs": 8}
    texts = [f"{index} is one of many texts that can wait their turn." for index in range(256)]
    with ServeRun(document) as served, ThreadPoolExecutor() as pool:
        served.wait_until_ready(timeout=480)
        app, engine = served.app, engine_of(served.app)

        def embed(objective, texts):
            headers = {"x-sluice-objective": objective}
            return app.request("POST", "/v1/embeddings", {"model": "chat", "input": texts}, headers)

        sheddable = pool.submit(embed, "batch", texts)
        wait_for(lambda: metric(engine, "num_requests_waiting") > len(texts) / 2)
        assert embed("interactive", "Now.").status == 200
        assert metric(engine, "num_requests_waiting") > len(texts) / 4
        assert len(sheddable.result().json["data"]) == len(texts)

        for path, body in [
            ("/score", {"text_1": "Which?", "text_2": texts[:32]}),
            ("/rerank", {"query": "Which?", "documents": texts[32:64]}),
        ]:
            assert_is_ranked(engine, pool, path, body)


def assert_is_ranked(engine, pool, path, body):
    """Send a request straight to an engine, and find its rank in the engine's reports."""
    headers = {RANK_HEADER: "[7, 0, 0, 0, 0, false, true]", "content-type": "application/json"}
    listen = urllib.request.Request(engine.url + REPORTS_PATH, headers=engine.key)
    with urllib.request.urlopen(listen, timeout=60) as reports:
        reply = pool.submit(engine.request, "POST", path, body, headers | engine.key)
        assert any(each[0] == 7 for line in reports for each in json.loads(line)["requests"])
    assert reply.result().status == 200
