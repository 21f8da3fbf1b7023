"""What Sluice assumes of Ray beyond its stable API. An upgrade of Ray should fail here first.

These tests need no cluster. `tests/e2e/` shows the same things at work on one.
"""

import ast
import asyncio
import dataclasses
import inspect
import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
import uvicorn
import uvloop
import yaml
from ray import serve
from ray._private import state
from ray._private.node import Node
from ray._raylet import InnerGcsClient
from ray.autoscaler._private import autoscaler, monitor
from ray.autoscaler.v2 import utils as autoscaler_v2
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.experimental import internal_kv
from ray.runtime_env import RuntimeEnv
from ray.scripts import scripts
from ray.serve import context
from ray.serve._private import constants, haproxy_templates, http_util, replica
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.controller import ServeController
from ray.serve.config import ProxyLocation
from ray.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    HTTPOptionsSchema,
    ServeStatus,
)
from ray.util.placement_group import PlacementGroup

from router import ray_compat
from router.ray_compat import AppStatus, accept_eagerly
from serving.config.role import ACCELERATOR_LABEL, RUNTIME_ENV_KEYS
from serving.fleet.cluster import NODE_ID_LABEL
from serving.replica.process import BLOCKS, SIDE_CHANNELS

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "router/ray_compat.py"
# The CLI may name Serve's variables, as text that it writes to or reads from a user's config.
# Importing `ray_compat`, and so Ray, would slow every command.
CLI = [*ROOT.glob("serving/cli/*.py"), ROOT / "serving/haproxy.py"]


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    """Many of Ray's functions would otherwise start a cluster when they find none."""
    monkeypatch.setattr(ray, "init", lambda: None)


# No other module reaches past Ray's stable API

# Add a name only if Ray documents it, and does not mark it as alpha or as a developer API.
STABLE_API = {
    "ray.actor.ActorHandle",
    "ray.cancel",
    "ray.exceptions.ActorUnavailableError",  # a developer API, but public calls raise it
    "ray.exceptions.RayActorError",
    "ray.exceptions.RayError",
    "ray.exceptions.TaskUnschedulableError",
    "ray.get",
    "ray.get_runtime_context",
    "ray.init",
    "ray.kill",
    "ray.remote",
    "ray.serve.Application",
    "ray.serve.deployment",
    "ray.serve.handle.DeploymentHandle",
    "ray.serve.ingress",
    "ray.shutdown",
    "ray.util.get_node_ip_address",  # unmarked, but `ray.util` exports it
    "ray.util.placement_group.PlacementGroup",
    "ray.util.placement_group.placement_group",
    "ray.util.placement_group.remove_placement_group",
    "ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy",
    "ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy",
    "ray.wait",
}
SPECIAL_NAME = re.compile(r"\b__(?:ray|serve|internal)_\w+|\bray\.(?:\w+\.)*_\w+")
SERVE_VARIABLE = re.compile(r"RAY_SERVE_\w*")


def ray_imports(tree):
    """Yield the local name and the full name of everything that a module imports from Ray."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if full.partition(".")[0] == "ray":
                    yield alias.asname or alias.name, full


def unstable_uses(source):
    """Return whatever a module's source uses of Ray that is not in `STABLE_API`."""
    found = set(SPECIAL_NAME.findall(source))
    tree = ast.parse(source)
    imported = dict(ray_imports(tree))
    if not imported:
        return found
    names = set(imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if re.fullmatch(r"_[a-z]\w*", node.attr) and owner not in ("self", "cls"):
                found.add(node.attr)
            first, dot, rest = owner.partition(".")
            if first in imported and "(" not in rest:
                names.add(f"{imported[first]}{dot}{rest}.{node.attr}")
        elif isinstance(node, ast.keyword) and (node.arg or "").startswith("_"):
            found.add(node.arg)
    # A package on the way to a stable name is allowed too.
    return found | {n for n in names if not any(f"{s}.".startswith(f"{n}.") for s in STABLE_API)}


def test_no_other_module_uses_a_private_or_unstable_part_of_ray():
    found = {}
    for package in ("policies", "router", "serving"):
        for file in set((ROOT / package).rglob("*.py")) - {COMPAT}:
            source = file.read_text()
            uses = unstable_uses(source)
            if file not in CLI:
                uses.update(SERVE_VARIABLE.findall(source))
            if uses:
                found[str(file.relative_to(ROOT))] = uses
    assert not found, "move these into router/ray_compat.py"


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray._private import state",
        "from ray.core.generated import autoscaler_pb2",
        "from ray.experimental.internal_kv import internal_kv_get_gcs_client as client",
        "import ray as r; r.nodes()",
        "from ray import serve; serve.status()",
        "import ray; ray.get_runtime_context()._worker",
        "from ray import serve; serve.deployment(_internal=True)",
        "importlib.import_module('ray.serve._private')",
        "handle.__ray_call__.remote(print)",
        "def __serve_build_asgi_app__(self): ...",
    ],
)
def test_each_way_of_reaching_into_ray_is_noticed(source):
    assert unstable_uses(source)


