"""What the replica actors are told, with stand-ins for them."""

import asyncio
from unittest.mock import AsyncMock, Mock

from serving.fleet import actors
from serving.plan.actions import Drain, Start, Stop
from tests.serving.plugins.launches import NODES, placed


async def test_a_worker_whose_entry_never_started_is_heard_to_stop(monkeypatch):
    """As when a plugin fails for the entry alone."""
    monkeypatch.setattr(actors.ray.util, "get_node_ip_address", lambda: "10.0.0.5")
    state = placed(roles=[{"engine": "simulated", "workerReplicas": 1}])
    ((serving, unit),) = state.units()
    Start(serving, unit, 1).apply(0)

    async def observe(known):
        return await asyncio.Future() if known else {"phase": "stopped"}

    actor = Mock(start=AsyncMock(), observe=Mock(remote=observe))
    heard = asyncio.Event()
    followers = actors.Followers(Mock(actor=lambda _: actor), heard.set)
    followers.update(state, NODES)
    await asyncio.sleep(0)
    Drain(serving, unit, "restarted").apply(0)
    Stop(serving, unit).apply(0)
    followers.update(state, NODES)
    await asyncio.wait_for(heard.wait(), 10)
    followers.close()

    actor.stop.remote.assert_called_once()
    actor.start.remote.assert_not_called()
    assert followers.news[unit.replicas[1].id].phase == "stopped"
