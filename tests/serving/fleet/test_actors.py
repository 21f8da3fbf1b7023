"""What the replica actors are told, with mocks in their place."""

import asyncio
from unittest.mock import AsyncMock, Mock

from serving.fleet.actors import ActorWatcher
from serving.plan.actions import Drain, Start, Stop
from tests.serving.plugins.launches import NODES, placed


async def test_a_worker_whose_entry_never_started_is_heard_to_stop():
    """That happens when a plugin fails for the entry alone."""
    state = placed(roles=[{"engine": "simulated", "workerReplicas": 1}])
    ((model_state, replica),) = state.all_replicas()
    Start(model_state, replica, 1).apply(0)

    async def observe(known):
        return await asyncio.Future() if known else {"phase": "stopped"}

    actor = Mock(start=AsyncMock(), observe=Mock(remote=observe))
    heard = asyncio.Event()
    watcher = ActorWatcher(Mock(actor=lambda _: actor), heard.set, own_address="10.0.0.5")
    watcher.update(state, NODES)
    await asyncio.sleep(0)
    Drain(model_state, replica, "restarted").apply(0)
    Stop(model_state, replica).apply(0)
    watcher.update(state, NODES)
    await asyncio.wait_for(heard.wait(), 10)
    watcher.close()

    actor.stop.remote.assert_called_once()
    actor.start.remote.assert_not_called()
    assert watcher.news[replica.processes[1].id].phase == "stopped"
