import copy
import json
import random

import msgspec
import pytest

from router.relay.rewriter import Rewriter
from router.relay.stream import payload_of
from router.request.body import Body, Route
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
    fields["choices"] = [{"finish_reason": "stop"}]
    assert parsed(subject.feed(event(fields)))[0]["model"] == "chat"
    assert json.loads(subject.rewrite_whole(json.dumps(fields).encode()))["model"] == "chat"
    assert (subject.input_tokens, subject.output_tokens) == (2, 0)


@pytest.mark.parametrize(
    "garbage",
    [b"<html>", b"[]", b'{"a":"\xff"}', b'{"a":' + b"[" * 100_000, b'{"choi', b"[DONE]]"],
    ids=["html", "list", "encoding", "nesting", "cut", "nearly done"],
)
@pytest.mark.parametrize("field", [b"data: ", b"ata: "])
def test_an_unreadable_event_is_an_error_whatever_follows(field, garbage):
    subject = rewriter()
    assert len(parsed(subject.feed(chunk() + field + garbage + b"\n\n" + chunk() + DONE))) == 1
    assert b"garbled" in subject.error and not subject.complete
    assert rewriter().rewrite_whole(garbage) is None


def test_an_error_is_seen_beside_an_odd_field():
    subject = rewriter()
    subject.feed(event({"error": {"code": 503}, "usage": "odd"}) + DONE)
    assert (subject.error_status, subject.complete) == (503, False)


def test_odd_usage_hides_neither_an_abort_nor_the_end():
    subject = rewriter()
    subject.feed(chunk(finish="abort", usage="odd") + DONE)
    assert b"aborted" in subject.error
    subject = Rewriter(Body(Route.RESPONSES, b'{"model":"m","input":"a"}'))
    subject.feed(event({"type": "response.output_text.delta", "delta": "a"}))
    assert not subject.feed(event({"type": "response.incomplete", "usage": "odd"}))
    assert subject.complete


def test_counts_that_go_backwards_never_make_a_negative_bill():
    subject = rewriter()
    subject.feed(
        chunk(usage=usage(5, 9)) + event({"usage": usage(5, 0)}) + chunk(usage=usage(5, 1))
    )
    assert subject.output_tokens == 0


def test_a_choice_that_was_not_asked_for_finishes_nothing():
    subject = rewriter()
    subject.feed(chunk(index=1, finish="stop"))
    assert not subject.complete


def test_prompt_ids_that_are_cut_do_not_swallow_the_next_event():
    subject = Rewriter(Body(Route.COMPLETIONS, b'{"model":"m","prompt":"a"}'), resumable=True)
    subject.feed(b'data: {"prompt_token_ids":[1,\n\n' + chunk() + DONE)
    assert not subject.complete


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


