"""deploy/rayservice.yaml against the schemas, and whom its Services and policies connect."""

import os
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.deploy.manifests import RAY_SERVICE, RESOURCES, of_kind

KUBERNETES = "1.31"
# A copy of ray-operator/config/crd/bases in KubeRay's repository.
CRDS = Path(os.environ.get("KUBERAY_CRDS") or Path(__file__).parents[3] / "shared/compat/kuberay")

CLUSTER = RAY_SERVICE["spec"]["rayClusterConfig"]
HEAD = CLUSTER["headGroupSpec"]["template"]
WORKERS = [group["template"] for group in CLUSTER["workerGroupSpecs"]]
OPERATOR = {"app.kubernetes.io/component": "kuberay-operator"}
OTHER_RAY_HEAD = {"ray.io/node-type": "head", "ray.io/serve": "true"}


def labels(template):
    """Return a serving pod's labels. KubeRay gives ray.io/serve to every worker too."""
    node_type = "head" if template is HEAD else "worker"
    return template["metadata"]["labels"] | {"ray.io/node-type": node_type, "ray.io/serve": "true"}


def ports(template):
    listed = template["spec"]["containers"][0].get("ports", ())
    return {each["name"]: each["containerPort"] for each in listed}


def admits(target, port, source, same_namespace=True):
    """Return whether the NetworkPolicies let a pod with the labels `source` reach a pod's port."""

    def matches(peer):
        in_scope = same_namespace or peer.get("namespaceSelector") == {}
        return in_scope and peer["podSelector"]["matchLabels"].items() <= source.items()

    policies = [
        each["spec"]
        for each in of_kind("NetworkPolicy")
        if each["spec"]["podSelector"]["matchLabels"].items() <= labels(target).items()
    ]
    return not policies or any(
        ("ports" not in rule or {"port": port} in rule["ports"])
        and ("from" not in rule or any(map(matches, rule["from"])))
        for policy in policies
        for rule in policy["ingress"]
    )


def strict(schema):
    """Return a CRD's schema so that it refuses the unknown fields which Kubernetes would drop."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: strict(each) for name, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = strict(schema["items"])
    return schema


@pytest.mark.slow
@pytest.mark.skipif(
    not (CRDS.is_dir() or "KUBERAY_CRDS" in os.environ),
    reason="KubeRay's CRDs are not in ../shared/compat/kuberay, and KUBERAY_CRDS is not set",
)
def test_the_ray_service_suits_kuberays_schema():
    crd = yaml.load((CRDS / "ray.io_rayservices.yaml").read_bytes(), yaml.CSafeLoader)
    [schema] = (
        version["schema"]["openAPIV3Schema"]
        for version in crd["spec"]["versions"]
        if f"{crd['spec']['group']}/{version['name']}" == RAY_SERVICE["apiVersion"]
    )
    validator = jsonschema.Draft4Validator(strict(schema))
    validator.validate(RAY_SERVICE)
    assert not validator.is_valid(RAY_SERVICE | {"spec": {"rayClusterConfg": CLUSTER}})


@pytest.mark.slow
def test_every_other_resource_and_each_pod_suits_kubernetes_schemas():
    pods = [{"apiVersion": "v1", "kind": "Pod"} | each for each in (HEAD, *WORKERS)]
    service = {"apiVersion": "v1", "kind": "Service"} | RAY_SERVICE["spec"]["serveService"]
    for resource in (*RESOURCES, *pods, service):
        if resource is not RAY_SERVICE:
            named = resource | {"metadata": {"name": "sluice"} | resource.get("metadata", {})}
            kubernetes_validate.validate(named, KUBERNETES, strict=True)


def test_the_service_selects_only_the_pod_that_serves_the_api():
    [service] = of_kind("Service")
    selector = service["spec"]["selector"].items()
    starting = labels(HEAD) | {"ray.io/serve": "false"}
    assert selector <= labels(HEAD).items()
    for other in (*map(labels, WORKERS), starting, OTHER_RAY_HEAD):
        assert not selector <= other.items()


def test_both_services_lead_to_a_port_that_only_the_head_has():
    api_port = yaml.safe_load(RAY_SERVICE["spec"]["serveConfigV2"])["http_options"]["port"]
    for service in (*of_kind("Service"), RAY_SERVICE["spec"]["serveService"]):
        [port] = service["spec"]["ports"]
        assert ports(HEAD)[port["targetPort"]] == api_port
        assert not any(port["targetPort"] in ports(each) for each in WORKERS)


@pytest.mark.parametrize("port", [6379, 8000, 8265, 20000, 22000, 29500, 52365])
def test_only_the_api_is_open_to_other_pods(port):
    for target in (HEAD, *WORKERS):
        assert all(admits(target, port, labels(source)) for source in (HEAD, *WORKERS))
        is_api = target is HEAD and port == ports(HEAD)["serve"]
        is_dashboard = target is HEAD and port == ports(HEAD)["dashboard"]
        assert admits(target, port, OTHER_RAY_HEAD) == is_api
        assert admits(target, port, labels(HEAD), same_namespace=False) == is_api
        assert admits(target, port, OPERATOR, same_namespace=False) == (is_api or is_dashboard)
