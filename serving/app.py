"""The Serve application: `import_path: serving.app:build`."""

import uuid
from typing import Any

from ray import serve

from router.deployment import GATEWAY, LEEWAY, GatewayDeployment, HubDeployment, RouterDeployment
from serving.config.file import parse_args
from serving.fleet.deployment import FleetDeployment
from serving.fleet.keeper import ON_THE_HEAD

# Serve's default is 5, and the rest would wait in its own queue, blind to priority and tenant.
MAX_ONGOING_REQUESTS = 1_000_000

_ON_THE_HEAD = {"num_cpus": 0, "resources": ON_THE_HEAD}
_ALL: dict[str, Any] = {
    "max_ongoing_requests": MAX_ONGOING_REQUESTS,
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 1,  # only a check finds that a replica has died, and the default is 10
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}
_ROUTING: dict[str, Any] = _ALL | {
    "ray_actor_options": _ON_THE_HEAD
    | {
        # Saves a thread hop for every chunk. The router never blocks.
        "runtime_env": {"env_vars": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}},
    },
}


def build(args: dict[str, Any]) -> serve.Application:
    config = parse_args(args)
    fleets = serve.deployment(FleetDeployment, name="Fleet", ray_actor_options=_ON_THE_HEAD, **_ALL)
    # Serve builds once a deploy, so this id tells a restarted Fleet from a redeployed one.
    fleet = fleets.bind(uuid.uuid4().hex, args)
    timeout = config.shutdown_timeout

    def bind(name: str, kind: Any, replicas: int, *arguments: Any) -> serve.Application:
        options: dict[str, Any] = _ROUTING | {"graceful_shutdown_timeout_s": timeout + LEEWAY}
        deployment = serve.deployment(kind, name=name, num_replicas=replicas, **options)
        app: serve.Application = deployment.bind(*arguments)
        return app

    if not config.gateways:
        return bind(
            "Router", serve.ingress()(RouterDeployment), 1, fleet, config.state_dir, timeout
        )
    router = bind("Router", HubDeployment, 1, fleet, config.state_dir, timeout, config.gateways)
    return bind(GATEWAY, serve.ingress()(GatewayDeployment), config.gateways, router, timeout)
