"""What a router relies on in an engine, checked against the simulated engine and vLLM alike."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.engines.client import EngineClient
from router.engines.connection import Session
from router.engines.traits import Traits
from tests.engines import API_KEY, MAX_MODEL_LEN, backend_at
from tests.router import pausing
from tests.router.rig import Rig, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Once upon a time"}}
COUNTED = {"include_usage": True, "continuous_usage_stats": True}
LONG = 2000

both_routes = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])


@pytest.fixture
async def engine(engine_url):
    headers = {"authorization": f"Bearer {API_KEY}"}
    async with aiohttp.ClientSession(engine_url, headers=headers) as session:
        await until_load(session, running=0, waiting=0)
        yield session


def body(path, **fields):
    defaults = {"model": "chat", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    return defaults | PROMPTS[path] | fields


async def whole(engine, path, **fields):
    async with engine.post(path, json=body(path, **fields)) as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def streamed(engine, path, **fields):
    """Return the chunks of a stream, checking its framing on the way."""
    async with engine.post(path, json=body(path, stream=True, **fields)) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        *events, done, rest = (await response.read()).split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: {") and b"\n" not in event for event in events)
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def text_of(choice):
    holder = choice.get("delta") or choice.get("message")
    return holder["content"] if holder else choice["text"]


async def samples(engine):
    async with engine.get("/metrics") as response:
        lines = [line for line in (await response.text()).splitlines() if line.startswith("vllm:")]
    families = text_string_to_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples]


async def metric(engine, name):
    return sum(sample.value for sample in await samples(engine) if sample.name == f"vllm:{name}")


async def until_metric(engine, name, value):
    async with asyncio.timeout(30):
        while await metric(engine, name) != value:
            await asyncio.sleep(0.02)


async def until_load(engine, running, waiting):
    await until_metric(engine, "num_requests_running", running)
    await until_metric(engine, "num_requests_waiting", waiting)


@asynccontextmanager
async def in_flight(engine, **fields):
    """Run a long request, whose client disconnects on leaving the block."""

    async def send():
        request = body(COMPLETIONS, max_tokens=LONG, **fields)
        async with engine.post(COMPLETIONS, json=request) as response:
            await response.read()

    task = asyncio.create_task(send())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize(
    ("path", "kind"), [(CHAT, "chat.completion"), (COMPLETIONS, "text_completion")]
)
async def test_a_whole_reply_has_the_text_and_the_usage(engine, path, kind):
    reply = await whole(engine, path)
    [choice], usage = reply["choices"], reply["usage"]
    assert (reply["object"], reply["model"], reply["kv_transfer_params"]) == (kind, "chat", None)
    assert text_of(choice)
    assert choice["finish_reason"] == "length"
    assert usage["completion_tokens"] == 3
    assert usage["total_tokens"] == usage["prompt_tokens"] + 3


@pytest.mark.parametrize(
    ("path", "kind"), [(CHAT, "chat.completion.chunk"), (COMPLETIONS, "text_completion")]
)
async def test_a_stream_has_the_same_text_and_no_usage_unless_asked(engine, path, kind):
    chunks = await streamed(engine, path)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert {(chunk["object"], chunk["model"]) for chunk in chunks} == {(kind, "chat")}
    assert not any("usage" in chunk for chunk in chunks)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert "".join(map(text_of, choices)) == text_of((await whole(engine, path))["choices"][0])


async def test_a_chat_stream_opens_with_the_role_and_no_token(engine):
    first, *_ = await streamed(engine, CHAT, stream_options=COUNTED)
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert first["usage"]["completion_tokens"] == 0


@both_routes
async def test_include_usage_adds_one_last_chunk_with_no_choices(engine, path):
    *chunks, last = await streamed(engine, path, stream_options={"include_usage": True})
    assert not any(chunk.get("usage") for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == 3


@both_routes
async def test_continuous_usage_needs_include_usage(engine, path):
    chunks = await streamed(engine, path, stream_options={"continuous_usage_stats": True})
    assert not any(chunk.get("usage") for chunk in chunks)


@both_routes
async def test_continuous_usage_counts_each_choice_and_the_last_chunk_sums_them(engine, path):
    *chunks, last = await streamed(engine, path, n=2, temperature=1, stream_options=COUNTED)
    counts = {0: [], 1: []}
    for chunk in chunks:
        [choice] = chunk["choices"]
        counts[choice["index"]].append(chunk["usage"]["completion_tokens"])
        assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"]
    assert all(each == sorted(each) and each[-1] == 3 for each in counts.values())
    assert last["usage"]["completion_tokens"] == 6


async def test_each_prompt_of_a_list_is_a_choice_with_its_own_usage(engine):
    prompts = [[11, 12, 13], [14]]
    *chunks, last = await streamed(engine, COMPLETIONS, prompt=prompts, stream_options=COUNTED)
    sizes = {(chunk["choices"][0]["index"], chunk["usage"]["prompt_tokens"]) for chunk in chunks}
    assert sizes == {(0, 3), (1, 1)}
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (4, 6)


async def test_max_completion_tokens_wins_over_max_tokens(engine):
    reply = await whole(engine, CHAT, max_tokens=5, max_completion_tokens=2)
    assert reply["usage"]["completion_tokens"] == 2


async def test_output_is_cut_short_where_the_context_ends(engine):
    reply = await whole(engine, COMPLETIONS, prompt=[11] * (MAX_MODEL_LEN - 2), max_tokens=10)
    assert reply["usage"]["completion_tokens"] == 2
    assert reply["choices"][0]["finish_reason"] == "length"


async def test_a_repeated_prompt_reports_cached_tokens(engine):
    fields = {"prompt": list(range(100, 357)), "cache_salt": uuid.uuid4().hex}
    replies = [await whole(engine, COMPLETIONS, **fields) for _ in range(2)]
    details = [reply["usage"]["prompt_tokens_details"] for reply in replies]
    assert [each["cached_tokens"] for each in details] == [0, 256]


async def test_a_chat_goes_on_from_its_final_message(engine):
    full, start = [await whole(engine, CHAT, max_tokens=tokens) for tokens in (6, 3)]
    said = text_of(start["choices"][0])
    rest = await whole(
        engine,
        CHAT,
        messages=[*HELLO, {"role": "assistant", "content": said}],
        continue_final_message=True,
        add_generation_prompt=False,
    )
    assert said + text_of(rest["choices"][0]) == text_of(full["choices"][0])


def ids_of(chunks):
    """Return the prompt's ids and the output's. A chat has the prompt's outside its choices."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    prompt = (chunks[0] if "delta" in choices[0] else choices[0])["prompt_token_ids"]
    return prompt, [each for choice in choices for each in choice.get("token_ids") or ()]


