import json

import pytest

from router.errors import ApiError
from router.request.body import STEERING_FIELDS, Body, Route
from router.request.media import ODD_URL
from router.request.prompt import TOKENS_PER_MEDIA_PART

URL = "https://pictures.example/a.png"
TEXT = "four" * 100
USER = [{"role": "user", "content": TEXT}]
ANY_ROUTE = {"messages": USER, "prompt": TEXT, "input": TEXT, "query": "", "documents": [TEXT]}
OWN_FIELDS = {"items": [TEXT], "texts": [TEXT], "questions": {"a": {}}}  # of the rarer routes


def body(route=Route.CHAT, **fields):
    return Body(route, json.dumps({"model": "m"} | fields).encode())


def sent(subject):
    return json.loads(subject.for_engine("m"))


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("route", Route)
def test_no_spelling_of_a_steering_field_reaches_the_engine(route):
    spelt = {spell(name): 1 for name in STEERING_FIELDS for spell in (str, str.upper, str.title)}
    shadows = {"Model": "other", "MAX_TOKENS": 9, "Cache_Salt": "a", "Previous_Response_Id": "r"}
    fields = (
        ANY_ROUTE
        | OWN_FIELDS
        | spelt
        | shadows
        | {"vllm_xargs": spelt | {"mine": 1}, "VLLM_XARGS": spelt}
    )
    written = json.dumps({"model": "other"} | fields)[:-1]
    subject = Body(route, f'{written}, "pri\\u006frity": -1, "model": "m"}}'.encode())
    assert subject.model == "m"
    assert sent(subject) == ANY_ROUTE | OWN_FIELDS | {"model": "m", "vllm_xargs": {"mine": 1}}


@pytest.mark.parametrize(
    ("route", "limit"),
    [(Route.CHAT, 1), (Route.COMPLETIONS, 2), (Route.MESSAGES, 2), (Route.RESPONSES, 3)],
)
def test_only_the_output_limit_that_the_engine_obeys_is_believed(route, limit):
    limits = {"max_completion_tokens": 1, "max_tokens": 2, "max_output_tokens": 3}
    assert body(route, **ANY_ROUTE, **limits).max_output_tokens == limit


@pytest.mark.parametrize(
    ("route", "fields", "texts"),
    [
        (Route.MESSAGES, {"messages": USER, "system": [{"type": "text", "text": TEXT}]}, 2),
        (Route.MESSAGES, {"messages": saying({"type": "tool_result", "content": TEXT})}, 1),
        (Route.MESSAGES, {"messages": saying({"input": {"a": TEXT}}, {"thinking": TEXT})}, 2),
        (Route.RESPONSES, {"input": TEXT, "instructions": TEXT}, 2),
        (Route.RESPONSES, {"input": [*USER, {"arguments": TEXT}, {"output": TEXT}]}, 3),
        (Route.RESPONSES, {"input": [*USER, {"summary": [{"text": TEXT}]}]}, 2),
        (Route.RESPONSES, {"input": TEXT, "previous_input_messages": USER}, 2),
        (Route.CHAT, {"messages": USER, "documents": [{"title": TEXT}], "chat_template": TEXT}, 3),
        *[
            (Route.CHAT, {"messages": [USER[0] | {field: TEXT}]}, 2)
            for field in ("name", "reasoning", "reasoning_content", "refusal", "tools")
        ],
        *[
            (route, ANY_ROUTE | {"documents": None, field: [TEXT]}, 2)
            for route in (Route.CHAT, Route.MESSAGES, Route.RESPONSES)
            for field in ("tools", "chat_template_kwargs")
        ],
        (Route.COMPLETIONS, {"prompt": [TEXT] * 2, "suffix": TEXT}, 4),
        (Route.RERANK, {"query": "", "documents": [TEXT] * 3, "instruction": TEXT}, 6),
        (Route.EMBEDDINGS, {"input": USER}, 1),
        (Route.RERANK, {"query": TEXT, "documents": [TEXT] * 3}, 6),
        (Route.SCORE, {"text_1": [TEXT] * 2, "text_2": [TEXT] * 2}, 4),
        (Route.SCORE, {"queries": TEXT, "items": {"content": [{"text": TEXT}]}}, 2),
        (Route.TOKENIZE, {"prompt": TEXT}, 0),
        (Route.CHAT_BATCH, {"messages": [USER, USER], "chat_template": TEXT}, 4),
        (Route.EMBEDDINGS, {"messages": [USER, USER]}, 2),
        (Route.EMBEDDINGS, {"input": [USER, USER]}, 2),
        (Route.POOLING, {"input": [TEXT] * 3}, 3),
        (Route.CLASSIFY, {"messages": USER}, 1),
        (Route.COHERE_EMBED, {"texts": [TEXT], "inputs": [{"content": [{"text": TEXT}]}]}, 2),
        (Route.GENERATIVE_SCORING, {"query": [1] * 100, "items": [TEXT] * 2}, 4),
        (Route.DECISIONS, {"state": TEXT, "questions": {"a": TEXT, "b": ""}}, 3),
        (Route.INVOCATIONS, {"query": TEXT, "documents": [TEXT]}, 2),
    ],
)
def test_every_text_of_a_prompt_is_sized(route, fields, texts):
    assert body(route, **fields).prompt.tokens == pytest.approx(100 * texts, abs=15)


