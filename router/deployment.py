"""The router as Ray Serve deployments.

With no gateways, `RouterDeployment` takes the requests and decides on them. With gateways, each
`GatewayDeployment` takes requests, and one `HubDeployment` decides for them all.
"""

import asyncio
import contextlib
import gc
import logging
import resource
from collections.abc import Awaitable, Callable
from typing import Any, cast

from ray.serve.handle import DeploymentHandle

from router import ray_compat
from router.api.handle import HandleApi
from router.api.server import HttpApp, router_routes
from router.config.admin_token import ensure_token, token_path
from router.control.wire import RouterAddress
from router.gateway import Gateway, GatewayApp
from router.router import Router
from router.table import AdminReply, Report, Table
from router.usage.database import ledger_path

GATEWAY = "Gateway"  # the name of the gateways' deployment
# Seconds past `shutdownTimeout` for the last errors and usage to go out, before Serve kills us.
SHUTDOWN_LEEWAY = 5.0


class _Stoppable:
    """The base of a deployment that drains as soon as Serve begins to stop it, and then closes."""

    # Serve may stop a replica at any point of its start, and calls `__del__` all the same.
    _draining: asyncio.Task[None] | None = None

    def _on_stop(
        self, drain: Callable[[], Awaitable[None]], close: Callable[[], Awaitable[None]]
    ) -> None:
        async def drain_when_told() -> None:
            await ray_compat.wait_until_told_to_stop()
            await drain()

        self._draining = asyncio.create_task(drain_when_told())
        self._close = close

    async def __del__(self) -> None:
        if self._draining:
            try:
                await self._draining
            finally:
                await self._close()


class RouterDeployment(HandleApi, _Stoppable, ray_compat.Ingress):
    """The Router of an application with no gateways. It serves HTTP and the Ray handle itself."""

    def __init__(
        self, fleet: DeploymentHandle[Any], state_dir: str, shutdown_timeout: float
    ) -> None:
        _prepare_process()
        self._shutdown_timeout = shutdown_timeout
        self._token = _admin_token(state_dir)
        self._router = _new_router(fleet, state_dir)
        self.front = self._router.front

    async def _start_http_app(self) -> HttpApp:
        self._on_stop(lambda: self.front.drain(self._shutdown_timeout), self._router.close)
        await self._router.start()
        return HttpApp(self._router, self._token, ray_compat.data_path())


class HubDeployment(_Stoppable):
    """The Router of an application with gateways. Only the gateways talk to it."""

    async def __init__(  # type: ignore[misc]
        self, fleet: DeploymentHandle[Any], state_dir: str, shutdown_timeout: float, gateways: int
    ) -> None:
        _prepare_process()
        self._shutdown_timeout = shutdown_timeout
        self._router = _new_router(fleet, state_dir, gateways)
        self._on_stop(self._wait_for_gateways_to_stop, self._router.close)
        await self._router.start()
        token = _admin_token(state_dir)
        routes = router_routes(self._router, token, ray_compat.data_path())
        self._address = await self._router.gateways.open(routes, token)

    async def address(self) -> RouterAddress:
        """Return where a gateway is to connect."""
        return self._address

    async def _wait_for_gateways_to_stop(self) -> None:
        """Stay for the last usage of gateways that are being deleted.

        If the gateways are to go on, return at once: they take their requests to the next Router.
        """
        app = await asyncio.to_thread(ray_compat.app_status, ray_compat.app_name())
        if app is None or app.deleting or GATEWAY not in app.deployments:
            await self._router.gateways.outlast(self._shutdown_timeout + SHUTDOWN_LEEWAY)


class GatewayDeployment(HandleApi, _Stoppable, ray_compat.Ingress):
    """A gateway. It serves HTTP and the Ray handle, and leaves the decisions to the Router."""

    def __init__(self, router: DeploymentHandle[Any], shutdown_timeout: float) -> None:
        _prepare_process()
        self._router = router
        self._shutdown_timeout = shutdown_timeout
        self._gateway = Gateway(self._find_router)
        self.front = self._gateway.front

    async def _start_http_app(self) -> GatewayApp:
        gateway = self._gateway
        self._on_stop(lambda: gateway.drain(self._shutdown_timeout, SHUTDOWN_LEEWAY), gateway.close)
        await gateway.start()
        return GatewayApp(gateway)

    async def _find_router(self) -> RouterAddress:
        return cast(RouterAddress, await self._router.address.remote())


class _FleetHandle:
    """The Fleet's deployment, behind the plain methods that the router calls."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    async def sync(self, report: Report) -> Table | None:
        return cast(Table | None, await self._handle.sync.remote(report))

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        return cast(AdminReply, await self._handle.admin.remote(operation, *arguments))


def log_to_console() -> None:
    """Send Sluice's log to stderr, which `serve run` shows whatever the level of Serve's log."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("sluice: %(message)s"))
    logger = logging.getLogger("sluice")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _prepare_process() -> None:
    """Set this process up to carry many streams."""
    log_to_console()
    ray_compat.keep_to_loopback()
    # Every stream stands still during a garbage collection, and Ray's modules would be most of it.
    gc.freeze()
    # Each stream takes two sockets, and Ray raises the limit only on a node that `ray.init` starts.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _new_router(fleet: DeploymentHandle[Any], state_dir: str, gateways: int = 0) -> Router:
    ray_compat.close_proxies_last()
    ledger = ledger_path(state_dir, ray_compat.app_name())
    return Router(_FleetHandle(fleet), gateways, ledger)


def _admin_token(state_dir: str) -> str:
    return ensure_token(token_path(state_dir, ray_compat.app_name()))
