"""Sends the same requests to real vLLM with and without Sluice, and compares the answers."""

import importlib.util
import io
import json
import math
import struct
import wave

import aiohttp
import pytest

from router.relay.rewriter import Rewriter
from router.request.body import Body, Route
from tests.engines import API_KEY, backend_at, running
from tests.router.rig import HELLO, Reply

pytestmark = pytest.mark.vllm

JSON = {"content-type": "application/json"}
SHORT = {"model": "chat", "temperature": 0, "max_tokens": 3}
CHAT = SHORT | {"messages": HELLO}
TEXT = SHORT | {"prompt": "One, two,"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
PAIRS = {"query": "a cat", "documents": ["a kitten", "a lorry"]}
TEMPLATE = {"chat_template": "{{ messages[0].content }}"}

GENERATING = [
    (Route.CHAT, CHAT),
    (Route.CHAT, CHAT | {"stream": True}),
    (Route.CHAT, CHAT | {"stream": "true", "stream_options": {"include_usage": 1}}),
    (Route.CHAT, CHAT | {"max_tokens": "3", "n": 1.0, "stream": 0, "unknown": [None]}),
    (Route.CHAT, CHAT | {"tools": [TOOL], "tool_choice": "none", "logprobs": True}),
    (
        Route.CHAT,
        CHAT | {"messages": [{"role": "user", "content": ["Hi", {"type": "text", "text": "!"}]}]},
    ),
    (Route.CHAT, CHAT | {"model": None}),
    (Route.CHAT, json.dumps(CHAT).encode("utf-16")),
    (f"{Route.CHAT}/", CHAT),
    (Route.CHAT_BATCH, SHORT | {"messages": [HELLO, HELLO * 2]}),
    (Route.COMPLETIONS, TEXT | {"model": ""}),
    (Route.COMPLETIONS, TEXT | {"prompt": [[1, 2], [3]], "max_tokens": 2.0}),
    (Route.COMPLETIONS, TEXT | {"echo": True, "max_tokens": 0}),
    (Route.COMPLETIONS, TEXT | {"prompt": ", " * 1100, "truncate_prompt_tokens": 8}),
    (Route.RESPONSES, {"input": "Hello", "temperature": 0, "max_output_tokens": 3}),
    (Route.MESSAGES, CHAT | {"system": [{"type": "text", "text": "Be brief."}]}),
    (Route.COUNT_TOKENS, {"model": "chat", "messages": HELLO}),
    (Route.TOKENIZE, {"prompt": "Hello"}),
    (Route.TOKENIZE, {"messages": HELLO, "return_token_strs": True}),
    (Route.DETOKENIZE, {"tokens": [100, 200]}),
    (Route.GENERATIVE_SCORING, {"query": "Is it", "items": [" so?"], "label_token_ids": [9, 10]}),
    (Route.GENERATIVE_SCORING, {"query": [5], "items": [[6], [7]], "label_token_ids": [9, 10]}),
    (Route.INVOCATIONS, CHAT),
    (Route.INVOCATIONS, TEXT | {"stream": True}),
]
EMBEDDING = [
    (Route.EMBEDDINGS, {"input": ["a", "b"]}),
    (Route.EMBEDDINGS, {"input": [[101, 102]], "encoding_format": "base64"}),
    (Route.EMBEDDINGS, {"input": "a", "encoding_format": "bytes"}),
    (Route.EMBEDDINGS, {"input": "a", "encoding_format": "bytes_only"}),
    (Route.EMBEDDINGS, {"messages": HELLO} | TEMPLATE),
    (Route.EMBEDDINGS, {"messages": [HELLO, HELLO]} | TEMPLATE),
    (Route.EMBEDDINGS, {"input": [HELLO, HELLO]} | TEMPLATE),
    (Route.POOLING, {"input": "a"}),
    (Route.POOLING, {"input": "a", "encoding_format": "bytes"}),
    (Route.COHERE_EMBED, {"texts": ["a", "b"], "embedding_types": ["float"]}),
    (Route.INVOCATIONS, {"input": "a"}),
    (Route.SCORE, {"text_1": "a", "text_2": ["b", "c"]}),
]
CLASSIFYING = [
    (Route.CLASSIFY, {"input": ["a", "b"]}),
    *[(route, PAIRS) for route in (Route.RERANK, Route.RERANK_V1, Route.RERANK_V2)],
    (Route.SCORE_V1, {"queries": "a cat", "documents": PAIRS["documents"]}),
    (Route.INVOCATIONS, PAIRS),
]
# These differ from one request to the next, even with no Sluice.
VARYING = {"id", "created", "created_at", "cached_tokens", "prompt_tokens_details"}
VARYING |= {"input_tokens_details", "cache_read_input_tokens", "cache_creation_input_tokens"}


def steady(node):
    if isinstance(node, dict):
        return {k: steady(v) for k, v in node.items() if k not in VARYING and v is not None}
    if isinstance(node, list):
        return [steady(each) for each in node]
    return pytest.approx(node, abs=1e-3) if isinstance(node, float) else node


def meaning(reply):
    """Return what a client can read in a reply."""
    kind = reply.headers["content-type"].partition(";")[0]
    if kind == "application/json":
        return kind, steady(reply.json)
    if kind == "text/event-stream":  # vLLM may put any number of tokens in a chunk
        *chunks, last = reply.events
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
        return kind, text, steady(chunks[-1].get("usage")), last
    return kind, reply.data, steady(json.loads(reply.headers.get("metadata", "{}")))


async def compare(rig, url, requests):
    """Check that each request gets the same 200 both ways, and is billed through Sluice."""
    await rig.start(backend_at(url))
    key = {"authorization": f"Bearer {API_KEY}"}
    differences = []
    async with aiohttp.ClientSession(url, headers=key) as session:
        for path, body in requests:

            def sent(body=body):
                if callable(body):
                    return {"data": body()}
                return (
                    {"data": body, "headers": JSON} if isinstance(body, bytes) else {"json": body}
                )

            async with session.post(path, **sent()) as response:
                direct = Reply(response.status, response.headers, await response.read())
            billed = await rig.metric("input_tokens_total")
            ours = await rig.request("POST", path, **sent())
            if (direct.status, ours.status) != (200, 200) or meaning(direct) != meaning(ours):
                differences.append((path, body, direct.data[:700], ours.data[:700]))
            elif "token" not in path and await rig.metric("input_tokens_total") <= billed:
                differences.append((path, body, "not billed"))
        async with session.get("/v1/models") as response:
            [theirs] = (await response.json())["data"]
    assert not differences, "\n".join(map(str, differences))
    assert (await rig.get("/v1/models/chat")).json["max_model_len"] == theirs["max_model_len"]


async def test_a_model_that_writes(rig, vllm_url):
    await compare(rig, vllm_url, GENERATING)
    assert (await rig.complete("Half: \ud83d", max_tokens=1)).status == 200


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize(("route", "body"), [(Route.CHAT, CHAT), (Route.COMPLETIONS, TEXT)])
async def test_its_chunks_take_the_fast_path(vllm_url, route, body, resumable):
    body = body | {"stream": True, "max_tokens": 12, "ignore_eos": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = body | {"stream_options": options, "return_token_ids": resumable}
    async with (
        aiohttp.ClientSession(vllm_url, headers={"authorization": f"Bearer {API_KEY}"}) as session,
        session.post(route, json=asked) as response,
    ):
        events = [each + b"\n\n" for each in (await response.read()).split(b"\n\n")[:-1]]
    rewriter = Rewriter(Body(route, json.dumps(body).encode()), resumable)
    rewriter.feed(b"".join(events[:2]))
    middle = events[2:-3]  # the last token, the usage and `[DONE]` follow
    assert middle
    assert all(map(rewriter.rewrite_token, middle))


async def test_each_route_of_vllms_is_served_or_known_to_be_left_out(rig, vllm_url):
    await rig.start()
    async with aiohttp.ClientSession() as session, session.get(f"{vllm_url}/openapi.json") as got:
        paths = (await got.json())["paths"]
    posts = {path for path in paths if "post" in paths[path]} - {*Route, "/ping"}
    operating = {"/scale_elastic_ep", "/is_scaling_elastic_ep"}
    assert posts - operating == {"/v1/responses/{response_id}/cancel"}  # nothing runs in background


def small_engine(model, *flags):
    module = f"serving.replica.vllm_serve {model} --enforce-eager --dtype float32"
    return running(module, "--max-model-len", "256", *flags)


@pytest.mark.long
async def test_a_model_that_embeds(rig):
    with small_engine(
        "sentence-transformers/all-MiniLM-L6-v2", "--trust-request-chat-template"
    ) as url:
        await compare(rig, url, EMBEDDING)


@pytest.mark.long
async def test_a_model_that_classifies(rig):
    with small_engine("cross-encoder/ms-marco-MiniLM-L6-v2") as url:
        await compare(rig, url, CLASSIFYING)


def speech(**fields):
    """Return a function that makes a form with these fields and a second of one note."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(
            b"".join(struct.pack("<h", int(9999 * math.sin(n / 6))) for n in range(16_000))
        )

    def form():
        data = aiohttp.FormData({"language": "en", "max_completion_tokens": "6"} | fields)
        data.add_field("file", file.getvalue(), filename="Zoë's note.wav")
        return data

    return form


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("soundfile"), reason="it needs vllm[audio]")
async def test_a_model_that_listens(rig):
    requests = [
        (Route.TRANSCRIPTIONS, speech(model="chat", prompt="Zoë")),
        (Route.TRANSCRIPTIONS, speech(response_format="text")),
        (
            Route.TRANSCRIPTIONS,
            speech(response_format="verbose_json", **{"timestamp_granularities[]": "segment"}),
        ),
        (Route.TRANSCRIPTIONS, speech(stream="true")),
        (Route.TRANSCRIPTIONS, speech(stream="True", stream_include_usage="true")),
        (Route.TRANSLATIONS, speech()),
    ]
    with small_engine("openai/whisper-tiny", "--max-num-batched-tokens", "2048") as url:
        await compare(rig, url, requests)
