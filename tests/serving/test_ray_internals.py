"""The parts of Ray that we use and it does not promise. An upgrade should fail here first.

`tests/e2e/` shows what they do on a cluster. These need none.
"""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
import yaml
from ray._private import state
from ray._raylet import InnerGcsClient
from ray.core.generated import autoscaler_pb2
from ray.runtime_env import RuntimeEnv
from ray.scripts import scripts
from ray.serve import context
from ray.serve._private import constants, haproxy_templates, replica
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.controller import ServeController

from router import ray_compat
from serving.config.role import ACCELERATOR_LABEL, RUNTIME_ENV_KEYS
from serving.fleet.cluster import NODE_ID_LABEL
from serving.fleet.keeper import ON_THE_HEAD
from serving.replica.process import BLOCKS, SIDE_CHANNELS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (state, "available_resources_per_node"),
        (state.state, "get_draining_nodes"),
        (context, "_disconnect"),
        (context, "_get_global_client"),
    ],
)
def test_private_functions_take_no_argument(owner, name):
    inspect.signature(getattr(owner, name)).bind()


def test_a_replica_marks_itself_as_stopping_before_it_waits_for_its_requests():
    assert "self._replica_impl: Replica =" in inspect.getsource(replica.ReplicaActor)
    source = inspect.getsource(replica.Replica._perform_graceful_shutdown)
    steps = ("self._shutting_down = True", "await self._drain_", "await self.shutdown()")
    assert (order := [source.index(step) for step in steps]) == sorted(order)


def test_serves_controller_can_be_made_to_close_its_proxies_last(monkeypatch):
    closed = []

    class Proxies(Mock):
        def shutdown(self):
            closed.append(True)

    serve = Mock(_shutdown_start_time=None, proxy_state_manager=Proxies())
    serve.application_state_manager.is_ready_for_shutdown.return_value = False
    client = Mock(_controller=Mock(__ray_call__=Mock(remote=lambda function: function(serve))))
    monkeypatch.setattr(ray_compat, "_get_global_client", lambda: client)

    def closes_them(deployments_are_gone):
        closed.clear()
        serve.deployment_state_manager.is_ready_for_shutdown.return_value = deployments_are_gone
        ServeController.shutdown(serve)
        return bool(closed)

    assert closes_them(False)  # once it does not, `close_proxies_last` can go
    for _ in range(2):
        ray_compat.close_proxies_last()
        assert [closes_them(False), closes_them(True)] == [False, True]


def test_the_client_has_the_http_options():
    assert isinstance(ServeControllerClient.http_config, property)


def test_the_autoscalers_verdict_can_be_read():
    assert {"get_cluster_status", "internal_kv_get"} <= set(dir(InnerGcsClient))
    status = autoscaler_pb2.GetClusterStatusReply()
    assert status.autoscaling_state.infeasible_gang_resource_requests.add().details == ""


def test_labels_and_keys_have_rays_names():
    assert NODE_ID_LABEL == ray._raylet.RAY_NODE_ID_KEY
    assert ACCELERATOR_LABEL == ray._raylet.RAY_NODE_ACCELERATOR_TYPE_KEY
    assert list(ON_THE_HEAD) == [ray._common.constants.HEAD_NODE_RESOURCE_NAME]
    assert set(RUNTIME_ENV_KEYS) <= RuntimeEnv.known_fields


def test_serve_reads_every_variable_that_we_set():
    """It ignores one that it does not know."""
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("deploy/*.yaml"), ROOT / "serving/app.py"]
    ours = {name for file in files for name in re.findall(r"RAY_SERVE_\w+", file.read_text())}
    assert ours and ours <= set(re.findall(r'"(RAY_SERVE_\w+)"', inspect.getsource(constants)))


def test_haproxys_retry_setting_can_carry_more_lines():
    document = yaml.safe_load((ROOT / "configs/app.yaml").read_text())
    env = document["controller_options"]["runtime_env"]["env_vars"]
    assert "\n" in env["RAY_SERVE_HAPROXY_RETRY_ON"]
    assert "retry-on {{ config.retry_on }}" in haproxy_templates.HAPROXY_CONFIG_TEMPLATE


def test_engines_ports_lie_between_those_of_rays_workers_and_of_serves_replicas():
    workers_last = next(p.default for p in scripts.start.params if p.name == "max_worker_port")
    assert workers_last < BLOCKS.start < BLOCKS.stop <= SIDE_CHANNELS.start
    assert SIDE_CHANNELS[-1] + SIDE_CHANNELS.step < constants.RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT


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
