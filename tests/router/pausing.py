"""Helpers for pausing a batch stream, on an engine with one place that urgent requests take."""

import json
import re

from tests.router.rig import Reply, model
from tests.router.scripted import DONE, event, stream, usage

BATCH, URGENT = {"x-sluice-objective": "batch"}, {"x-sluice-objective": "urgent"}
OBJECTIVES = [{"name": "batch", "priority": -10}, {"name": "urgent", "priority": 10}]
PROMPT_IDS = [1, 2, 3]


def one_place(**flow_control):
    return model(limit=1, objectives=OBJECTIVES, **flow_control)


def text_of(events):
    choices = [choice for each in events if each != "DONE" for choice in each["choices"]]
    return "".join(c["delta"]["content"] if "delta" in c else c["text"] for c in choices)


def counts(events):
    usage = events[-2]["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


async def past_some_text(content):
    """Read one event past the first text, so that a pause may fall inside a character."""
    data = b""
    while not re.search(rb'"(text|content)": ?"[^"]', data):
        assert not content.at_eof(), "the stream ended before it could be paused"
        data += await content.readany()
    return data + await content.readany()


async def interrupted(rig, path, body, times):
    """Pause a stream this many times, and return its events.

    Each attempt is left to write something, or the core would stop pausing the request.
    """
    body = {"model": "chat", "stream": True, "stream_options": {"include_usage": True}} | body
    async with rig.http.post(path, json=body, headers=BATCH) as response:
        assert response.status == 200, await response.text()
        data = b""
        for _ in range(times):
            data += response.content.read_nowait() + await past_some_text(response.content)
            assert (await rig.complete(headers=URGENT, max_tokens=1)).status == 200
        events = Reply(200, {}, data + await response.content.read()).events
    assert events[-1] == "DONE", json.dumps(events[-1])
    return events


def tokens(*steps, prompt=PROMPT_IDS, finish=None):
    """Return vLLM's events for a completion. Each step is a text and its ids."""
    events, count = [], 0
    for number, (text, ids) in enumerate(steps, start=1):
        count += len(ids)
        choice = {
            "index": 0,
            "text": text,
            "finish_reason": finish if number == len(steps) else None,
            "prompt_token_ids": prompt if number == 1 else None,
            "token_ids": ids,
        }
        fields = {"id": f"cmpl-{len(prompt)}", "created": len(prompt), "choices": [choice]}
        events.append(event(fields | {"usage": usage(len(prompt), count)}))
    return b"".join(events)


START = tokens(("a", [10]), ("b", [11]))


async def rest(request):
    """A script that ends a continued answer with one more token, "z"."""
    prompt = (await request.json())["prompt"]
    return await stream(tokens(("z", [99]), prompt=prompt, finish="stop"), DONE)(request)
