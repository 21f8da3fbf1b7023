"""A body goes as soon as its request has ended, and does not wait for the cycle collector."""

import gc
import sys

import pytest

from router.api import inference
from router.request.body import Body
from tests.router.rig import model, until
from tests.router.scripted import answer, chunk, drop, hang, reply, stream


@pytest.fixture
def bodies(monkeypatch):
    """Gives how many bodies' bytes something still refers to."""
    seen = [bytes(100)]  # nothing refers to the first

    def tracked(route, data, bounds):
        seen.append(bytes(bytearray(data)))
        return Body(route, seen[-1], bounds)

    def held():
        unused, *counts = map(sys.getrefcount, seen)
        assert counts
        return sum(count > unused for count in counts)

    monkeypatch.setattr(inference, "Body", tracked)
    gc.disable()
    yield held
    gc.enable()


@pytest.mark.parametrize(
    "script",
    [answer, reply(400), reply(500), drop, stream(chunk(), drop)],
    ids=["answered", "invalid", "error", "dropped", "cut"],
)
async def test_after_an_answer_or_a_failure(rig, bodies, script):
    await rig.start(await rig.scripted(script), await rig.scripted(script))
    await rig.complete(stream=True)
    await until(lambda: not bodies())


async def test_after_a_refusal_and_a_cancel(rig, bodies):
    await rig.start(await rig.scripted(hang), chat=model(limit=1, maxRequests=1))
    running, waiting = await rig.begin(), await rig.begin()
    assert (await rig.complete()).status == 429
    for request, left in ((waiting, 2), (running, 1)):
        await until(lambda left=left: bodies() == left)
        request.cancel()
    await until(lambda: not bodies())
