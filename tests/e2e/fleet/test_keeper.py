"""What engines survive, and that nothing outlives its application. The tests run in order."""

import os
import signal

import psutil
import pytest
import ray
from ray import serve

from tests.e2e.fleet.cluster import Load, args, pids
from tests.e2e.harness import App, engine_processes, is_running, wait_for
from tests.e2e.stopping import ONE_PLACE, OpenRequests

# An engine with a child of its own, as vLLM has.
WITH_A_CHILD = {
    "command": [
        "sh",
        "-c",
        "sleep 3600 & exec python -m serving.simulated --host {host} --port {port} --model chat",
    ],
    "resources": {"gpus": 1},
}


@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
def neighbour():
    return "still here"


@pytest.fixture(scope="module")
def apps(cluster):
    serve.run(neighbour.bind(), name="neighbour", route_prefix="/neighbour")
    apps = cluster.deploy(one=args(WITH_A_CHILD, replicas=2), two=args())
    for app in apps:
        app.settled()
    return apps


def kill_serve_replica(app, deployment):
    def current():
        prefix = f"SERVE_REPLICA::{app.name}#{deployment}#"
        named = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
        return next((name for name in named if name.startswith(prefix)), None)

    victim = current()
    ray.kill(ray.get_actor(victim, namespace="serve"))
    wait_for(lambda: current() not in (None, victim))


def test_joins_a_running_serve_under_a_prefix_beside_other_apps(cluster, apps):
    assert [app.chat().status for app in apps] == [200, 200]
    assert apps[0].status()["dataPath"] == "proxy"
    assert App(cluster.url("/neighbour")).request("GET", "").text == "still here"
    assert apps[0].token_file.read_text() != apps[1].token_file.read_text()


def test_an_engine_off_the_head_answers_only_the_router(apps):
    [replica] = apps[1].replicas().values()
    key = psutil.Process(replica["pid"]).environ()["SLUICE_ENGINE_KEY"]
    assert App(replica["url"]).chat().status == 401
    assert key not in apps[1].admin("GET", "status").text


def test_a_client_that_leaves_frees_its_place_behind_the_default_proxy(apps):
    body = {"model": "chat", "prompt": "Hi", "max_tokens": 100_000}
    assert apps[1].request("POST", "/v1/completions", body, timeout=1).status == 0
    apps[1].until(lambda model: model["inFlight"] == 0, timeout=30)


def test_engines_and_live_changes_outlast_the_fleet_and_the_router(cluster, apps):
    app = apps[0]
    engines = pids(app.replicas())
    app.admin("PUT", "objectives/live", {"priority": 7})

    with Load(app):
        kill_serve_replica(app, "Fleet")
        assert pids(app.settled()) == engines
    kill_serve_replica(app, "Router")

    assert pids(app.settled()) == engines
    assert app.chat(headers={"x-sluice-objective": "live"}).status == 200
    assert len(cluster.actors("ReplicaActor")) == cluster.gpus_in_use() == 3


def test_a_killed_replica_actor_takes_its_engine_with_it(cluster, apps):
    before = apps[0].replicas()["chat-0-server-0-0"]
    engine = psutil.Process(before["pid"])
    family = [engine, *engine.children(recursive=True)]
    os.kill(engine.ppid(), signal.SIGKILL)

    wait_for(lambda: not any(map(is_running, family)), timeout=10)
    apps[0].until(lambda model: any(replica.get("failures") for replica in model["replicas"]))
    assert apps[0].settled()["chat-0-server-0-0"]["pid"] != before["pid"]
    wait_for(lambda: len(cluster.actors("ReplicaActor")) == cluster.gpus_in_use() == 3)


def test_a_dead_keeper_restarts_its_own_engines_and_keeps_the_live_config(cluster, apps):
    before, others = (pids(app.replicas()) for app in apps)
    ray.kill(ray.get_actor("keeper:one", namespace="sluice"))

    apps[0].until(lambda model: not {r.get("pid") for r in model["replicas"]} & {*before.values()})
    assert len(apps[0].settled()) == 2
    assert apps[0].chat(headers={"x-sluice-objective": "live"}).status == 200
    assert pids(apps[1].replicas()) == others
    wait_for(lambda: cluster.gpus_in_use() == 3)


def test_deleting_an_app_frees_its_own_and_nothing_else(cluster, apps):
    others = pids(apps[1].replicas())
    serve.delete("one")

    wait_for(lambda: len(cluster.actors("Keeper")) == len(cluster.actors("ReplicaActor")) == 1)
    wait_for(lambda: len(cluster.placements()) == 1)
    assert pids(apps[1].replicas()) == others
    assert apps[1].chat().status == 200


def test_another_app_that_takes_the_name_frees_the_engines(cluster, apps):
    cluster.deploy(two=args(), three=args())[1].settled()
    serve.run(neighbour.bind(), name="two", route_prefix="/two")
    wait_for(lambda: len(cluster.actors("Keeper")) == len(cluster.placements()) == 1)


def test_shutting_serve_down_spares_a_stream_through_its_proxy_and_leaves_nothing(cluster, apps):
    app = App(cluster.url("/three"), "three")
    app.configure(args(flowControl=ONE_PLACE))
    with OpenRequests(app, "chat") as busy:
        shut_down = busy.meanwhile(serve.shutdown)
        busy.assert_queued_is_rejected()
        busy.assert_stream_goes_on()
    shut_down.result()
    wait_for(lambda: not (cluster.actors("Keeper") or cluster.actors("ReplicaActor")))
    wait_for(lambda: not (cluster.placements() or engine_processes()))