@both_routes
async def test_a_stream_gives_an_id_for_every_token_that_it_counts(engine, path):
    *chunks, last = await streamed(engine, path, return_token_ids=True, stream_options=COUNTED)
    assert len(ids_of(chunks)[0]) == last["usage"]["prompt_tokens"]
    for end, chunk in enumerate(chunks, start=1):
        assert len(ids_of(chunks[:end])[1]) == chunk["usage"]["completion_tokens"]
        assert not chunk["usage"].get("completion_tokens_details")


@both_routes
async def test_a_completion_goes_on_from_the_ids_of_either_route(engine, path):
    prompt, output = ids_of(await streamed(engine, path, return_token_ids=True, max_tokens=6))
    rest = await streamed(engine, COMPLETIONS, prompt=prompt + output[:3], return_token_ids=True)
    assert ids_of(rest) == (prompt + output[:3], output[3:])


async def test_a_completion_stops_at_16_tokens_by_default(engine):
    reply = await whole(engine, COMPLETIONS, max_tokens=None)
    assert reply["usage"]["completion_tokens"] == 16


async def test_ids_that_end_in_half_a_character_decode_to_a_replacement(engine):
    text = "ab\N{OTTER}"
    ids, _ = ids_of(await streamed(engine, COMPLETIONS, prompt=text, return_token_ids=True))
    decoded = []
    for tokens in (ids, ids[:-1]):
        async with engine.post("/detokenize", json={"model": "chat", "tokens": tokens}) as response:
            decoded.append((await response.json())["prompt"])
    assert decoded == [text, "ab\N{REPLACEMENT CHARACTER}"]


@pytest.fixture
async def router(engine, engine_url):
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        await rig.start(backend_at(engine_url), chat=pausing.one_place())
        await until(lambda: rig.router.snapshots.can_serve("chat", None))
        yield rig


STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
MONTHS = [{"role": "user", "content": "List the twelve months of the year, separated by commas."}]


@pytest.mark.parametrize(
    ("path", "fields", "pauses"),
    [
        (CHAT, {"messages": STORY, "max_tokens": 48}, 4),
        (CHAT, {"messages": MONTHS}, 1),
        (COMPLETIONS, {"prompt": "Once upon a time", "max_tokens": 48}, 4),
        (COMPLETIONS, {"prompt": "猫と犬と鳥と" * 5, "max_tokens": 64}, 5),
    ],
    ids=["chat", "chat with no limit", "completion", "characters of several tokens"],
)
@pytest.mark.slow
async def test_a_greedy_answer_that_the_router_pauses_equals_an_undisturbed_one(
    router, path, fields, pauses
):
    request = fields | {"temperature": 0}
    calm, disturbed = [await pausing.interrupted(router, path, request, n) for n in (0, pauses)]
    assert await router.metric("resumes_total") == pauses
    assert pausing.text_of(disturbed) == pausing.text_of(calm)
    assert pausing.counts(disturbed) == pausing.counts(calm)


@both_routes
async def test_unknown_fields_are_accepted(engine, path):
    reply = await whole(engine, path, made_up={"by": ["a client"]})
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(("path", "reply_id"), [(CHAT, "chatcmpl-abc"), (COMPLETIONS, "cmpl-abc")])
async def test_the_reply_is_named_after_the_request_id(engine, path, reply_id):
    async with engine.post(path, json=body(path), headers={"x-request-id": "abc"}) as response:
        assert (await response.json())["id"] == reply_id


