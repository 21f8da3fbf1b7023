"""Serve's HTTP port in the gateways' own hands, on a cluster whose `proxy_location` is `Disabled`.

A token then passes through one process, and not through a proxy as well.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import Self

from starlette.types import ASGIApp

from router import ray_compat
from router.api.listener import Listener, Mount
from router.api.shared_socket import SharedSocket, keep_spare
from router.config.bounds import Bounds


class OwnPort:
    """A gateway's server on its node's copy of Serve's port."""

    def __init__(self, shared: SharedSocket, listener: Listener) -> None:
        self._shared = shared
        self._listener = listener

    @classmethod
    async def open(cls, app: ASGIApp, bounds: Callable[[], Bounds]) -> Self | None:
        """Begin to serve `app`. Return None if the port is a proxy's, or the app has no route."""
        http = await asyncio.to_thread(ray_compat.unproxied_http)
        if not http or ray_compat.route_prefix() is None:
            return None
        mount = Mount(
            app=ray_compat.app_name(),
            route_prefix=ray_compat.route_prefix,
            root_path=http.root_path,
            keep_alive_timeout=http.keep_alive_timeout_s,
            request_timeout=http.request_timeout_s,
            tls=_tls_context(http),
        )
        shared = await SharedSocket.open(http.folder, http.host, http.port)
        return cls(shared, Listener(app, shared.socket, bounds, mount))

    async def retire(self, grace: float, is_ending: Callable[[], bool]) -> None:
        """Leave the port to the other gateways, and wait for this one's clients."""
        self._listener.stop_accepting()
        self._shared.close()
        await self._listener.retire(grace, is_ending)


async def keep_port_open() -> None:
    """Keep the port open while this node's gateways restart. This runs until it is cancelled."""
    if http := await asyncio.to_thread(ray_compat.unproxied_http):
        await keep_spare(http.folder)


def _tls_context(http: ray_compat.UnproxiedHttp) -> ssl.SSLContext | None:
    if not http.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(http.ssl_certfile, http.ssl_keyfile, http.ssl_keyfile_password)
    if http.ssl_ca_certs:
        context.load_verify_locations(http.ssl_ca_certs)
    return context
