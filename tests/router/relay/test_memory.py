"""A body is freed as soon as its request has ended, without waiting for the cycle collector."""

import asyncio
import gc
import json
import sys

import pytest

from router.api.inference import infer
from router.api.reader import RequestReader
from router.request.body import Route
from tests.router.rig import model, until
from tests.router.scripted import answer, chunk, drop, hang, reply, stream


class Client:
    """Sends one completion over ASGI, so that the router gets the very bytes that it keeps."""

    def __init__(self, rig, **fields):
        self.status = None
        self._data = json.dumps({"model": "chat", "prompt": "Hello"} | fields).encode()
        self._own_references = sys.getrefcount(self._data)
        self._messages = asyncio.Queue()
        self._messages.put_nowait({"type": "http.request", "body": self._data})
        scope = {"path": Route.COMPLETIONS.value, "query_string": b"", "headers": []}
        reader = RequestReader(rig.front, rig.gateways[0].owner.find_refusal)
        self.done = asyncio.create_task(
            infer(reader, Route.COMPLETIONS, scope, self._messages.get, self._send)
        )

    @property
    def body_is_held(self):
        return sys.getrefcount(self._data) > self._own_references

    def disconnect(self):
        self._messages.put_nowait({"type": "http.disconnect"})

    async def _send(self, message):
        self.status = message.get("status", self.status)


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (answer, 200),
        (reply(400), 400),
        (reply(500), 500),
        (drop, 502),
        (stream(chunk(), drop), 200),
    ],
    ids=["answered", "invalid", "error", "dropped", "cut"],
)
async def test_a_body_is_freed_after_an_answer_or_a_failure(rig, script, status):
    await rig.start(await rig.scripted(script), await rig.scripted(script))
    client = Client(rig, stream=True)
    await client.done
    assert client.status == status
    await until(lambda: not client.body_is_held)


async def test_a_body_is_freed_after_a_rejection_or_a_disconnect(rig):
    await rig.start(await rig.scripted(hang), chat=model(limit=1, maxRequests=1))
    running = Client(rig)
    await until(lambda: rig.open_requests == 1)
    waiting = Client(rig)
    await until(lambda: rig.open_requests == 2)
    rejected = Client(rig)
    await rejected.done
    assert rejected.status == 429
    await until(lambda: not rejected.body_is_held)
    for client in (waiting, running):
        assert client.body_is_held
        client.disconnect()
        await client.done
        await until(lambda client=client: not client.body_is_held)