async def refusal(engine, path, **request):
    async with engine.post(path, **request) as response:
        error = (await response.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == response.status
    return response.status, error["type"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "another"}, (404, "NotFoundError")),
        ({"max_tokens": MAX_MODEL_LEN + 1}, (400, "BadRequestError")),
        ({"prompt": [11] * (MAX_MODEL_LEN + 1)}, (400, "BadRequestError")),
        ({"prompt": "many words " * MAX_MODEL_LEN}, (400, "BadRequestError")),
        ({"max_tokens": "many"}, (400, "Bad Request")),
    ],
    ids=["unknown model", "long output", "long token ids", "long text", "wrong type"],
)
async def test_a_refusal_is_a_status_and_an_error_body(engine, stream, fields, expected):
    request = body(COMPLETIONS, stream=stream, **fields)
    assert await refusal(engine, COMPLETIONS, json=request) == expected


async def test_stream_options_are_refused_without_a_stream(engine):
    request = body(CHAT, stream_options=COUNTED)
    assert await refusal(engine, CHAT, json=request) == (400, "BadRequestError")


async def test_broken_json_is_refused(engine):
    headers = {"content-type": "application/json"}
    assert await refusal(engine, CHAT, data='{"model"', headers=headers) == (400, "Bad Request")


async def test_an_unknown_route_has_no_error_object(engine):
    async with engine.post("/v1/nothing", json={}) as response:
        assert (response.status, await response.json()) == (404, {"detail": "Not Found"})


@pytest.mark.parametrize(
    ("path", "status"), [("/v1/models", 401), ("/health", 200), ("/metrics", 200)]
)
async def test_the_api_key_guards_only_the_api(engine, path, status):
    async with engine.get(path, headers={"authorization": "Bearer wrong"}) as response:
        assert response.status == status


async def test_the_model_is_listed_with_its_context_length(engine):
    async with engine.get("/v1/models") as response:
        [card] = (await response.json())["data"]
    assert (card["id"], card["max_model_len"]) == ("chat", MAX_MODEL_LEN)


async def test_metrics_have_their_names_and_labels(engine):
    labels = {sample.name: sample.labels for sample in await samples(engine)}
    for name in [
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "prompt_tokens_total",
        "generation_tokens_total",
        "num_preemptions_total",
        "prefix_cache_queries_total",
        "prefix_cache_hits_total",
    ]:
        assert labels[f"vllm:{name}"] == {"engine": "0", "model_name": "chat"}
    assert labels["vllm:request_success_total"].keys() == {
        "engine",
        "model_name",
        "finished_reason",
    }
    cache = labels["vllm:cache_config_info"]
    capacity = int(cache["block_size"]) * int(cache["num_gpu_blocks"])
    assert int(cache["kv_cache_size_tokens"]) == capacity


@pytest.mark.vllm
async def test_vllm_says_how_many_of_the_waiting_are_deferred(vllm_url):
    async with aiohttp.ClientSession(vllm_url) as engine:
        found = [s for s in await samples(engine) if s.name.endswith("requests_waiting_by_reason")]
    assert {sample.labels["reason"] for sample in found} == {"capacity", "deferred"}


async def test_counters_count_tokens_and_requests(engine):
    added = {"prompt_tokens_total": 5, "generation_tokens_total": 3, "request_success_total": 1}
    before = {name: await metric(engine, name) for name in added}
    await whole(engine, COMPLETIONS, prompt=[11] * 5)
    await until_metric(engine, "request_success_total", before["request_success_total"] + 1)
    assert {name: await metric(engine, name) - before[name] for name in added} == added


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_aborts_the_request(engine, stream):
    before = await metric(engine, "generation_tokens_total")
    async with in_flight(engine, stream=stream):
        await until_load(engine, running=1, waiting=0)
        assert 0 < await metric(engine, "kv_cache_usage_perc") < 1
    await until_load(engine, running=0, waiting=0)
    await until_metric(engine, "kv_cache_usage_perc", 0)
    assert await metric(engine, "generation_tokens_total") - before < LONG


@both_routes
async def test_the_200_comes_while_the_request_still_waits_and_no_event_does(engine, path):
    async with in_flight(engine), in_flight(engine):
        await until_load(engine, running=2, waiting=0)
        response = await engine.post(path, json=body(path, stream=True))
        await until_load(engine, running=2, waiting=1)
        assert (response.status, response.content.read_nowait()) == (200, b"")
    assert (await response.read()).endswith(b"data: [DONE]\n\n")


async def test_an_engine_gives_its_traits_while_it_is_full(engine, engine_url):
    session = Session()
    async with in_flight(engine), in_flight(engine):
        await until_load(engine, running=2, waiting=0)
        traits = await EngineClient(backend_at(engine_url), session).traits()
        await until_load(engine, running=2, waiting=0)
    await session.close()
    assert traits == Traits(MAX_MODEL_LEN, can_resume=True)
