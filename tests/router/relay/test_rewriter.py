import json

import pytest

from router.relay.body import Body, Route
from router.relay.rewriter import Rewriter, frame, payload_of
from tests.router.scripted import DONE, chunk, event, usage


def rewriter(**fields):
    body = {"model": "chat", "prompt": "Hello", "stream": True} | fields
    return Rewriter(Body(Route.COMPLETIONS, json.dumps(body).encode()))


def parsed(events):
    return [json.loads(data) for each in events.split(b"\n\n") if (data := payload_of(each))]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_the_output_is_the_same_wherever_the_bytes_are_split(newline):
    sent = (
        b": before the first event\n\n"
        + 'data:{"model":"served","choices":[{"text":"é\\n\\n"}],"x":1.10}\n\n'.encode()
        + b": ping\n\n"
        + chunk("b", "stop", usage=usage(7, 2))
        + event({"model": "served", "choices": [], "usage": usage(7, 2)})
        + DONE
    ).replace(b"\n", newline)
    expected = (
        'data: {"model":"chat","choices":[{"text":"é\\n\\n"}],"x":1.10}\n\n: ping\n\n'
        'data: {"model":"chat","choices":[{"index": 0, "text": "b", "finish_reason": "stop"}]}\n\n'
    ).encode()
    halves = [[sent[:at], sent[at:]] for at in range(len(sent))]
    for pieces in [*halves, [bytes([byte]) for byte in sent]]:
        subject = rewriter()
        assert b"".join(map(subject.feed, pieces)) == expected
        assert (subject.input_tokens, subject.output_tokens, subject.ended) == (7, 2, True)


def test_running_usage_is_summed_over_the_choices():
    subject = rewriter(n=2)
    subject.feed(chunk(usage=usage(5, 3)) + chunk(index=1, usage=usage(5, 2)))
    subject.feed(chunk(usage=usage(5, 4)))
    assert (subject.input_tokens, subject.output_tokens) == (5, 6)


def test_without_done_every_choice_must_have_finished():
    subject = rewriter(n=2)
    subject.feed(chunk(finish="stop"))
    assert not subject.complete
    subject.feed(chunk(index=1, finish="stop") + chunk(index=1))
    assert subject.complete


def test_nothing_follows_done():
    assert rewriter().feed(DONE + chunk() + event({"error": "late"})) == b""


@pytest.mark.parametrize("tokens", [-5, 10**400, "many"], ids=["negative", "huge", "text"])
def test_absurd_usage_is_not_counted_and_the_name_is_still_restored(tokens):
    subject, fields = rewriter(), {"model": "served", "usage": usage(tokens, tokens)}
    assert parsed(subject.feed(event(fields)))[0]["model"] == "chat"
    assert json.loads(subject.whole(json.dumps(fields).encode()))["model"] == "chat"
    assert (subject.input_tokens, subject.output_tokens) == (2, 0)


@pytest.mark.parametrize(
    "garbage",
    [b"<html>", b"[]", b'{"\xff":1}', b'{"a":' + b"[" * 100_000],
    ids=["html", "list", "encoding", "nesting"],
)
def test_an_unreadable_event_goes_out_as_it_came(garbage):
    assert rewriter().feed(frame(garbage)) == frame(garbage)
    assert rewriter().whole(garbage) is None


def test_an_event_of_several_lines_stays_one_event():
    sent = b'data: {"choices": [\ndata: {"text": "a"}]}\n\n'
    assert parsed(rewriter().feed(sent)) == [{"choices": [{"text": "a"}]}]


@pytest.mark.parametrize(
    ("error", "status"), [({"code": 400}, 400), ({"code": 200}, 502), ("text", 502)]
)
def test_an_error_event_ends_the_stream_with_its_status(error, status):
    subject = rewriter()
    assert subject.feed(event({"error": error}) + chunk()) == b""
    assert (subject.ended, subject.started, subject.error_status) == (True, False, status)
