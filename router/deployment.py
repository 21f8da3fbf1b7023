"""The router as Ray Serve deployments.

Each `GatewayDeployment` takes requests, and a `RouterDeployment` decides for them all. In a
deploy, Serve starts the new ones before it stops the old. The old Router then leaves at once, and
the old gateways finish their requests under the new one.
"""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Awaitable, Callable
from typing import Any, cast

import ray
from ray.serve.handle import DeploymentHandle

from router import ray_compat
from router.api.batches import BatchesAddress
from router.api.handle import HandleApi
from router.api.own_port import OwnPort, keep_port_open
from router.api.server import router_routes
from router.batches.service import Batches
from router.batches.store import batches_folder
from router.clock import now, until
from router.config.admin_token import ensure_token, token_path
from router.control.wire import RouterAddress
from router.division import Seat
from router.gateway import Gateway, GatewayApp
from router.gateway_scaling import LoadMeter
from router.jobs import RUNNER_PREFIX
from router.request.memory import collect_less
from router.router import Router
from router.table import AdminReply, Report, Table
from router.usage.database import ledger_path

GATEWAY = "Gateway"  # the name of the gateways' deployment
BATCHES = "Batches"

# In seconds.
SHUTDOWN_LEEWAY = 5.0  # past `shutdownTimeout`, for the last errors and usage to go out
HANDOVER_TIMEOUT = 3600.0  # how long a gateway that has been replaced may go on with its requests
# How long it waits for one more request on each connection that a client kept. One that meets its
# connection, or a replaced HAProxy's, as that closes would be lost.
HANDOVER_GRACE = 10.0
DELETION_POLL_INTERVAL = 0.5
CONTROLLER_PATCH_INTERVAL = 5.0


