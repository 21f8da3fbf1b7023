"""How Serve stops an application. It has no hook for any of this, so these reach inside it."""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client

from router.scheduler import POLL_INTERVAL


async def told_to_stop() -> None:
    """Serve calls `__del__` only once every request has ended, which a queued one never might."""
    worker: Any = ray._private.worker.global_worker
    replica = worker.actors[worker.actor_id]._replica_impl
    while not replica._shutting_down:
        await asyncio.sleep(POLL_INTERVAL)


def close_proxies_last() -> None:
    """Serve's own shutdown kills its proxies first, and with them every answer on its way out."""

    def in_the_controller(controller: Any) -> None:
        def shutdown() -> None:  # called on each turn of its loop, until all has stopped
            if controller.deployment_state_manager.is_ready_for_shutdown():
                type(proxies).shutdown(proxies)

        if proxies := controller.proxy_state_manager:
            proxies.shutdown = shutdown

    client: Any = _get_global_client()
    client._controller.__ray_call__.remote(in_the_controller)


def is_wanted(app: str, deployment: str) -> bool:
    """False from the moment that it is deleted, alone or with its application. This blocks."""
    status = serve.status().applications.get(app)
    return status is not None and status.status != "DELETING" and deployment in status.deployments
