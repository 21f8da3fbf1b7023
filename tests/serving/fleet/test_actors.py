"""What the replica actors are told, with mocks in their place."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import TaskUnschedulableError

from serving.fleet.actors import ActorWatcher, KeeperClient
from serving.fleet.hooks import PluginPass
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


async def test_only_a_report_that_differs_wakes_the_planner():
    state = placed(roles=[{"engine": "simulated"}])
    ((model_state, replica),) = state.all_replicas()
    Start(model_state, replica, 0).apply(0)
    phases, all_told = ["starting", "starting", "ready", "ready"], asyncio.Event()

    async def observe(known):
        if not phases:
            all_told.set()
            await asyncio.Future()
        return {"phase": phases.pop(0)}

    actor = Mock(
        claim_ports=Mock(remote=AsyncMock(return_value=[])),
        start=Mock(remote=AsyncMock()),
        observe=Mock(remote=observe),
    )
    wake = Mock()
    watcher = ActorWatcher(Mock(actor=lambda _: actor), wake, own_address="10.0.0.5")
    watcher.update(state, NODES)
    await all_told.wait()
    watcher.close()
    assert wake.call_count == 2


@pytest.mark.parametrize(
    ("error", "halts"), [(TaskUnschedulableError("no such node"), False), (OSError("full"), True)]
)
async def test_a_download_that_loses_its_node_is_no_failure_of_the_weights(
    monkeypatch, error, halts
):
    monkeypatch.setattr("ray.get_runtime_context", lambda: Mock(runtime_env={}))
    task = Mock(remote=AsyncMock(side_effect=error))
    monkeypatch.setattr("serving.fleet.actors._fetch_weights", Mock(options=lambda **_: task))
    assert bool(await KeeperClient("llm").fetch_weights(Mock(runtime_env={}), "node")) == halts


@pytest.mark.parametrize(
    ("worker_has", "reads_adapters", "told"),
    [
        ({}, True, ["org/a", ""]),
        ({"adapter_paths": {"org/a": "/copy"}}, True, ["org/a", "/copy"]),
        ({"adapter_errors": {"org/a": "no room"}}, True, ["org/a", "no room"]),
        ({}, False, "org/a"),  # as the last release launched it, whose actor takes only a source
    ],
)
async def test_an_entry_hears_what_its_workers_have_of_an_adapter(worker_has, reads_adapters, told):
    role = {"workerReplicas": 1, "engineArgs": {"tp": 2}}
    state = placed(roles=[role], adapters=[{"name": "a", "source": "org/a"}])
    ((model_state, replica),) = state.all_replicas()
    for process in replica.processes:
        Start(model_state, replica, process.index).apply(0)
    for process in replica.processes:
        process.launch = PluginPass(NODES).call("on_create", model_state, replica, process).run()
        process.launch.reads_adapters &= reads_adapters
    for name, value in worker_has.items():
        setattr(replica.processes[1], name, value)

    entry, worker = actors = Mock(), Mock()
    watcher = ActorWatcher(Mock(actor=lambda p: actors[p.index]), Mock(), own_address="10.0.0.5")
    watcher.update(state, NODES)
    watcher.close()
    entry.set_adapters.remote.assert_called_once_with({"a": told})
    worker.set_adapters.remote.assert_called_once_with({"a": "org/a"})


@pytest.mark.parametrize(("gateways_on_head", "news"), [(True, []), (False, ["failed"])])
async def test_an_engine_on_loopback_is_restarted_once_gateways_leave_the_head(
    gateways_on_head, news
):
    state = placed()
    ((model_state, replica),) = state.all_replicas()
    Start(model_state, replica, 0).apply(0)
    replica.entry.phase, replica.entry.url = "ready", "http://127.0.0.1:20000"
    watcher = ActorWatcher(Mock(), Mock(), own_address="10.0.0.5")
    watcher.gateways_on_head = gateways_on_head
    watcher.update(state, NODES)
    watcher.close()
    assert [each.phase for each in watcher.news.values()] == news