def vllm_chunks(route, draw):
    """Yield chunks with vLLM's exact fields, and now and then something out of the ordinary."""
    count = 0
    for number in range(12):
        ids = [draw.randrange(9)] * draw.choice([1, 1, 1, 2])
        count += len(ids) + 1 if draw.random() < 0.02 else len(ids)
        words = draw.choice(["a", "", 'é"\n\n\\\x01', '"prompt_token_ids":[1]'])
        call = {"index": 0, "function": {"arguments": words}}
        odd = [
            {"reasoning": words},
            {"tool_calls": [call]},
            {"content": None, "tool_calls": []},
        ]
        delta = draw.choice(odd) if draw.random() < 0.1 else {"content": words}
        choice = {"index": 0} | ({"delta": delta} if route is Route.CHAT else {"text": words})
        choice |= {"logprobs": None, "finish_reason": "stop" if number == 11 else None}
        if route is Route.COMPLETIONS:
            choice |= {"stop_reason": None, "prompt_token_ids": None}
        choice["token_ids"] = ids if draw.random() < 0.98 else None
        so_far = {"prompt_tokens": 3, "total_tokens": 3 + count, "completion_tokens": count}
        if route is Route.CHAT:
            details = {"reasoning_tokens": 0} if draw.random() < 0.02 else None
            so_far["completion_tokens_details"] = details
        fields = {"id": "i", "object": "o", "created": number // 8, "model": "served"}
        fields |= {"early": 1} if draw.random() < 0.03 else {}
        fields |= {"choices": [choice], "usage": so_far}
        fields |= {"late": 1} if draw.random() < 0.07 else {}
        if not number:
            (fields if route is Route.CHAT else choice)["prompt_token_ids"] = [1, 2, 3]
        yield b"data: %b\n\n" % msgspec.json.encode(fields)


@pytest.mark.parametrize("route", [Route.CHAT, Route.COMPLETIONS])
@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("shows_ids", [False, True])
async def test_the_fast_path_gives_what_the_general_one_does(route, resumable, shows_ids):
    """An event whose `data:` has no space after it means the same, but takes the general path."""
    fields = {"model": "chat", "prompt": "a", "messages": [{}], "return_token_ids": shows_ids}
    body = Body(route, json.dumps(fields).encode())
    taken = 0
    for seed in range(20):
        fast, general = Rewriter(body, resumable), Rewriter(body, resumable)
        for data in vllm_chunks(route, random.Random(seed)):
            quick = seed % 2 and fast.rewrite_token(data)
            taken += bool(quick)
            out = quick or fast.feed(data)
            expected = general.feed(data.replace(b"data: ", b"data:", 1))
            assert parsed(out) == parsed(expected)
            assert await state(fast) == await state(general)
    assert taken > 75


@pytest.mark.parametrize(
    "delta",
    [{"reasoning": "a"}, {"tool_calls": [{"index": 1, "function": {"arguments": '{"a": "é'}}]}],
)
def test_a_parsers_chunk_takes_the_fast_path_and_ends_the_chance_to_resume(delta):
    subject = Rewriter(Body(Route.CHAT, b'{"model": "chat", "messages": [{}]}'), resumable=True)
    *opening, [last] = map(parsed, list(vllm_chunks(Route.CHAT, random.Random(0)))[:4])
    subject.feed(b"".join(event(each) for [each] in opening))
    assert subject.can_continue
    last["choices"][0]["delta"] = delta
    [passed_on] = parsed(subject.rewrite_token(b"data: %b\n\n" % msgspec.json.encode(last)))
    assert (passed_on["model"], passed_on["choices"][0]["delta"]) == ("chat", delta)
    assert not subject.can_continue


@pytest.mark.parametrize("route", [Route.CHAT, Route.COMPLETIONS])
def test_a_garbled_chunk_fares_the_same_on_both_paths(route):
    body = Body(route, b'{"model": "chat", "prompt": "a", "messages": [{}]}')
    draw = random.Random(0)
    for _ in range(1500):
        first, second, third, *_ = vllm_chunks(route, draw)
        at = draw.randrange(len("data: "), len(third) - 2)
        garble = draw.choice([b"", b'"', b"\\", b"0", b",", b"}", b"]", b"n", b"\xff", b"\t"])
        third = third[:at] + garble + third[at + draw.randrange(2) :]
        fast, general = Rewriter(body), Rewriter(body)
        fast.feed(first + second)
        general.feed(first + second)
        expected = general.feed(third.replace(b"data: ", b"data:", 1))
        assert parsed(fast.feed(third)) == parsed(expected)
        assert (fast.error, fast.output_tokens) == (general.error, general.output_tokens)


async def state(subject):
    counts = subject.output_tokens, subject.estimated, subject.complete, subject.can_continue
    kept = subject.transcript
    return counts, kept and (kept.prompt, kept.output, await settled_output(kept))


async def settled_output(transcript):
    """Return the ids that would be kept if every doubtful one were half a character."""

    async def decode(ids):
        return "\N{REPLACEMENT CHARACTER}"

    trial = copy.copy(transcript)
    trial.output = list(transcript.output)
    await trial.drop_half_character(decode)
    return trial.output
