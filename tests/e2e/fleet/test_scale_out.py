"""Gateways on other nodes that follow their load, and Routers whose number a deploy changes."""

import psutil
import pytest

from tests.e2e.fleet.cluster import Load, role
from tests.e2e.harness import wait_for

MODELS = [{"name": name, "roles": [role()]} for name in ("chat", "code")]
ARGS = {"models": MODELS, "flowControl": {"defaultRequestTTL": "3m"}}


@pytest.mark.long
def test_a_deploy_to_two_routers_and_gateways_elsewhere_costs_no_request(cluster):
    (app,) = cluster.deploy(wide=ARGS)
    app.settled("chat"), app.settled("code")
    old = app.status()["gateways"]
    cluster.add_node("front")
    spread = {"routers": 2, "maxGateways": 2, "gatewayNodeLabels": {"rack": "front"}}

    with Load(app, "chat"), Load(app, "code"):
        cluster.deploy(wide=ARGS | spread)
        pids = [old["routerPid"], old["connected"][0]["pid"]]
        wait_for(lambda: not any(map(psutil.pid_exists, pids)), timeout=240)

    (gateway,) = cluster.actors("ServeReplica:wide:Gateway")
    assert gateway["Address"]["NodeID"] == list(cluster.nodes)[-1]
    assert len(cluster.actors("ServeReplica:wide:Router2")) == 1
