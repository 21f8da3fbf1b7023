"""What the simulated engine does beyond the contract that it shares with vLLM."""

import asyncio
import io
import json
import math

import openai
import pytest

from serving.simulated.protocol import MEDIA_TOKENS


def client_for(engine):
    return openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="unused")


async def test_the_openai_client_streams_a_chat_with_tools(serve):
    async with client_for(await serve()) as client:
        stream = await client.chat.completions.create(
            model="simulated",
            messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
            tools=[{"type": "function", "function": {"name": "look_up"}}],
            stream=True,
        )
        words = "".join([chunk.choices[0].delta.content async for chunk in stream]).split()
    assert len(words) == 16


async def test_embeddings_are_the_same_unit_vectors_in_both_encodings(serve):
    async with client_for(await serve()) as client:
        request = {"model": "simulated", "input": ["12345678", "b"], "dimensions": 8}
        packed = await client.embeddings.create(**request)
        plain = await client.embeddings.create(**request, encoding_format="float")
    first, second = (each.embedding for each in packed.data)
    assert first == pytest.approx(plain.data[0].embedding)
    assert first != second
    assert (len(first), math.hypot(*first)) == (8, pytest.approx(1))
    assert packed.usage.total_tokens == 3


async def test_another_engine_continues_a_completion_exactly(serve):
    first, second = await serve(), await serve()
    _, full = await first.complete("Déjà vu", max_tokens=20)
    words = full["choices"][0]["text"]
    _, rest = await second.complete("Déjà vu" + words[: 7 * 4], max_tokens=13)
    assert rest["choices"][0]["text"] == words[7 * 4 :]
    assert rest["usage"]["total_tokens"] == full["usage"]["total_tokens"]


@pytest.mark.slow
async def test_an_image_of_100_mb_counts_as_one_image(serve):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**8}}
    body = json.dumps({"messages": [{"role": "user", "content": [image]}]}).encode()
    engine = await serve()
    async with engine.session.post("/v1/chat/completions", data=io.BytesIO(body)) as response:
        usage = (await response.json())["usage"]
    assert MEDIA_TOKENS < usage["prompt_tokens"] < MEDIA_TOKENS + 10


@pytest.mark.parametrize("prompt", ["", [], [[]], [1, "a"], [-1], None, "four" * 64])
async def test_a_prompt_that_cannot_run_is_refused(serve, prompt):
    engine = await serve(num_gpu_blocks_override=4)
    status, reply = await engine.complete(prompt)
    assert status == reply["error"]["code"] == 400


async def test_requests_that_outgrow_memory_are_preempted_and_still_finish(serve):
    engine = await serve(num_gpu_blocks_override=8)
    _, reply = await engine.complete(["a", "b", "c"], max_tokens=100)
    assert [len(choice["text"].split()) for choice in reply["choices"]] == [100] * 3
    assert engine.scheduler.totals.preemptions > 0


async def test_a_disconnect_aborts_running_and_waiting_sequences_alike(serve):
    engine = await serve(max_num_seqs=1, speed=1)
    request = asyncio.create_task(engine.complete("a", n=2, max_tokens=100_000))
    await engine.until(lambda scheduler: scheduler.running and scheduler.waiting)
    request.cancel()
    await engine.until(lambda scheduler: not scheduler.running and not scheduler.waiting)
    assert engine.scheduler.pool.usage == 0


async def test_nothing_is_served_during_the_startup_delay(serve):
    engine = await serve(startup_delay=3600)
    async with engine.session.get("/health") as response:
        assert response.status == 503
    assert (await engine.complete("a"))[0] == 503


async def test_an_adapter_is_served_and_listed_while_it_is_loaded(serve):
    engine = await serve(served_model_name="base")
    adapter = {"lora_name": "support", "lora_path": "org/support"}
    assert (await engine.post("/v1/load_lora_adapter", **adapter))[0] == 200
    assert (await engine.complete("a", model="support"))[1]["model"] == "support"
    async with engine.session.get("/v1/models") as response:
        cards = [(card["id"], card["parent"]) for card in (await response.json())["data"]]
    assert cards == [("base", None), ("support", "base")]
    assert (await engine.post("/v1/unload_lora_adapter", lora_name="support"))[0] == 200
    assert (await engine.complete("a", model="support"))[0] == 404
    assert (await engine.post("/v1/unload_lora_adapter", lora_name="support"))[0] == 404


@pytest.mark.parametrize(
    ("fields", "status"),
    [({}, 400), ({"load_inplace": True}, 200), ({"lora_name": "simulated"}, 400)],
)
async def test_a_name_in_use_is_loaded_only_in_place(serve, fields, status):
    engine = await serve()
    adapter = {"lora_name": "support", "lora_path": "org/support"}
    await engine.post("/v1/load_lora_adapter", **adapter)
    assert (await engine.post("/v1/load_lora_adapter", **adapter | fields))[0] == status


async def test_an_adapter_does_not_share_the_base_models_cache(serve):
    engine = await serve()
    await engine.post("/v1/load_lora_adapter", lora_name="support", lora_path="org/support")
    hits = []
    for model in ["simulated", "support", "support"]:
        _, reply = await engine.complete("four" * 33, model=model)
        hits.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert hits == [0, 0, 32]
