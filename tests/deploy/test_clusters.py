"""cluster.yaml and the RayService, read by Ray's own code. Nothing is started."""

import json
import re
import subprocess
import tomllib
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path, PurePosixPath

import jsonschema
import pytest
import yaml
from ray._private import ray_constants
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import GangResourceRequest
from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN
from ray.serve.schema import ServeDeploySchema

from serving.config.file import read_app
from serving.plan.capacity import Capacity
from serving.plan.records import Node
from tests.deploy.manifests import RAY_SERVICE, env_of, of_kind

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LAUNCHER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
KUBERAY = RAY_SERVICE["spec"]["rayClusterConfig"]
COMMANDS = [line for key, lines in LAUNCHER.items() if key.endswith("commands") for line in lines]
DRAIN_VARIABLE = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
BUILT_FROM = {
    "pyproject.toml",
    PROJECT["project"]["readme"],
    *PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
}


@dataclass
class Example:
    """An example app's config file, with the cluster that it is written for."""

    file: Path
    cluster: AutoscalingConfig

    @property
    def config(self):
        return read_app(self.file).config

    def groups_at_the_peak(self):
        """Yield the model and the bundles of every group, with each model at `maxReplicas`."""
        for model in self.config.models:
            shapes = [role.bundles("gpu") for role in model.roles for _ in range(role.replicas)]
            yield from [(model, shapes)] * model.autoscaling.max_replicas

    def schedule(self, node_types):
        """Return the nodes that Ray's autoscaler would launch for the peak, starting from none."""
        gangs = [
            GangResourceRequest(requests=[as_request(b) for shape in shapes for b in shape])
            for _, shapes in self.groups_at_the_peak()
        ]
        request = SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=node_types,
            max_num_nodes=self.cluster.get_max_num_worker_nodes(),  # as there is no head here
            gang_resource_requests=gangs,
        )
        return ResourceDemandScheduler().schedule(request)

    def workers(self):
        types = self.cluster.get_node_type_configs()
        return {name: t for name, t in types.items() if name != self.cluster.get_head_node_type()}


def as_request(bundle):
    selector = [(key, LABEL_OPERATOR_IN, [value]) for key, value in bundle.labels]
    resources = {"CPU": bundle.cpus, "GPU": bundle.gpus}
    return ResourceRequestUtil.make(resources, label_selectors=[selector])


@pytest.fixture
def on_aws():
    launcher = json.loads(json.dumps(LAUNCHER))
    return Example(ROOT / "configs/autoscaling.yaml", AutoscalingConfig(launcher, True))


@pytest.fixture
def on_kubernetes(tmp_path):
    file = tmp_path / "app.yaml"
    file.write_text(RAY_SERVICE["spec"]["serveConfigV2"])
    resource = {"metadata": {"name": "sluice", "namespace": "default"}, "spec": KUBERAY}
    return Example(file, AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(resource), True))


@pytest.fixture(params=["on_aws", "on_kubernetes"])
def example(request):
    return request.getfixturevalue(request.param)


def test_the_launcher_file_suits_rays_schema():
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)


def test_with_no_request_there_is_no_gpu(example):
    assert not example.cluster.get_node_resources(example.cluster.get_head_node_type()).get("GPU")
    assert {worker.min_worker_nodes for worker in example.workers().values()} == {0}
    assert {model.autoscaling.min_replicas for model in example.config.models} == {0}
    assert example.config.device == "gpu"


def test_serve_takes_the_app_with_no_proxy_or_with_all_of_haproxys_settings_on_the_head(example):
    serve, *tested = (
        ServeDeploySchema.model_validate(yaml.safe_load(file.read_text()))
        for file in (example.file, ROOT / "configs/app.yaml", ROOT / "configs/shared.yaml")
    )
    ways = [(each.proxy_location, each.controller_options) for each in tested]
    assert (serve.proxy_location, serve.controller_options) in ways


def test_ray_starts_nodes_for_every_replica_and_our_planner_fits_them_there(example):
    types = example.workers()
    reply = example.schedule(types)
    assert not reply.infeasible_gang_resource_requests
    nodes = []
    for launch in reply.to_launch:
        kind = types[launch.instance_type]
        size = kind.resources["CPU"], kind.resources["GPU"]
        nodes += [
            Node(f"{kind.name}-{n}", "", *size, *size, kind.labels) for n in range(launch.count)
        ]
    assert len(nodes) == example.cluster.get_max_num_worker_nodes()
    capacity = Capacity(nodes, [])
    for model, shapes in example.groups_at_the_peak():
        assert capacity.take(shapes, model.network_topology), model.name


