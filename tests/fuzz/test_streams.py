"""Feeds the rewriter split, cut and garbled streams, and reads its output as `openai` would."""

import codecs
import json
import re

import pytest
from openai._streaming import SSEDecoder

from router.relay.rewriter import Rewriter
from router.relay.stream import frame_event
from router.request.body import Body, Route
from tests.fuzz.budget import draws
from tests.fuzz.mutations import ODD_BYTES, garbled, mutated, pieces
from tests.router.scripted import DONE, usage

WORDS = ("é", "\N{PARROT}\u2028", "\n\ndata: [DONE]\n\n", '"prompt_token_ids":[1]')
ODD = (*ODD_BYTES, DONE, b"[DONE]", b"\rdata: [DONE]\r\r", b"data: ", b": ping\n\n", b'"error":1,')
BETWEEN_EVENTS = re.compile(rb"(^|\n)(data(: ?)?)?$|(\d}}|3]})$")
KINDS = [(route, False) for route in (Route.RESPONSES, Route.MESSAGES)] + [
    (route, resumable) for route in (Route.CHAT, Route.COMPLETIONS) for resumable in (False, True)
]

pytestmark = pytest.mark.parametrize(("route", "resumable"), KINDS)


def chunks(route):
    envelope = {"id": "i", "object": "o", "created": 1, "model": "served"}
    for count, word in enumerate(WORDS, start=1):
        choice = {"index": 0} | (
            {"delta": {"content": word}} if route is Route.CHAT else {"text": word}
        )
        choice |= {"finish_reason": "stop" if word == WORDS[-1] else None, "token_ids": [count]}
        fields = envelope | {"choices": [choice], "usage": usage(3, count)}
        if count == 1:
            (fields if route is Route.CHAT else choice)["prompt_token_ids"] = [1, 2, 3]
        yield fields
    yield envelope | {"choices": [], "usage": usage(3, len(WORDS))}


def events(route):
    total = {"input_tokens": 3, "output_tokens": len(WORDS)}
    if route is Route.RESPONSES:
        done = {"model": "served", "status": "completed", "usage": total}
        return [
            {"type": "response.created", "response": {"model": "served"}},
            *({"type": "response.output_text.delta", "delta": word} for word in WORDS),
            {"type": "response.completed", "response": done},
        ]
    if route is Route.MESSAGES:
        return [
            {"type": "message_start", "message": {"model": "served"}},
            *({"type": "content_block_delta", "delta": {"text": word}} for word in WORDS),
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": total},
            {"type": "message_stop"},
        ]
    return list(chunks(route))


def written(route, sent):
    """Return the bytes of a stream of these events."""
    named = route in (Route.RESPONSES, Route.MESSAGES)
    data = b""
    for each in sent:
        text = json.dumps(each, ensure_ascii=False, separators=(",", ":"), default=str)
        name = str(each.get("type")) if named and isinstance(each, dict) else ""
        data += frame_event(text.encode(errors="surrogatepass"), name.encode(errors="replace"))
    return data if named else data + DONE


def relayed(route, resumable, parts):
    """Return what the client gets, whether the router takes it for complete, and the bill."""
    body = {"model": "chat", "prompt": "a", "input": "a", "messages": [{}], "stream": True}
    subject = Rewriter(Body(route, json.dumps(body).encode()), resumable)
    out = b"".join(map(subject.feed, parts))
    finished = subject.complete and not subject.error
    out += subject.missing_total() + subject.closing if finished else b""
    return out, finished, (subject.input_tokens, subject.output_tokens)


def payloads(data):
    return [
        each.data.strip() for each in SSEDecoder().iter_bytes(iter([data])) if each.data.strip()
    ]


def text_of(data):
    words = []
    for fields in (json.loads(each) for each in payloads(data) if each != "[DONE]"):
        part = (fields.get("choices") or [fields])[0]
        said = part.get("delta", part)
        words.append(said if isinstance(said, str) else said.get("text") or said.get("content"))
    return tuple(filter(None, words))


def looks_finished(data):
    """Return whether a client would find a closing event in the stream."""
    closing = ("message_stop", "response.completed")
    return any(
        p.startswith("[DONE]") or json.loads(p).get("type") in closing for p in payloads(data)
    )


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_every_split_gives_the_same_whole_answer(route, resumable, newline):
    sent = codecs.BOM_UTF8 + written(route, events(route)).replace(b"\n\n", b"\n\n: ping\n\n\n", 2)
    out, *_ = expected = relayed(route, resumable, [sent])
    assert (text_of(out), looks_finished(out), expected[1:]) == (WORDS, True, (True, (3, 4)))
    assert b"served" not in out
    sent = sent.replace(b"\n", newline)
    assert relayed(route, resumable, [bytes([byte]) for byte in sent]) == expected
    for at in range(len(sent)):
        assert relayed(route, resumable, [sent[:at], sent[at:]]) == expected


@pytest.mark.parametrize("then", [b"", b"\n\n", b"\n\n" + DONE], ids=["eof", "blank", "done"])
def test_a_stream_cut_at_any_byte_looks_finished_only_if_it_is_whole(route, resumable, then):
    sent = written(route, events(route))
    for at in range(len(sent)):
        if DONE in then and DONE in sent and BETWEEN_EVENTS.search(sent[:at]):
            continue  # the engine's own `[DONE]` is taken at its word
        out, finished, _ = relayed(route, resumable, [sent[:at] + then])
        assert looks_finished(out) == finished
        assert text_of(out) == (WORDS if finished else WORDS[: len(text_of(out))])


def test_garbage_never_reaches_the_client_and_is_never_skipped(route, resumable):
    clean = written(route, events(route))
    for draw in draws(600):
        sent = garbled(clean, draw, ODD)
        if draw.random() < 0.4:
            sent = written(route, mutated(events(route), draw))
        out, finished, bill = relayed(route, resumable, [sent])
        assert relayed(route, resumable, pieces(sent, draw)) == (out, finished, bill), sent
        apart = [each + b"\n\n" for each in sent.split(b"\n\n")]
        assert relayed(route, resumable, [*apart[:-1], apart[-1][:-2]])[1:] == (finished, bill), (
            sent
        )
        got = [json.loads(each) for each in payloads(out) if each != "[DONE]"]
        assert all(isinstance(each, dict) and not each.get("error") for each in got), sent
        assert finished or not looks_finished(out), sent
        assert all(0 <= tokens < 2**40 for tokens in bill), sent
