import json

import pytest

from router.relay.rewriter import Rewriter
from router.request.body import Body, Route
from router.request.resumable import is_resumable
from tests.router.rig import HELLO
from tests.router.scripted import DONE, event, usage

PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]


def chat(**fields):
    body = {"model": "chat", "messages": HELLO, "stream": True} | fields
    return Body(Route.CHAT, json.dumps(body).encode())


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "min_tokens": 4},
        {"n": 1, "stop": [], "tools": None, "logprobs": False, "presence_penalty": 0.0},
        {"response_format": {"type": "text"}, "chat_template_kwargs": {"a": 1}},
        {"seed": 0, "temperature": 0},
    ],
    ids=str,
)
def test_plain_sampling_is_resumable(fields):
    assert is_resumable(chat(**fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": False},
        {"n": 2},
        {"messages": PICTURE},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a+"}},
        {"logprobs": True},
        {"logprobs": 0},
        {"stop": "."},
        {"bad_words": ["no"]},
        {"seed": 0},
        {"frequency_penalty": 0.5},
        {"presence_penalty": -1},
        {"echo": True},
        {"made_up": 1},
    ],
    ids=str,
)
def test_a_field_that_a_continuation_would_lose_makes_a_request_unresumable(fields):
    assert not is_resumable(chat(**fields))


OPENING = {
    "prompt_token_ids": [1, 2],
    "choices": [{"delta": {"role": "assistant", "content": ""}}],
    "usage": usage(2, 0),
}


ONE_TOKEN = usage(2, 1)


def token(delta=None, usage=ONE_TOKEN, **choice):
    choice = {"delta": delta or {"content": "a"}, "token_ids": [7]} | choice
    return event({"choices": [choice], "usage": usage})


def can_continue(events, **fields):
    rewriter = Rewriter(chat(**fields), resumable=True)
    rewriter.feed(events)
    return rewriter.can_continue


@pytest.mark.parametrize("events", [b"", event(OPENING), event(OPENING) + token()])
def test_a_stream_whose_ids_account_for_it_can_continue(events):
    assert can_continue(events)


SPOILERS = {
    "reasoning": token({"reasoning": "hm"}),
    "reasoning parser": token(usage=ONE_TOKEN | {"completion_tokens_details": {"a": 0}}),
    "no ids": token(token_ids=None),
    "too few ids": token(usage=usage(2, 2)),
    "no usage": token(usage=None),
    "no choice": token() + event({"choices": []}),
    "finished": token(finish_reason="stop"),
    "done": token() + DONE,
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_stream_that_its_ids_do_not_account_for_cannot_continue(spoiler):
    assert not can_continue(event(OPENING) + SPOILERS[spoiler])


def test_a_stream_without_the_ids_of_its_prompt_cannot_continue():
    assert not can_continue(event(OPENING | {"prompt_token_ids": None}) + token())


def test_ids_that_the_client_has_seen_are_never_taken_back():
    half_a_character = event(OPENING) + token({"content": ""})
    assert can_continue(half_a_character)
    assert not can_continue(half_a_character, return_token_ids=True)
