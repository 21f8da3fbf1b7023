"""Builds the Serve application from a config: this is `import_path: serving.app:build`."""

import uuid
from typing import Any

from ray import serve

from router.deployment import (
    BATCHES,
    GATEWAY,
    HANDOVER_TIMEOUT,
    SHUTDOWN_LEEWAY,
    BatchesDeployment,
    GatewayDeployment,
    RouterDeployment,
)
from router.division import FIRST, Seat
from router.gateway_scaling import autoscaling_config
from router.ray_compat import ON_THE_HEAD, ONE_THREAD_ENV, USUAL_PRIORITY_ENV
from serving.config.file import parse_args
from serving.config.root import Config
from serving.fleet.deployment import FleetDeployment
from serving.fleet.keeper import FLEET

# Serve's default is 5, and the rest would wait in its own queue, blind to priority and tenant.
MAX_ONGOING_REQUESTS = 1_000_000

_ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "resources": ON_THE_HEAD,
    "runtime_env": {"env_vars": USUAL_PRIORITY_ENV},
}
_ON_ONE_THREAD = {"runtime_env": {"env_vars": USUAL_PRIORITY_ENV | ONE_THREAD_ENV}}
_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": MAX_ONGOING_REQUESTS,
    # In a deploy, all the new replicas start before the old ones stop.
    "max_surge_percent": 100,
    "rolling_update_percentage": 1.0,
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 1,  # only a check finds that a replica has died, and the default is 10
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build(args: dict[str, Any]) -> serve.Application:
    """Return the Fleet, the Routers, the gateways and Batches as one application."""
    config = parse_args(args)
    timeout = config.shutdown_timeout
    # Serve builds once for each deploy, so this id tells a restarted Fleet from a redeployed one.
    deploy_id = uuid.uuid4().hex
    fleet = serve.deployment(
        FleetDeployment, name=FLEET, ray_actor_options=_ACTOR_OPTIONS, **_DEPLOYMENT_OPTIONS
    ).bind(deploy_id, args)

    def bind(
        name: str, cls: Any, stay: float, *arguments: Any, **options: Any
    ) -> serve.Application:
        """Bind a deployment on the requests' path. It may `stay` this long before it drains."""
        actor = options.pop("actor", _ACTOR_OPTIONS) | _ON_ONE_THREAD
        app: serve.Application = serve.deployment(
            cls,
            name=name,
            ray_actor_options=actor,
            graceful_shutdown_timeout_s=stay + timeout + SHUTDOWN_LEEWAY,
            **_DEPLOYMENT_OPTIONS | options,
        ).bind(*arguments)
        return app

    def bind_router(index: int, *others: serve.Application) -> serve.Application:
        name = "Router" if index == FIRST else f"Router{index + 1}"
        settings = config.state_dir, timeout, gateways, on_head, Seat(index, config.division)
        return bind(name, RouterDeployment, 0, fleet, *settings, *others)

    on_head = config.gateway_node_labels is None
    gateways = max(config.gateways, 1)
    router = bind_router(FIRST, *map(bind_router, range(FIRST + 1, config.routers)))
    batches = bind(BATCHES, BatchesDeployment, 0, router, config.state_dir, timeout, on_head)
    ingress = serve.ingress()(GatewayDeployment)
    options = _gateway_options(config, gateways)
    return bind(GATEWAY, ingress, HANDOVER_TIMEOUT, router, batches, timeout, **options)


def _gateway_options(config: Config, least: int) -> dict[str, Any]:
    """Return how many gateways Serve is to run, and where."""
    options: dict[str, Any] = {"num_replicas": least}
    if config.max_gateways and config.max_gateways > least:
        options = {"autoscaling_config": autoscaling_config(least, config.max_gateways)}
    if config.gateway_node_labels is not None:
        # With a CPU reserved, Ray's autoscaler adds a node when the gateways have outgrown theirs.
        options["actor"] = {"num_cpus": 1, "label_selector": config.gateway_node_labels}
    return options
