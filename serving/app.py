"""The Serve application: `import_path: serving.app:build`."""

import uuid
from typing import Any

from ray import serve

from router.deployment import RouterDeployment
from serving.config.file import parse_args
from serving.fleet.deployment import FleetDeployment
from serving.fleet.keeper import ON_THE_HEAD

# Serve's default is 5, and the rest would wait in its own queue, blind to priority and tenant.
MAX_ONGOING_REQUESTS = 1_000_000

_BOTH: dict[str, Any] = {
    "max_ongoing_requests": MAX_ONGOING_REQUESTS,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build(args: dict[str, Any]) -> serve.Application:
    config = parse_args(args)
    fleet = serve.deployment(
        FleetDeployment,
        name="Fleet",
        ray_actor_options={"num_cpus": 0, "resources": ON_THE_HEAD},
        **_BOTH,
    )
    router = serve.deployment(
        serve.ingress()(RouterDeployment),
        name="Router",
        ray_actor_options={
            "num_cpus": 0,
            "resources": ON_THE_HEAD,
            # Saves a thread hop for every chunk. The router never blocks.
            "runtime_env": {"env_vars": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}},
        },
        **_BOTH,
    )
    # Serve builds once a deploy, so this id tells a restarted Fleet from a redeployed one.
    app: serve.Application = router.bind(fleet.bind(uuid.uuid4().hex, args), config.state_dir)
    return app