def test_each_use_gives_its_reason_and_when_it_can_be_removed():
    for node in ast.parse(COMPAT.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            assert re.search("Why: .*Remove when: ", ast.get_docstring(node), re.S), node.name


@pytest.mark.slow
def test_neither_actor_imports_what_it_does_not_need():
    script = """if True:
        import sys, serving.replica.actor
        assert "ray.serve" not in sys.modules
        import serving.fleet.keeper
        assert "ray.autoscaler.v2" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


# What Serve knows of an application


@pytest.mark.parametrize(
    ("status", "running", "deleting"),
    [("RUNNING", True, False), ("DELETING", False, True), ("DEPLOYING", False, False)],
)
def test_an_applications_status_can_be_read(monkeypatch, status, running, deleting):
    inspect.signature(serve.status).bind()
    overview = ApplicationStatusOverview(ApplicationStatus[status], "", 0, {"Fleet": Mock()})
    monkeypatch.setattr(serve, "status", lambda: ServeStatus(applications={"llm": overview}))
    assert ray_compat.app_status("llm") == AppStatus(running, deleting, frozenset({"Fleet"}))
    assert ray_compat.app_status("another") is None


def test_a_replicas_context_names_its_application():
    inspect.signature(serve.get_replica_context).bind()
    assert isinstance(context.ReplicaContext.app_name, property)


def test_serves_client_can_be_forgotten(monkeypatch):
    monkeypatch.setattr(context, "_global_client", Mock())
    ray_compat.forget_controller()
    assert context._global_client is None


def test_serves_client_has_the_http_options():
    inspect.signature(context._get_global_client).bind()
    assert isinstance(ServeControllerClient.http_config, property)


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ([], "proxy"),
        (["ENABLE_DIRECT_INGRESS"], "direct-ingress"),
        (["THROUGHPUT_OPTIMIZED"], "direct-ingress"),
        (["THROUGHPUT_OPTIMIZED", "ENABLE_HA_PROXY"], "haproxy"),
    ],
)
def test_the_data_path_follows_serves_variables(monkeypatch, variables, path):
    for name in ("ENABLE_DIRECT_INGRESS", "THROUGHPUT_OPTIMIZED", "ENABLE_HA_PROXY"):
        monkeypatch.setenv(f"RAY_SERVE_{name}", "1" if name in variables else "0")
    controller = Mock()
    monkeypatch.setattr(context, "_get_global_client", lambda: Mock(_controller=controller))
    monkeypatch.setattr(ray, "get", lambda found: found)
    controller.get_proxy_location.remote.return_value = ProxyLocation.HeadOnly
    assert ray_compat.data_path() == path
    controller.get_proxy_location.remote.return_value = ProxyLocation.Disabled
    assert ray_compat.data_path() == "own-port"


def test_serve_tells_a_replica_what_it_needs_to_take_the_port():
    inspect.signature(ServeController.get_proxy_location).bind(Mock())
    inspect.signature(Node.get_session_dir_path).bind(Mock())
    _, *options = (each.name for each in dataclasses.fields(ray_compat.UnproxiedHttp))
    assert {*options} == HTTPOptionsSchema.model_fields.keys()
    assert "self._route_prefix = self._version.route_prefix" in inspect.getsource(replica)


# How a Serve replica starts and stops


async def test_serve_has_an_ingress_build_its_http_application():
    class Hello(ray_compat.Ingress):
        async def _start_http_app(self):
            return hello

    serve.ingress()(Hello)  # it refuses a class that lacks the method
    assert await getattr(Hello(), replica.SERVE_BUILD_ASGI_APP_METHOD)() is hello


@pytest.mark.parametrize(("node", "bound"), [("127.0.0.1", "127.0.0.1:0"), ("192.0.2.7", "[::]:0")])
def test_a_replicas_grpc_port_is_on_loopback_if_its_node_is(monkeypatch, node, bound):
    class Server:
        def add_insecure_port(self, address):
            return address

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: node)
    ray_compat.keep_to_loopback()
    assert replica.add_port_to_grpc_server(Server(), "[::]:0") == bound


async def test_a_replica_can_be_made_to_prepare_before_serve_stops_it(monkeypatch):
    assert "self._replica_impl: Replica =" in inspect.getsource(replica.ReplicaActor)
    steps = []

    async def note(step):
        steps.append(step)

    fake = Mock(_graceful_shutdown_task=None, _event_loop=asyncio.get_running_loop())
    fake._perform_graceful_shutdown = lambda: note("stop")
    worker = Mock(actors={"id": Mock(_replica_impl=fake)}, actor_id="id")
    monkeypatch.setattr(ray._private.worker, "global_worker", worker)
    ray_compat.before_stopping(lambda: note("prepare"))
    await replica.Replica.perform_graceful_shutdown(fake)
    assert steps == ["prepare", "stop"]


def test_a_deployments_replicas_are_known_by_their_actors_names(monkeypatch):
    def actor(name, deployment, app):
        return {"name": ReplicaID(name, DeploymentID(deployment, app)).to_full_id_str()}

    others = [actor("b", "Router", "app"), actor("c", "Gateway", "other"), {"name": "keeper:app"}]
    listed = [actor("a", "Gateway", "app"), *others]
    monkeypatch.setattr(ray.util, "list_named_actors", lambda all_namespaces: listed)
    assert ray_compat.live_replicas("app", "Gateway") == {"a"}
    assert "replica_id" in context.ReplicaContext.__annotations__


def test_serves_controller_can_be_made_to_close_its_proxies_last(monkeypatch):
    closed = []

    class Proxies(Mock):
        def shutdown(self):
            closed.append(True)

    controller = Mock(_shutdown_start_time=None, proxy_state_manager=Proxies())
    controller.application_state_manager.is_ready_for_shutdown.return_value = False
    client = Mock(_controller=Mock(__ray_call__=Mock(remote=lambda function: function(controller))))
    monkeypatch.setattr(context, "_get_global_client", lambda: client)

    def closes_them(deployments_are_gone):
        closed.clear()
        controller.deployment_state_manager.is_ready_for_shutdown.return_value = (
            deployments_are_gone
        )
        ServeController.shutdown(controller)
        return bool(closed)

    assert closes_them(False)  # once it does not, `close_proxies_last` can go
    for _ in range(2):
        ray_compat.close_proxies_last()
        assert [closes_them(False), closes_them(True)] == [False, True]


# The cluster's nodes, and its autoscaler


def test_nodes_come_with_their_free_resources_and_whether_they_drain(monkeypatch):
    inspect.signature(state.available_resources_per_node).bind()
    inspect.signature(state.state.get_draining_nodes).bind()
    node = {"Alive": True, "NodeManagerAddress": "192.0.2.7", "Resources": {"GPU": 2}, "Labels": {}}
    nodes = [node | {"NodeID": "a"}, node | {"NodeID": "b"}, node | {"NodeID": "c", "Alive": False}]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(state, "available_resources_per_node", lambda: {"a": {"GPU": 1}})
    monkeypatch.setattr(state.state, "get_draining_nodes", lambda: {"b": 0})
    found = [(each.id, each.free, each.draining) for each in ray_compat.live_nodes()]
    assert found == [("a", {"GPU": 1}, False), ("b", {}, True)]


@pytest.mark.parametrize(("name", "granted"), [("CREATED", True), ("PENDING", False)])
def test_a_placement_groups_grant_can_be_read(monkeypatch, name, granted):
    record = gcs_pb2.PlacementGroupTableData(state=name).SerializeToString()
    accessor = Mock(get_placement_group_info=lambda _: record)
    monkeypatch.setattr(state.state, "_connect_and_get_accessor", lambda: accessor)
    monkeypatch.setattr(ray._private.worker.global_worker, "check_connected", lambda: None)
    assert ray_compat.is_granted(new_group()) is granted


def new_group():
    return PlacementGroup(ray.PlacementGroupID.from_random())


@pytest.fixture
def gcs(monkeypatch):
    """A stand-in for the client of Ray's control store, with only the real one's methods."""
    inspect.signature(internal_kv.internal_kv_get_gcs_client).bind()
    inspect.signature(autoscaler_v2.is_autoscaler_v2).bind()
    client = Mock(spec=InnerGcsClient)
    monkeypatch.setattr(internal_kv, "internal_kv_get_gcs_client", lambda: client)
    return client


def test_the_autoscaler_says_which_groups_are_infeasible(monkeypatch, gcs):
    monkeypatch.setattr(autoscaler_v2, "is_autoscaler_v2", lambda: True)
    groups = {"huge": new_group(), "small": new_group()}
    reply = autoscaler_pb2.GetClusterStatusReply()
    details = f"{groups['huge'].id.hex()}:PACK|PENDING"
    reply.autoscaling_state.infeasible_gang_resource_requests.add(details=details)
    gcs.get_cluster_status.return_value = reply.SerializeToString()
    assert ray_compat.groups_with_no_node_coming(groups) == {"huge"}


@pytest.mark.parametrize("field", ["pending_nodes", "pending_launches"])
def test_the_older_autoscaler_says_whether_it_is_launching_a_node(monkeypatch, gcs, field):
    assert 'status["autoscaler_report"] = asdict(autoscaler_summary)' in inspect.getsource(monitor)
    assert field in {each.name for each in dataclasses.fields(autoscaler.AutoscalerSummary)}
    monkeypatch.setattr(autoscaler_v2, "is_autoscaler_v2", lambda: False)
    for launching, refused in (([], {"a"}), (["gpu"], set())):
        gcs.internal_kv_get.return_value = json.dumps({"autoscaler_report": {field: launching}})
        assert ray_compat.groups_with_no_node_coming({"a": new_group()}) == refused


def test_the_autoscalers_interval_is_the_one_that_it_sleeps_for():
    assert "time.sleep(AUTOSCALER_UPDATE_INTERVAL_S)" in inspect.getsource(monitor)
    assert ray_compat.autoscaler_interval() == monitor.AUTOSCALER_UPDATE_INTERVAL_S


# Names and numbers that must agree with Ray's


def test_labels_and_keys_have_rays_names():
    assert NODE_ID_LABEL == ray._raylet.RAY_NODE_ID_KEY
    assert ACCELERATOR_LABEL == ray._raylet.RAY_NODE_ACCELERATOR_TYPE_KEY
    assert list(ray_compat.ON_THE_HEAD) == [ray._common.constants.HEAD_NODE_RESOURCE_NAME]
    assert set(RUNTIME_ENV_KEYS) <= RuntimeEnv.known_fields


def test_serve_reads_every_variable_that_we_use():
    """Serve ignores one that it does not know."""
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("deploy/*.yaml"), COMPAT, *CLI]
    ours = {name for file in files for name in SERVE_VARIABLE.findall(file.read_text())}
    assert ours and ours <= set(re.findall(r'"(RAY_SERVE_\w+)"', inspect.getsource(constants)))


def test_haproxys_retry_setting_can_carry_more_lines():
    document = yaml.safe_load((ROOT / "configs/shared.yaml").read_text())
    env = document["controller_options"]["runtime_env"]["env_vars"]
    assert "\n" in env["RAY_SERVE_HAPROXY_RETRY_ON"]
    assert "retry-on {{ config.retry_on }}" in haproxy_templates.HAPROXY_CONFIG_TEMPLATE


def test_engines_ports_lie_between_those_of_rays_workers_and_of_serves_replicas():
    workers_last = next(p.default for p in scripts.start.params if p.name == "max_worker_port")
    assert workers_last < BLOCKS.start < BLOCKS.stop <= SIDE_CHANNELS.start
    assert SIDE_CHANNELS[-1] + SIDE_CHANNELS.step < constants.RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT


# How a Serve replica accepts connections

REQUEST = b"GET / HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"


async def hello(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


def bound():
    sock = socket.socket()
    sock.bind(("127.0.0.1", 0))
    return sock


def test_serve_hands_uvicorn_a_socket_and_leaves_its_backlog_alone():
    source = inspect.getsource(http_util.start_asgi_http_server)
    assert "server.serve(sockets=[sock])" in source
    assert "backlog" not in source


@pytest.mark.parametrize("run", [uvloop.run, asyncio.run])
def test_uvicorn_serves_a_burst_beyond_its_backlog_and_stops_listening_when_told(run):
    async def scenario():
        accept_eagerly()
        address = (sock := bound()).getsockname()
        server = uvicorn.Server(uvicorn.Config(hello, lifespan="off", log_config=None, backlog=2))
        serving = asyncio.create_task(server.serve([sock]))  # as Serve starts it
        while not server.started:
            await asyncio.sleep(0.01)
        # The loop stands still meanwhile, so uvicorn's own backlog would time these out.
        clients = [socket.create_connection(address, timeout=5) for _ in range(50)]
        for client in clients:
            client.sendall(REQUEST)
        for client in clients:
            with client:
                assert (await asyncio.to_thread(client.recv, 99)).startswith(b"HTTP/1.1 204")
        server.should_exit = True
        await serving
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)

    run(scenario())


async def test_serve_reads_a_body_no_faster_than_the_application(monkeypatch):
    monkeypatch.setattr(replica, "ASGIDIReceiveProxy", replica.ASGIDIReceiveProxy)  # to undo it
    assert "receive_proxy = ASGIDIReceiveProxy(" in inspect.getsource(replica)
    ray_compat.read_bodies_on_demand()
    unread = [{"type": "http.disconnect"}, *[{"type": "http.request"}] * 9]

    async def receive():
        return unread.pop()

    proxy = replica.ASGIDIReceiveProxy({"type": "http"}, receive, asyncio.get_running_loop())
    fetching = proxy.fetch_until_disconnect_task()
    await asyncio.sleep(0)
    assert len(unread) == 8
    assert [(await proxy())["type"] for _ in range(10)][-1] == "http.disconnect"
    await fetching