def test_ray_does_not_guess_the_accelerator_label_of_a_type_with_no_node(example):
    unlabelled = {
        # The AWS provider adds this resource by itself.
        name: replace(kind, labels={}, resources=kind.resources | {"accelerator_type:L4": 1})
        for name, kind in example.workers().items()
    }
    assert not example.schedule(unlabelled).to_launch


def test_nodes_get_what_the_package_is_built_from_and_no_more():
    mounts = LAUNCHER["file_mounts"]
    assert all(
        there == f"~/sluice/{here}" and (ROOT / here).exists() for there, here in mounts.items()
    )
    assert set(mounts.values()) == BUILT_FROM | {"LICENSE", "configs", "deploy"}
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in ignored
    assert {line[1:] for line in ignored if line.startswith("!")} == BUILT_FROM | {"LICENSE"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_parses_and_so_does_its_script(command):
    subprocess.run(["bash", "-n", "-c", command], check=True)
    for script in re.findall(r"~/sluice/(\S+\.sh)", command):
        subprocess.run(["bash", "-n", ROOT / script], check=True)


def test_none_of_rays_default_commands_is_left_to_run(on_aws):
    merged = on_aws.cluster.get_raw_config_mutable()
    assert {line for key in merged if key.endswith("commands") for line in merged[key]} == {
        *COMMANDS
    }


def test_on_aws_only_ssh_reaches_the_api(on_aws):
    assert "security_group" not in LAUNCHER["provider"]
    assert yaml.safe_load(on_aws.file.read_text())["http_options"]["host"] == "127.0.0.1"


def test_on_kubernetes_state_and_models_are_on_claimed_volumes(on_kubernetes):
    def access_modes(group, path):
        pod = group["template"]["spec"]
        [mount] = (
            m
            for m in pod["containers"][0]["volumeMounts"]
            if PurePosixPath(path).is_relative_to(m["mountPath"])
        )
        [claim] = (v["persistentVolumeClaim"] for v in pod["volumes"] if v["name"] == mount["name"])
        claims = {each["metadata"]["name"]: each for each in of_kind("PersistentVolumeClaim")}
        return claims[claim["claimName"]]["spec"]["accessModes"]

    state_dir = on_kubernetes.config.state_dir
    assert access_modes(KUBERAY["headGroupSpec"], state_dir) == ["ReadWriteOncePod"]
    for group in KUBERAY["workerGroupSpecs"]:
        for cache in ("HF_HUB_CACHE", "VLLM_CACHE_ROOT"):
            assert access_modes(group, env_of(group)[cache]) == ["ReadWriteMany"]


def test_on_kubernetes_nobody_is_let_in_until_the_file_lists_a_key(on_kubernetes):
    assert on_kubernetes.config.auth == "keys" and not on_kubernetes.config.tenants
    hashed = "sha256:" + "ab" * 32
    text = on_kubernetes.file.read_text()
    on_kubernetes.file.write_text(re.sub(r"# (tenants:|  - )", r"\1", text).replace("HASH", hashed))
    assert [len(tenant.keys) for tenant in on_kubernetes.config.tenants] == [1]


def test_a_pod_that_is_deleted_has_time_to_drain(on_kubernetes):
    config = on_kubernetes.config
    engines_need = max(model.drain_timeout for model in config.models)
    needs = [(KUBERAY["headGroupSpec"], config.shutdown_timeout)]
    for group, needed in needs + [(each, engines_need) for each in KUBERAY["workerGroupSpecs"]]:
        ray_waits = float(env_of(group)[DRAIN_VARIABLE])
        assert needed < ray_waits < group["template"]["spec"]["terminationGracePeriodSeconds"]
    assert hasattr(ray_constants, DRAIN_VARIABLE)


def test_the_versions_are_the_projects():
    assert f"ray[serve]=={KUBERAY['rayVersion']}" in PROJECT["project"]["dependencies"]
    groups = [KUBERAY["headGroupSpec"], *KUBERAY["workerGroupSpecs"]]
    image = f"sluice:{PROJECT['project']['version']}"
    assert {group["template"]["spec"]["containers"][0]["image"] for group in groups} == {image}
    assert f"-t {image} " in (ROOT / "deploy/Dockerfile").read_text()
