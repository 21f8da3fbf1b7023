"""Live changes and faults, under steady streaming load, on a cluster of several nodes."""

import os
import signal

import psutil
import pytest
import ray
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from tests.e2e.fleet.cluster import Load, args, pids, restarted, role
from tests.e2e.harness import HELLO, App, engine_processes, example, is_running, wait_for

CRASHES = {
    "command": ["python", "-c", "raise SystemExit('no such model')"],
    "resources": {"gpus": 1},
}


@pytest.fixture(scope="module")
def deployed(cluster):
    (app,) = cluster.deploy(sluice=args(replicas=0))
    return app


@pytest.fixture
def app(cluster, deployed):
    """The app with no engine. After the test, removing its model must leave nothing behind."""
    deployed.status()
    yield deployed
    deployed.configure(args(name="idle", replicas=0))
    wait_for(lambda: set(deployed.status()["models"]) == {"idle"})
    wait_for(
        lambda: not (cluster.placements() or cluster.actors("ReplicaActor") or engine_processes())
    )


def change(app, config):
    """Apply a config, and return the replicas once they have settled."""
    app.configure(config)
    return app.settled()


def environment(replica):
    return psutil.Process(replica["pid"]).environ()


def test_edits_and_scaling_fail_no_request(cluster, app):
    tweak = {"name": "replica-tweaks", "config": {"env": {"TWEAKED": "yes"}}}
    edited = role(env={"EDITED": "yes"})
    first = change(app, args(replicas=2))
    with Load(app):
        second = change(app, args(edited, replicas=2))
        assert restarted(first, second) == set(first)
        assert {environment(replica)["EDITED"] for replica in second.values()} == {"yes"}

        third = change(app, args(edited, replicas=2, plugins=[tweak]))
        assert {environment(replica)["TWEAKED"] for replica in third.values()} == {"yes"}

        one = change(app, args(edited, replicas=1, plugins=[tweak]))
        assert pids(one).items() < pids(third).items()
        assert cluster.gpus_in_use() == len(one) == 1
        assert len(change(app, args(edited, replicas=2, plugins=[tweak]))) == 2


def test_four_to_none_to_four_without_waiting_ends_at_four(cluster, app):
    change(app, args(replicas=4))
    with Load(app):
        app.configure(args(replicas=0))
        app.until(lambda model: model["groups"]["ready"] == 0)
        replicas = change(app, args(replicas=4))

    assert sorted(replicas) == [f"chat-{group}-server-0-0" for group in range(4)]
    wait_for(lambda: len(cluster.actors("ReplicaActor")) == cluster.gpus_in_use() == 4)
    assert {p.environ()["SLUICE_REPLICA"] for p in engine_processes()} == set(replicas)


def test_a_leaving_replica_finishes_its_stream_up_to_the_limit(app):
    change(app, args())
    ask = {"model": "chat", "messages": HELLO, "stream": True}
    short = app.openai.chat.completions.create(**ask, max_tokens=80)
    endless = app.openai.chat.completions.create(**ask, max_tokens=100_000, n=2)
    app.configure(args(replicas=0))

    assert list(short)[-1].choices[0].finish_reason == "length"
    assert app.replicas()["chat-0-server-0-0"]["state"] == "draining"
    app.configure(args(replicas=0, drainTimeout="1s"))
    with pytest.raises(Exception, match="chat-0-server-0-0"):
        list(endless)


def test_apply_previews_rolls_and_rolls_back_with_one_replica_serving_throughout(cluster, app):
    first = change(app, args())
    too_large = app.cli("apply", cluster.file(sluice=args(role(gpus=5))), "--dry-run").stdout
    assert "models.chat.roles.server.resources.gpus: 1.0 -> 5.0" in too_large
    assert "Would restart: chat-0-server-0-0" in too_large
    assert "Cannot be placed now: chat" in too_large
    assert app.admin("GET", "config").json == args()

    with Load(app):
        applied = app.cli("apply", cluster.file(sluice=args(role(env={"V": "2"}))), "--wait")
        assert applied.returncode == 0, applied.stderr
        assert "0 of 1 groups ready" not in applied.stderr
        assert environment(app.replicas()["chat-0-server-0-0"])["V"] == "2"
        assert app.cli("rollback", "chat", "--wait").returncode == 0

    (back,) = app.replicas().values()
    assert back["revision"] == first["chat-0-server-0-0"]["revision"]
    assert "V" not in environment(back)

    stale = app.cli("apply", cluster.file(sluice=args(role(env={"V": "2"}), drainTimeout=9)))
    assert stale.returncode == 1 and "rollback chat" in stale.stderr


