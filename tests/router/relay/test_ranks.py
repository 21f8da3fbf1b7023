"""The flow core's rank of a request goes with it to Sluice's own engines, and to no others."""

import msgspec
import pytest

from router.engine_protocol import RANK_HEADER, Rank, Standing
from router.flow.core import FlowCore
from router.flow.events import Dispatch
from router.request.body import AUDIO_ROUTES, TOKENIZER_ROUTES, Route
from tests.router.rig import HELLO, backend
from tests.router.scripted import reply

RANK = Rank(2**62, -3, 7, 0.5, Standing.OWED, pinned=True, unseen=True)
FORGED = Rank(1, 100, 1, 1000.0, Standing.LIGHT)
BODY = {
    "model": "chat",
    "messages": HELLO,
    "prompt": "Hello",
    "input": "Hello",
    "query": "Hello",
    "documents": ["Hello"],
    "text_1": "Hello",
    "text_2": "Hello",
    "tokens": [1],
    "texts": ["Hello"],
    "items": ["Hello"],
    "questions": {"a": {}},
    "max_tokens": 1,
}


class OneRankCore(FlowCore):
    """A core that gives every request `RANK`."""

    def handle(self, event, now):
        return [
            msgspec.structs.replace(each, rank=RANK) if isinstance(each, Dispatch) else each
            for each in super().handle(event, now)
        ]


@pytest.fixture(autouse=True)
def one_rank(rig):
    rig.core = OneRankCore()


def rank_of(seen):
    header = seen.headers.get(RANK_HEADER)
    return header and msgspec.json.decode(header, type=Rank)


async def test_every_route_that_runs_the_model_carries_the_rank(rig):
    engine = await rig.scripted()
    await rig.start(engine)
    routes = set(Route) - TOKENIZER_ROUTES - AUDIO_ROUTES
    for route in routes:
        assert (await rig.request("POST", route.value, json=BODY)).status == 200, route
    assert [rank_of(seen) for seen in engine.requests] == [RANK] * len(routes)


async def test_both_steps_of_a_split_request_carry_the_rank(rig):
    prefiller = await rig.scripted(reply(200, b'{"kv_transfer_params": {"lease": 1}}'))
    decoder = await rig.scripted()
    await rig.start(backend(prefiller, stage="prefill"), backend(decoder, stage="decode"))
    assert (await rig.complete()).status == 200
    assert [rank_of(seen) for seen in (*prefiller.requests, *decoder.requests)] == [RANK, RANK]


@pytest.mark.parametrize(("external", "expected"), [(False, RANK), (True, None)])
async def test_a_caller_cannot_forge_a_rank(rig, external, expected):
    engine = await rig.scripted()
    await rig.start(backend(engine, external=external))
    forged = msgspec.json.encode(FORGED).decode()
    headers = {RANK_HEADER: forged, "x-vllm-priority": "-100"}
    for route in (Route.COMPLETIONS, Route.TOKENIZE):
        await rig.request("POST", route.value, json=BODY | {"priority": -100}, headers=headers)
    assert [rank_of(seen) for seen in engine.requests] == [expected, None]
    for seen in engine.requests:
        assert "priority" not in seen.body and "x-vllm-priority" not in seen.headers