def test_a_picture_is_not_sized_by_its_bytes():
    picture = {"type": "image", "source": {"type": "base64", "data": "A" * 100_000}}
    prompt = body(Route.MESSAGES, messages=saying(picture)).prompt
    assert (prompt.tokens, prompt.has_media) == (TOKENS_PER_MEDIA_PART + 4, True)


def test_text_beside_media_does_not_hide_it():
    pictured = body(messages=saying({"image_url": "data:,", "text": TEXT})).prompt
    embedded = body(Route.COMPLETIONS, prompt=TEXT, prompt_embeds="AAAA").prompt
    for prompt in (pictured, embedded):
        assert prompt.has_media and prompt.tokens >= TOKENS_PER_MEDIA_PART + 100
    assert not body(Route.COMPLETIONS, prompt=TEXT, prompt_embeds=None).prompt.has_media


def test_a_stream_cannot_hold_its_tokens_back_from_the_count():
    assert "stream_interval" not in sent(body(messages=USER, stream=True, stream_interval=10**6))


LINKED = {"type": "image_url", "image_url": {"url": URL}}
IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *[
            (route, {"messages": saying({f"{kind}_url": link, "text": "a decoy"})})
            for route in (Route.CHAT, Route.EMBEDDINGS, Route.TOKENIZE)
            for kind in ("image", "audio", "video")
            for link in (URL, {"url": URL})
        ],
        (Route.RESPONSES, {"input": saying({"type": "input_image", "image_url": URL})}),
        (Route.RESPONSES, {"input": [{"type": "function_call_output", "output": [LINKED]}]}),
        (Route.RESPONSES, {"input": "a", "previous_input_messages": saying(LINKED)}),
        (Route.EMBEDDINGS, {"input": saying(LINKED)}),
        (Route.MESSAGES, {"messages": saying(IMAGE)}),
        (Route.COUNT_TOKENS, {"messages": saying({"type": "tool_result", "content": [IMAGE]})}),
        (Route.RERANK, {"query": "a", "documents": [{"content": [LINKED]}]}),
        (Route.SCORE, {"data_1": {"content": [LINKED]}, "data_2": "a"}),
        (Route.CHAT_BATCH, {"messages": [USER, saying(LINKED)]}),
        (Route.CLASSIFY, {"messages": saying(LINKED)}),
        (Route.POOLING, {"data": {"scene": [URL]}}),
        (Route.INVOCATIONS, {"input": saying(LINKED)}),
        (Route.COHERE_EMBED, {"images": [URL]}),
        (Route.COHERE_EMBED, {"inputs": [{"content": [LINKED]}]}),
        *[(Route.DECISIONS, OWN_FIELDS | {kind: [URL]}) for kind in ("images", "audio", "videos")],
    ],
)
def test_a_url_is_found_wherever_vllm_looks(route, fields):
    data = json.dumps({"model": "m"} | fields).encode()
    for spelling in (b'url"', b'\\u0075rl"', b'ur\\u006C"'):
        assert Body(route, data.replace(b'url"', spelling)).media_hosts == ("pictures.example",)