def test_on_full_gpus_weights_that_cannot_be_had_stop_no_engine(app):
    first = change(app, args(role(gpus=4), replicas=2))
    vllm = {"resources": {"gpus": 4}, "engineArgs": {"tensor-parallel-size": 4}}
    app.configure(args(vllm, replicas=2, model="/no/such/weights"))
    stopped = app.until(lambda model: model["rollout"]["state"] == "stopped")
    assert "the node has no /no/such/weights" in stopped["rollout"]["message"]
    assert pids(app.replicas()) == pids(first)


def test_a_bad_revision_stops_and_the_one_that_worked_goes_on(cluster, app):
    first = change(app, args())
    with Load(app):
        applied = app.cli("apply", cluster.file(sluice=args(CRASHES)), "--wait")
        assert applied.returncode == 1
        assert "has stopped" in applied.stderr and "no such model" in applied.stderr

        app.configure(args(CRASHES, replicas=2))
        app.until(lambda m: [replica["state"] for replica in m["replicas"]] == ["ready"] * 2)

    grown = app.replicas()
    assert pids(first).items() < pids(grown).items()
    assert len({replica["revision"] for replica in grown.values()}) == 1
    assert app.cli("rollback", "chat", "--wait").returncode == 0
    assert pids(app.replicas()) == pids(grown)


def test_by_role_only_the_changed_role_rolls(app):
    by_role = {"rolloutStrategy": {"type": "RoleRollingUpdate"}}
    before = change(app, args(role("a"), role("b", replicas=2, partition=1), **by_role))
    with Load(app):
        edited = role("b", replicas=2, partition=1, env={"V": "2"})
        after = change(app, args(role("a"), edited, **by_role))
    assert restarted(before, after) == {"chat-0-b-1-0"}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("None", {"chat-0-a-0-1"}),
        ("RoleRecreate", {"chat-0-a-0-0", "chat-0-a-0-1"}),
        ("ServingGroupRecreate", {"chat-0-a-0-0", "chat-0-a-0-1", "chat-0-b-0-0"}),
    ],
)
def test_killing_a_worker_restarts_what_the_policy_says(app, policy, expected):
    config = args(role("a", workerReplicas=1), role("b"), recoveryPolicy=policy)
    before = change(app, config)
    with Load(app):
        os.kill(before["chat-0-a-0-1"]["pid"], signal.SIGKILL)
        app.until(lambda model: any(replica.get("failures") for replica in model["replicas"]))
        assert restarted(before, app.settled()) == expected


def test_an_entry_and_its_workers_know_each_other_and_hold_their_own_gpus(app):
    labelled = {"name": "replica-labels", "scope": {"target": "Worker"}}
    replicas = change(app, args(role(gpus=2, workerReplicas=2), plugins=[labelled]))
    envs = [environment(replica) for replica in replicas.values()]

    assert [(env["WORKER_INDEX"], env["GROUP_SIZE"]) for env in envs] == [(i, "3") for i in "012"]
    assert [env["SLUICE_REPLICA"] for env in envs] == list(replicas)
    assert [r["labels"].get("worker-index") for r in replicas.values()] == [None, "1", "2"]
    gpus = {
        (replica["node"], gpu)
        for replica, env in zip(replicas.values(), envs, strict=True)
        for gpu in env["CUDA_VISIBLE_DEVICES"].split(",")
    }
    assert len(gpus) == 6


def test_a_gang_that_does_not_fit_holds_nothing_and_says_what_it_lacks(cluster, app):
    app.configure(args(role("a", gpus=3), role("b", gpus=2), replicas=2))
    model = app.until(lambda model: model["groups"]["ready"] == 1)
    waiting = [replica for replica in model["replicas"] if replica["state"] == "pending"]

    assert cluster.gpus_in_use() == 5
    assert len(waiting) == 2
    assert "needs 5 GPUs" in waiting[0]["message"]
    wait_for(lambda: cluster.gpus_of("PENDING") == 5)  # demand for an autoscaler


