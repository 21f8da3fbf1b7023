"""The router as a Serve ingress."""

import os
from typing import Any, cast

from ray import serve
from ray.serve.handle import DeploymentHandle

from router.api.app import HttpApp
from router.api.handle import HandleApi
from router.api.token import ensure_token, token_path
from router.log import log_to_console
from router.router import Router
from router.table import AdminReply, Report, Table


class _FleetHandle:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    async def sync(self, report: Report) -> Table | None:
        return cast(Table | None, await self._handle.sync.remote(report))

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        return cast(AdminReply, await self._handle.admin.remote(operation, *arguments))


class RouterDeployment(HandleApi):
    def __init__(self, fleet: DeploymentHandle[Any], state_dir: str) -> None:
        log_to_console()
        self._token = ensure_token(token_path(state_dir, serve.get_replica_context().app_name))
        self._router = Router(_FleetHandle(fleet))
        self.front = self._router.front

    async def __serve_build_asgi_app__(self) -> HttpApp:
        await self._router.start()
        return HttpApp(self._router, self._token, _data_path())

    async def __del__(self) -> None:
        await self._router.close()


def _data_path() -> str:
    """Serve's front is chosen when its controller starts, perhaps by another application."""

    def on(flag: str) -> bool:
        return os.environ.get(f"RAY_SERVE_{flag}") == "1"

    if on("ENABLE_HA_PROXY"):
        return "haproxy"
    return (
        "direct-ingress" if on("ENABLE_DIRECT_INGRESS") or on("THROUGHPUT_OPTIMIZED") else "proxy"
    )
