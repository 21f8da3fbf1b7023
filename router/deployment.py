"""The router as Serve deployments: one that is the ingress, or one behind gateways."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
from collections.abc import Awaitable, Callable
from typing import Any, cast

from ray import serve
from ray.serve.handle import DeploymentHandle

from router import ray_compat
from router.api.handle import HandleApi
from router.api.server import HttpApp, router_routes
from router.config.admin_token import ensure_token, token_path
from router.control.wire import RouterAddress
from router.gateway import Gateway, GatewayApp
from router.ray_compat import accept_eagerly, keep_to_loopback
from router.router import Router
from router.table import AdminReply, Report, Table
from router.usage.database import ledger_path


def log_to_console() -> None:
    """Ray forwards an actor's stderr to `serve run`, whatever level Serve's own log is set to."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("sluice: %(message)s"))
    logger = logging.getLogger("sluice")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


GATEWAY = "Gateway"
# After `shutdownTimeout`, for the last errors and usage to go out. Serve then kills the replica.
LEEWAY = 5.0


class _FleetHandle:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    async def sync(self, report: Report) -> Table | None:
        return cast(Table | None, await self._handle.sync.remote(report))

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        return cast(AdminReply, await self._handle.admin.remote(operation, *arguments))


class _Stoppable:
    """Serve may stop a replica at any point of its start, and calls `__del__` all the same."""

    _draining: asyncio.Task[None] | None = None

    def _stop_by(
        self, drain: Callable[[], Awaitable[None]], close: Callable[[], Awaitable[None]]
    ) -> None:
        async def drain_when_told() -> None:
            await ray_compat.told_to_stop()
            await drain()

        self._draining, self._close = asyncio.create_task(drain_when_told()), close

    async def __del__(self) -> None:
        if self._draining:
            try:
                await self._draining
            finally:
                await self._close()


class RouterDeployment(HandleApi, _Stoppable):
    def __init__(self, fleet: DeploymentHandle[Any], state_dir: str, timeout: float) -> None:
        _prepare_process()
        self._token = _admin_token(state_dir)
        self._router = _router(fleet, state_dir)
        self.front, self._timeout = self._router.front, timeout

    async def __serve_build_asgi_app__(self) -> HttpApp:
        self._stop_by(lambda: self.front.drain(self._timeout), self._router.close)
        await self._router.start()
        accept_eagerly()
        return HttpApp(self._router, self._token, _data_path())


class HubDeployment(_Stoppable):
    """The Router, when gateways take the ingress."""

    async def __init__(  # type: ignore[misc]
        self, fleet: DeploymentHandle[Any], state_dir: str, timeout: float, gateways: int
    ) -> None:
        _prepare_process()
        self._router = router = _router(fleet, state_dir, gateways)
        self._stop_by(lambda: self._see_gateways_off(timeout + LEEWAY), router.close)
        await router.start()
        token = _admin_token(state_dir)
        self._door = await router.gateways.open(router_routes(router, token, _data_path()), token)

    async def door(self) -> RouterAddress:
        return self._door

    async def _see_gateways_off(self, timeout: float) -> None:
        """If they have a future, it goes at once, and they take their requests to the next one."""
        app = serve.get_replica_context().app_name
        if not await asyncio.to_thread(ray_compat.is_wanted, app, GATEWAY):
            await self._router.gateways.outlast(timeout)


class GatewayDeployment(HandleApi, _Stoppable):
    def __init__(self, router: DeploymentHandle[Any], timeout: float) -> None:
        _prepare_process()
        self._router, self._timeout = router, timeout
        self._gateway = Gateway(self._find_router)
        self.front = self._gateway.front

    async def _find_router(self) -> RouterAddress:
        return cast(RouterAddress, await self._router.door.remote())

    async def __serve_build_asgi_app__(self) -> GatewayApp:
        self._stop_by(lambda: self._gateway.drain(self._timeout, LEEWAY), self._gateway.close)
        await self._gateway.start()
        accept_eagerly()
        return GatewayApp(self._gateway)


def _prepare_process() -> None:
    """Each stream takes two sockets, and Ray raises the limit only where `ray.init` starts it."""
    log_to_console()
    keep_to_loopback()
    # Every stream stands still during a collection, and Ray's modules would be most of each.
    gc.freeze()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _router(fleet: DeploymentHandle[Any], state_dir: str, gateways: int = 0) -> Router:
    ray_compat.close_proxies_last()
    ledger = ledger_path(state_dir, serve.get_replica_context().app_name)
    return Router(_FleetHandle(fleet), gateways, ledger)


def _admin_token(state_dir: str) -> str:
    return ensure_token(token_path(state_dir, serve.get_replica_context().app_name))


def _data_path() -> str:
    """Serve's front is chosen when its controller starts, perhaps by another application."""

    def on(flag: str) -> bool:
        return os.environ.get(f"RAY_SERVE_{flag}") == "1"

    if on("ENABLE_HA_PROXY"):
        return "haproxy"
    return (
        "direct-ingress" if on("ENABLE_DIRECT_INGRESS") or on("THROUGHPUT_OPTIMIZED") else "proxy"
    )