def test_only_what_would_be_fetched_is_a_media_url():
    inline, local = {"image_url": {"url": "DATA:,"}}, {"image_url": "file:///a"}
    mention, argument = {"text": URL}, {"type": "tool_use", "input": {"image_url": URL}}
    subject = body(messages=saying(inline, local, mention, argument), tools=[LINKED])
    assert subject.media_hosts == (ODD_URL,)


def test_a_prompt_whose_urls_cannot_be_read_is_rejected():
    data = b'{"model":"m","messages":[{"content":[{"image_url":"a","x":1e999}]}]}'
    with pytest.raises(ApiError):
        Body(Route.CHAT, data)


def test_a_salt_depends_on_ours_and_on_the_callers():
    def salted(text, **own):
        subject = body(messages=USER, **own)
        subject.salt_with(text)
        return sent(subject)["cache_salt"]

    forged = salted("b", cache_salt=salted("a"))
    salts = [salted("a"), salted("b"), salted("a", cache_salt="b"), salted("ab"), forged]
    assert (len(set(salts)), salted("a")) == (5, salts[0])
    assert salted("@/" * 200).isalnum()  # vLLM takes neither those characters nor that length


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00\ude00", "\ufffd\ufffd\U0001f600\ufffd"),
        (r"\\ud83d", "\\ud83d"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
        (r"\\\ud83d", "\\\ufffd"),
    ],
)
def test_half_an_emoji_becomes_the_replacement_character(written, text):
    data = f'{{"model": "m", "prompt": "{written}", "user": "{written}"}}'.encode()
    assert sent(Body(Route.COMPLETIONS, data)) == {"model": "m", "prompt": text, "user": text}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_each_encoding_that_vllm_reads_is_read(encoding):
    data = '{"model": "m", "prompt": "Zoë"}'.encode(encoding)
    assert sent(Body(Route.COMPLETIONS, data))["prompt"] == "Zoë"


def test_numbers_and_flags_are_read_as_loosely_as_vllm_reads_them():
    loose = {"max_tokens": "16", "n": 2.0, "stream": 1, "stream_options": {"include_usage": "true"}}
    subject = body(messages=USER, **loose)
    assert (subject.max_output_tokens, subject.sequences, subject.streamed) == (16, 2, True)
    assert subject.has_stream_option("include_usage")


@pytest.mark.parametrize(
    ("flag", "meant"), [("yes", True), ("On", True), (1.0, True), ("no", False), (None, False)]
)
def test_each_spelling_of_a_flag_that_vllm_takes_is_taken(flag, meant):
    subject = body(messages=USER, stream=flag, stream_options={"include_usage": flag})
    assert (subject.streamed, subject.has_stream_option("include_usage")) == (meant, meant)


def test_an_invocation_that_asks_for_text_is_a_chat_or_a_completion():
    assert body(Route.INVOCATIONS, **ANY_ROUTE).route is Route.CHAT
    assert body(Route.INVOCATIONS, prompt=TEXT, input="").route is Route.COMPLETIONS


MANY = dict.fromkeys(map(str, range(2000)), 0)


@pytest.mark.parametrize(
    "fields",
    [
        MANY,
        {"stream_options": MANY},
        {"cache_salt": "x" * 5000},
        {"messages": saying(*({"image_url": f"http://{host}/"} for host in MANY))},
    ],
    ids=["fields", "options", "salt", "hosts"],
)
def test_what_the_event_loop_would_go_through_is_bounded(fields):
    with pytest.raises(ApiError):
        body(**{"messages": USER} | fields)