class RouterDeployment:
    """A Router. Only the gateways, and the first of several Routers, talk to it."""

    # Serve may stop a replica at any point of its start, and calls `__del__` all the same.
    _patching: asyncio.Task[None] | None = None

    async def __init__(  # type: ignore[misc]
        self,
        fleet: DeploymentHandle[Any],
        state_dir: str,
        shutdown_timeout: float,
        gateways: int,
        gateways_on_head: bool,
        seat: Seat,
        *others: DeploymentHandle[Any],
    ) -> None:
        _prepare_process()
        app = ray_compat.app_name()
        self._shutdown_timeout = shutdown_timeout
        peers = [other.run.remote for other in others]
        ledger = ledger_path(state_dir, app)
        self._router = Router(_FleetHandle(fleet), gateways, ledger, seat=seat, peers=peers)
        self._patching = asyncio.create_task(_keep_proxies_closing_last())
        self._keeping_port = asyncio.create_task(keep_port_open())
        await self._router.start()
        token = ensure_token(token_path(state_dir, app))
        routes = router_routes(self._router, token, ray_compat.data_path())
        host = _host_for_gateways(gateways_on_head)
        await self._router.gateways.open(
            routes, token, lambda: asyncio.to_thread(_live_gateways, app), host
        )

    async def address(self) -> RouterAddress:
        """Return where a gateway is to connect."""
        return self._router.gateways.address

    async def run(self, question: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Answer the first Router, whose `Peer` this is."""
        return await question(self._router, *arguments)

    async def __del__(self) -> None:
        """Stay for the gateways' last usage, unless they will take it to the next Router."""
        if self._patching:
            self._patching.cancel()
            if await _app_is_ending():
                await self._router.gateways.outlast(self._shutdown_timeout + SHUTDOWN_LEEWAY)
            self._keeping_port.cancel()
            await self._router.close()


class BatchesDeployment:
    """The process that owns the files and runs the jobs. Only the gateways talk to it."""

    _batches: Batches | None = None

    async def __init__(  # type: ignore[misc]
        self,
        router: DeploymentHandle[Any],
        state_dir: str,
        shutdown_timeout: float,
        gateways_on_head: bool,
    ) -> None:
        _prepare_process()
        self._shutdown_timeout = shutdown_timeout
        gateway = _new_gateway(router, RUNNER_PREFIX)
        folder = batches_folder(state_dir, ray_compat.app_name())
        self._batches = Batches(gateway, folder, _host_for_gateways(gateways_on_head))
        await self._batches.start()

    async def address(self) -> BatchesAddress | str:
        assert self._batches
        return await self._batches.address()

    async def __del__(self) -> None:
        if self._batches:
            await self._batches.stop(self._shutdown_timeout, SHUTDOWN_LEEWAY / 2)


class GatewayDeployment(HandleApi, ray_compat.Ingress):
    """A gateway. It serves HTTP and the Ray handle, and leaves the decisions to the Router."""

    _stopping: asyncio.Task[None] | None = None
    _port: OwnPort | None = None  # unless a proxy of Serve's has the port

    def __init__(
        self, router: DeploymentHandle[Any], batches: DeploymentHandle[Any], shutdown_timeout: float
    ) -> None:
        _prepare_process()
        self._batches = batches
        self._shutdown_timeout = shutdown_timeout
        self._gateway = _new_gateway(router)
        self.front = self._gateway.front
        self._load = LoadMeter()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return this gateway's load. Serve calls this, if the gateways are autoscaled."""
        return self._load.take()

    async def _start_http_app(self) -> GatewayApp:
        ray_compat.before_stopping(self._begin_to_stop)
        await self._gateway.start()
        app = GatewayApp(self._gateway, self._find_batches)
        self._port = await OwnPort.open(app, lambda: self.front.config.bounds)
        return app

    async def _find_batches(self) -> BatchesAddress | str:
        return cast(BatchesAddress | str, await self._batches.address.remote())

    async def _begin_to_stop(self) -> None:
        self._stopping = asyncio.create_task(self._drain_unless_replaced())
        if not self._port:
            await until(lambda: self.front.stopping, now() + HANDOVER_GRACE)
            return
        if await _app_is_ending():  # nobody else will accept, so it tells new clients why
            await self._stopping
        await self._port.retire(HANDOVER_GRACE, lambda: self.front.stopping)

    async def _drain_unless_replaced(self) -> None:
        """Cut requests short if the app ends. A gateway that is only replaced lets them finish."""
        deadline = now() + HANDOVER_TIMEOUT
        while now() < deadline and not await _app_is_ending():
            await asyncio.sleep(DELETION_POLL_INTERVAL)
        # Serve's own deadline allows for a handover, and it would wait for any stalled client.
        latest = self._shutdown_timeout + SHUTDOWN_LEEWAY
        asyncio.get_running_loop().call_later(latest, signal.raise_signal, signal.SIGKILL)
        await self.front.drain(self._shutdown_timeout)

    async def __del__(self) -> None:
        """Hand in the last usage. Serve calls this once every request has ended."""
        if self._stopping:
            self._stopping.cancel()
            await self._gateway.drain(self._shutdown_timeout, SHUTDOWN_LEEWAY)
            await self._gateway.close()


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


def _new_gateway(router: DeploymentHandle[Any], prefix: str = "") -> Gateway:
    """Return this replica's gateway, which finds the first Router through Serve."""

    async def find_router() -> RouterAddress:
        return cast(RouterAddress, await router.address.remote())

    return Gateway(prefix + ray_compat.replica_name(), find_router)


def _host_for_gateways(on_head: bool) -> str:
    return ray_compat.LOOPBACK if on_head else str(ray.util.get_node_ip_address())


def _live_gateways(app: str) -> set[str]:
    """Return the names of all that may have requests open, as they give them to a Router."""
    runners = {RUNNER_PREFIX + name for name in ray_compat.live_replicas(app, BATCHES)}
    return ray_compat.live_replicas(app, GATEWAY) | runners


def _prepare_process() -> None:
    """Set this process up to carry many streams."""
    log_to_console()
    ray_compat.keep_to_loopback()
    collect_less()
    # Each stream takes two sockets, and Ray raises the limit only on a node that `ray.init` starts.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _app_is_ending() -> bool:
    """Return whether this app is being deleted, or replaced by one that is not Sluice."""
    try:
        app = await asyncio.to_thread(ray_compat.app_status, ray_compat.app_name())
    except Exception:  # the controller is restarting
        return False
    return app is None or app.deleting or GATEWAY not in app.deployments


async def _keep_proxies_closing_last() -> None:
    """Patch Serve's controller again and again, since one that has restarted has forgotten."""
    while True:
        with contextlib.suppress(Exception):
            if not await asyncio.to_thread(ray_compat.has_proxies):
                return
            ray_compat.close_proxies_last()
        await asyncio.sleep(CONTROLLER_PATCH_INTERVAL)
