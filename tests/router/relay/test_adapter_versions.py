"""An adapter that changes: the engines know each version by a name that clients never see."""

import asyncio
import dataclasses

import pytest
from aiohttp import web

from router.engines.client import COMPUTE_HERE
from tests.router.pausing import START, rest, text_of
from tests.router.rig import Reply, backend, model
from tests.router.scripted import reply


def having(engine, *versions, **fields):
    """Return a backend with these versions of the adapter `tuned`, the newest first."""
    plain = backend(engine, adapters=["tuned"], **fields)
    pairs = tuple(("tuned", version) for version in versions)
    endpoint = dataclasses.replace(plain.endpoint, adapter_versions=pairs)
    return dataclasses.replace(plain, endpoint=endpoint)


async def test_a_request_gets_the_newest_version_under_its_own_name(rig):
    engine = await rig.scripted(reply(200, b'{"model": "tuned@2", "choices": [{"text": "a"}]}'))
    await rig.start(having(engine, "tuned@2", "tuned@1"), chat=model(adapters=["tuned"]))
    assert (await rig.complete(model="tuned")).json["model"] == "tuned"
    await rig.request("POST", "/tokenize", json={"model": "tuned", "prompt": "Hi"})
    assert [request.body["model"] for request in engine.requests] == ["tuned@2", "tuned@2"]


@pytest.mark.parametrize("router_restarts", [False, True])
async def test_a_stream_resumes_on_the_version_that_began_it(rig, router_restarts):
    changed = asyncio.Event()

    async def begin_and_fail(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(START)
        await changed.wait()
        return response

    first, new, both = [await rig.scripted(each) for each in (begin_and_fail, rest, rest)]
    chat = model(adapters=["tuned"])
    await rig.start(having(first, "tuned@1"), chat=chat)
    body = {"model": "tuned", "prompt": "Hi", "stream": True, "max_tokens": 9}
    async with rig.http.post("/v1/completions", json=body) as response:
        data = await response.content.readany()
        now = having(new, "tuned@2"), having(both, "tuned@2", "tuned@1")
        await rig.publish(having(first, "tuned@2", "tuned@1", draining=True), *now, chat=chat)
        if router_restarts:
            await rig.kill_router()
            await rig.replace_router()
        changed.set()
        events = Reply(200, {}, data + await response.content.read()).events
    assert text_of(events) == "abz"
    assert not new.requests
    assert [request.body["model"] for request in both.requests] == ["tuned@1"]


async def test_a_prefill_that_lacks_the_version_of_its_decode_is_passed_over(rig):
    prefiller, decoder = await rig.scripted(), await rig.scripted()
    pair = having(prefiller, "tuned@1", stage="prefill"), having(decoder, "tuned@2", stage="decode")
    await rig.start(*pair, chat=model(adapters=["tuned"]))
    assert (await rig.complete(model="tuned")).status == 200
    assert not prefiller.requests
    assert decoder.requests[0].body["kv_transfer_params"] == COMPUTE_HERE
