"""The hashes of a prompt's leading blocks, by which a replica with it in cache is found."""

import json
from unittest.mock import Mock

import pytest

from router.errors import ApiError
from router.flow.events import Outcome, Reject
from router.relay.frontend import FrontEnd
from router.request.body import Body, Route
from router.request.caller import Caller
from router.request.prompt import BLOCK_TOKENS, MAX_BLOCKS
from tests.router.rig import config, model

LONG = "Il était une fois. " * 100


def prompt(route=Route.CHAT, encoding=None, **fields):
    return Body(route, json.dumps({"model": "m"} | fields, **encoding or {}).encode()).prompt


def turn(content, role="user"):
    return {"role": role, "content": content}


def shared(first, second):
    return len(set(first.blocks) & set(second.blocks))


def test_a_follow_up_extends_the_chain_of_the_turn_before():
    first = prompt(messages=[turn(LONG)])
    second = prompt(messages=[turn(LONG), turn(LONG, "assistant"), turn("And then?")])
    assert second.blocks[: len(first.blocks)] == first.blocks
    assert [len(p.blocks) for p in (first, second)] == [
        p.tokens // BLOCK_TOKENS for p in (first, second)
    ]


def test_how_the_json_is_written_makes_no_difference():
    parts = [{"type": "text", "text": LONG}]
    other = prompt(messages=[turn(parts)], encoding={"ensure_ascii": False, "indent": 2})
    assert other.blocks == prompt(messages=[turn(LONG)]).blocks


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [turn("X" + LONG[1:])]},
        {"messages": [turn(LONG, "system")]},
        {"messages": [turn(LONG)], "tools": [{"type": "function"}]},
    ],
)
def test_a_difference_at_the_start_changes_every_block(fields):
    assert shared(prompt(**fields), prompt(messages=[turn(LONG)])) == 0


def test_pictures_are_told_apart():
    def asking_about(url):
        return prompt(messages=[turn([{"image_url": {"url": url}}, {"text": LONG}])])

    assert asking_about("a").blocks == asking_about("a").blocks
    assert shared(asking_about("a"), asking_about("b")) == 0


def test_token_ids_are_hashed_by_the_block():
    ids = list(range(3 * BLOCK_TOKENS))
    whole, cut = (prompt(Route.COMPLETIONS, prompt=each) for each in (ids, [ids[:-1], ids]))
    assert (len(whole.blocks), cut.blocks) == (3, whole.blocks[:2])


def test_a_huge_prompt_has_a_bounded_chain():
    assert len(prompt(Route.COMPLETIONS, prompt="x" * 1_200_000).blocks) == MAX_BLOCKS


async def test_the_core_sees_no_block_shared_across_adapters_or_salts():
    control = Mock()
    front = FrontEnd(control)
    front.configure(config(chat=model(adapters=["lora"])))
    control.open.side_effect = lambda arrival, _: front.deliver(
        Reject(arrival.id, Outcome.SATURATED)
    )
    for fields in [{}, {}, {"model": "lora"}, {"cache_salt": "a"}, {"cache_salt": "b"}]:
        data = json.dumps({"model": "chat", "prompt": LONG} | fields).encode()
        with pytest.raises(ApiError):
            await front.serve(Body(Route.COMPLETIONS, data), Caller("id"), sink=None)
    arrivals = [call.args[0] for call in control.open.call_args_list]
    first, again, *others = [set(arrival.prefix_hashes) for arrival in arrivals]
    assert first == again
    assert len(first.union(*others)) == 4 * len(first) > 0