def test_roles_go_to_the_nodes_that_they_ask_for(app):
    picky = role("a") | {"resources": {"gpus": 0.5, "acceleratorType": "H100"}, "replicas": 2}
    topology = {"groupPolicy": {"highestTierName": "rack"}}
    replicas = change(app, args(picky, role("b"), networkTopology=topology))
    racks = {node["NodeID"]: node["Labels"].get("rack") for node in ray.nodes()}

    assert {racks[replica["node"]] for replica in replicas.values()} == {"b"}
    assert len({environment(r)["CUDA_VISIBLE_DEVICES"] for r in replicas.values()}) == 2


def test_split_roles_answer_in_two_steps_and_leave_nothing_held(app):
    def kv_in_use(replica):
        key = {"authorization": f"Bearer {environment(replica)['SLUICE_ENGINE_KEY']}"}
        lines = App(replica["url"]).request("GET", "/metrics", headers=key).text.splitlines()
        return float(next(x for x in lines if x.startswith("vllm:kv_cache_usage")).split()[-1])

    replicas = change(app, args(role("prefill"), role("decode")))
    with Load(app):  # the simulated decode engine refuses a request with no matching prefill
        assert app.chat().headers["x-sluice-replica"] == "chat-0-decode-0-0"
    wait_for(lambda: not any(kv_in_use(r) or r["tokens"] for r in app.replicas().values()), 20)
    assert len({environment(r)["VLLM_NIXL_SIDE_CHANNEL_PORT"] for r in replicas.values()}) == 2


def test_adapters_and_aliases_come_and_go_with_no_restart(app):
    before = change(app, args())
    alias = {"name": "canary", "targets": [{"model": "support"}]}
    app.configure(args(adapters=[{"name": "support", "source": "org/lora"}]) | {"aliases": [alias]})

    assert [app.chat(name).json["model"] for name in ("support", "canary")] == ["support", "canary"]
    assert app.settled()["chat-0-server-0-0"]["adapters"] == ["support"]
    assert pids(change(app, args())) == pids(before)
    assert app.chat("support").status == 404


def test_a_users_own_plugin_and_a_runtime_env_reach_the_engine(app):
    config = example("own-plugin.yaml")["applications"][0]["args"]
    config["models"][0]["roles"][0]["runtimeEnv"] = {"env_vars": {"FROM_RAY": "yes"}}
    replica = change(app, config)["chat-0-server-0-0"]

    assert environment(replica)["OTEL_SERVICE_NAME"] == "search/chat-0-server-0-0"
    assert environment(replica)["FROM_RAY"] == "yes"


def test_a_hung_engine_is_replaced_and_its_requests_go_to_another(app):
    before = change(app, args(replicas=2, stallTimeout="2s"))
    os.kill(before["chat-0-server-0-0"]["pid"], signal.SIGSTOP)

    assert [app.chat().status for _ in range(4)] == [200] * 4
    app.until(lambda model: any(replica.get("failures") for replica in model["replicas"]))
    assert restarted(before, app.settled()) == {"chat-0-server-0-0"}


def test_a_node_that_ray_drains_is_left_with_no_failed_request(cluster, app):
    (before,) = change(app, args()).values()
    cluster.add_node("c")  # so that two are left for the next test
    with Load(app):
        gcs = GcsClient(ray.get_runtime_context().gcs_address)
        preemption = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
        assert gcs.drain_node(before["node"], preemption, "a spot instance", 0)[0]
        app.until(lambda m: [r.get("node") != before["node"] for r in m["replicas"]] == [True])
        assert app.settled()["chat-0-server-0-0"]["node"] != before["node"]


def test_losing_a_node_recovers(cluster, app):
    cluster.add_node("d")
    before = change(app, args(role(gpus=4), replicas=2))
    lost = before["chat-0-server-0-0"]["node"]
    engine = psutil.Process(before["chat-0-server-0-0"]["pid"])
    on_lost_node = [engine, engine.parent()]  # the parent is its actor
    with Load(app):  # its streams are continued on the other nodes
        cluster.remove_node(lost)
        app.until(lambda model: all(replica.get("node") != lost for replica in model["replicas"]))
        assert len(app.settled()) == 2
    wait_for(lambda: cluster.gpus_in_use() == 8)
    wait_for(lambda: not any(map(is_running, on_lost_node)), timeout=30)
