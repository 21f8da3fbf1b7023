"""A batch stream on an engine with one place, which interactive requests keep taking away."""

import json
import re

from tests.router.rig import Reply, model

BATCH, URGENT = {"x-sluice-objective": "batch"}, {"x-sluice-objective": "urgent"}
OBJECTIVES = [{"name": "batch", "priority": -10}, {"name": "urgent", "priority": 10}]


def one_place(**flow_control):
    return model(limit=1, objectives=OBJECTIVES, **flow_control)


def text_of(events):
    choices = [choice for each in events if each != "DONE" for choice in each["choices"]]
    return "".join(c["delta"]["content"] if "delta" in c else c["text"] for c in choices)


def counts(events):
    usage = events[-2]["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


async def past_some_text(content):
    """One event further, so that the pause may fall inside a character."""
    data = b""
    while not re.search(rb'"(text|content)": ?"[^"]', data):
        assert not content.at_eof(), "the stream ended before it could be paused"
        data += await content.readany()
    return data + await content.readany()


async def interrupted(rig, path, body, times):
    """The stream's events. Each attempt gets somewhere, or the core would stop pausing it."""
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
