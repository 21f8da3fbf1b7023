"""The table that routers get, and when their reports let a draining engine count as idle."""

import asyncio

import pytest

from router.division import Division, Seat
from router.table import Report
from serving.config.file import parse_args
from serving.fleet.hooks import PluginPass
from serving.fleet.publisher import Publisher
from serving.plan.actions import Drain, Ready, Start
from tests.serving.plugins.launches import NODES, placed


def running(device="gpu", sync_wait=0, other_routers_wait=0, **model):
    """Return the state of a model whose engines are ready, and a publisher that lists them."""
    state = placed(device, **model)
    for model_state, replica, process in list(state.all_processes()):
        start = Start(model_state, replica, process.index)
        start.apply(1)
        start.process.launch = (
            PluginPass(NODES).call("on_create", model_state, replica, start.process).run()
        )
        start.process.url = "http://engine"
        Ready(model_state, replica, process.index).apply(1)
    publisher = Publisher(sync_wait, other_routers_wait)
    publisher.publish(parse_args(state.args), state)
    return state, publisher


async def test_a_draining_engine_is_busy_until_every_router_has_seen_it_go_and_is_done():
    state, publisher = running()
    ((model_state, replica, entry),) = state.all_processes()
    offered = publisher.table.version
    Drain(model_state, replica, "removed").apply(2)
    publisher.publish(parse_args(state.args), state)
    withdrawn = publisher.table.version
    assert publisher.busy() == {entry.id}  # no router has been heard, which is not idleness

    await publisher.sync(Report("old", offered))
    await publisher.sync(Report("new", withdrawn))
    assert publisher.busy() == {entry.id}
    await publisher.sync(Report("old", withdrawn, frozenset({entry.id})))
    assert publisher.busy() == {entry.id}
    await publisher.sync(Report("old", withdrawn))
    assert publisher.busy() == set()


def test_a_model_is_billed_the_gpus_of_engines_that_start_or_serve_and_not_those_asleep():
    state = placed("gpu", roles=[{"engineArgs": {"tensor-parallel-size": 4}, "workerReplicas": 1}])
    ((model_state, replica),) = state.all_replicas()
    publisher = Publisher()

    def held():
        publisher.publish(parse_args(state.args), state)
        return publisher.table.gpus[model_state.name]

    replica.placement.granted = False
    assert held() == 0
    replica.placement.granted = True
    assert held() == 4
    replica.turn = "asleep"
    assert held() == 0


async def test_a_new_fleet_leaves_time_for_a_router_that_is_stopping_to_be_heard():
    state, publisher = running(other_routers_wait=600)
    ((model_state, replica, entry),) = state.all_processes()
    Drain(model_state, replica, "removed").apply(2)
    publisher.publish(parse_args(state.args), state)
    await publisher.sync(Report("new", publisher.table.version))
    assert publisher.busy() == {entry.id}


async def test_a_router_gets_no_table_when_nothing_has_changed():
    state, publisher = running()
    report = Report("r", publisher.table.version)
    publisher.publish(parse_args(state.args), state)
    assert await publisher.sync(report) is None


async def test_a_waiting_router_gets_a_change_at_once():
    state, publisher = running(sync_wait=600)
    report = Report("r", publisher.table.version)
    waiting = asyncio.create_task(publisher.sync(report))
    await asyncio.sleep(0)
    publisher.publish(parse_args(state.args | {"tenants": [{"name": "t"}]}), state)
    assert (await waiting).config.tenant_weights == {"t": 1}


async def test_a_clock_that_went_back_does_not_strand_a_router():
    _, publisher = running()
    ahead = publisher.table.version + 10**12
    assert (await publisher.sync(Report("r", ahead))).version > ahead


@pytest.mark.parametrize(
    ("device", "role", "served_name", "max_sequences"),
    [
        ("gpu", {}, "chat", None),
        ("cpu", {}, "chat", 8),
        ("gpu", {"engineArgs": {"max-num-seqs": 64, "dp": 2}}, "chat", 128),
        ("gpu", {"command": ["x"]}, "org/m", None),
    ],
)
def test_the_router_learns_what_the_engine_was_started_with(
    device, role, served_name, max_sequences
):
    (backend,) = running(device, roles=[role])[1].table.backends
    assert (backend.served_name, backend.endpoint.max_sequences) == (served_name, max_sequences)


@pytest.mark.parametrize(
    ("role", "max_adapters"),
    [({}, 1), ({"engineArgs": {"max-loras": 3}}, 3), ({"command": ["x"]}, None)],
)
def test_the_router_learns_how_many_adapters_an_engine_runs_at_once(role, max_adapters):
    (backend,) = running(roles=[role])[1].table.backends
    assert backend.endpoint.max_adapters == max_adapters


def weights(device="gpu", args=None, **model):
    _, publisher = running(device, roles=[{"engineArgs": args or {}}], **model)
    return publisher.table.backends[0].endpoint.weights_id


def tweaks(args):
    return [{"name": "replica-tweaks", "config": {"engineArgs": args}}]


@pytest.mark.parametrize(
    "args",
    [
        {"revision": "v2"},
        {"dtype": "half"},
        {"hf-overrides": {"rope_theta": 1}},
        {"hf-overrides.rope_theta": 1},
        {"kv_cache_dtype": "fp8"},
        {"override-generation-config": {"temperature": 0}},
        {"a-flag-of-a-later-vllm": True},
    ],
)
def test_a_flag_that_may_change_answers_makes_other_weights(args):
    assert weights() not in (weights(args=args), weights(plugins=tweaks(args)))


def test_another_model_or_device_makes_other_weights():
    assert len({weights(), weights(model="org/b"), weights("cpu")}) == 3


def test_tuning_keeps_the_weights():
    args = {"seed": 1, "tp": 2, "max_num_seqs": 4, "compilation-config.mode": 0}
    assert weights() == weights(args=args) == weights(plugins=tweaks({"max_num_seqs": 4}))


def test_an_engine_from_before_every_engine_had_a_key_is_still_offered():
    state, publisher = running()
    assert [process.key for *_, process in state.all_processes()] == [None]
    assert [(b.api_key, b.draining) for b in publisher.table.backends] == [(None, False)]


async def test_no_engine_is_idle_while_one_of_several_routers_is_unheard():
    state, publisher = running()
    ((model_state, replica, entry),) = state.all_processes()
    Drain(model_state, replica, "removed").apply(2)
    publisher.publish(parse_args(state.args), state)
    await publisher.sync(Report("first", publisher.table.version, seat=Seat(0, Division(2))))
    assert publisher.busy() == {entry.id}
    await publisher.sync(Report("second", publisher.table.version, seat=Seat(1, Division(2))))
    assert publisher.busy() == set()
