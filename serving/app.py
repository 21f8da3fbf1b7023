"""Builds the Serve application from a config: this is `import_path: serving.app:build`."""

import uuid
from typing import Any

from ray import serve

from router.deployment import (
    GATEWAY,
    HANDOVER_TIMEOUT,
    SHUTDOWN_LEEWAY,
    GatewayDeployment,
    RouterDeployment,
)
from router.ray_compat import ON_THE_HEAD, ONE_THREAD_ENV
from serving.config.file import parse_args
from serving.fleet.deployment import FleetDeployment
from serving.fleet.keeper import FLEET

# Serve's default is 5, and the rest would wait in its own queue, blind to priority and tenant.
MAX_ONGOING_REQUESTS = 1_000_000

_ACTOR_OPTIONS: dict[str, Any] = {"num_cpus": 0, "resources": ON_THE_HEAD}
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
    """Return the Fleet, the Router and the gateways as one application. All run on the head."""
    config = parse_args(args)
    timeout = config.shutdown_timeout
    # Serve builds once for each deploy, so this id tells a restarted Fleet from a redeployed one.
    deploy_id = uuid.uuid4().hex
    fleet = serve.deployment(
        FleetDeployment, name=FLEET, ray_actor_options=_ACTOR_OPTIONS, **_DEPLOYMENT_OPTIONS
    ).bind(deploy_id, args)

    def bind(name: str, cls: Any, replicas: int, stay: float, *arguments: Any) -> serve.Application:
        """Bind a deployment on the requests' path. It may `stay` this long before it drains."""
        app: serve.Application = serve.deployment(
            cls,
            name=name,
            num_replicas=replicas,
            ray_actor_options=_ACTOR_OPTIONS | {"runtime_env": {"env_vars": ONE_THREAD_ENV}},
            graceful_shutdown_timeout_s=stay + timeout + SHUTDOWN_LEEWAY,
            **_DEPLOYMENT_OPTIONS,
        ).bind(*arguments)
        return app

    gateways = max(config.gateways, 1)
    router = bind("Router", RouterDeployment, 1, 0, fleet, config.state_dir, timeout, gateways)
    ingress = serve.ingress()(GatewayDeployment)
    return bind(GATEWAY, ingress, gateways, HANDOVER_TIMEOUT, router, timeout)
