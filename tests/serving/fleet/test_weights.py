"""The Fleet's downloads of the weights that the planner asks for."""

import asyncio
from types import SimpleNamespace

import pytest

from serving.fleet.weights import WeightFetcher
from tests.serving.plan.world import World, model


@pytest.fixture
async def fleet():
    """A model on one GPU whose new weights are being fetched, until `outcome` has a result."""
    world = World(1).apply(model()).settle()
    world.hub_answers = False
    world.apply(model(model="org/next")).run(1)
    outcome, ended, asked = asyncio.Future(), asyncio.Event(), []

    async def fetch_weights(weights, node):
        asked.append((weights.source, node))
        return await outcome

    def advance():
        for action in fetcher.advance(world.state, world.nodes):
            action.apply(world.now)

    fetcher = WeightFetcher(SimpleNamespace(fetch_weights=fetch_weights), ended.set)
    for _ in range(2):
        advance()
        await asyncio.sleep(0)
    assert asked == [("org/next", *world.nodes)]
    return SimpleNamespace(world=world, outcome=outcome, ended=ended, advance=advance)


@pytest.mark.parametrize(("why", "rollout"), [("", "complete"), ("it is gated", "stopped")])
async def test_a_rollout_goes_on_or_stops_when_the_download_ends(fleet, why, rollout):
    before = fleet.world.ids()
    fleet.outcome.set_result(why)
    await fleet.ended.wait()
    fleet.advance()
    assert fleet.world.run(30).rollout() == rollout
    assert (fleet.world.ids() == before) == bool(why)


async def test_a_rollback_ends_the_download(fleet):
    fleet.world.apply(model())
    fleet.advance()
    assert fleet.outcome.cancelled()
