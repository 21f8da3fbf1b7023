"""How Serve stops an application. It has no hook for any of this, so these reach inside it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica
from ray.serve.context import _get_global_client

from router.clock import POLL_INTERVAL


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


# MERGED listener:
# MERGED Keeps a burst of new connections from overflowing the kernel's queue.
# MERGED
# MERGED uvloop accepts one connection for each turn of the loop, and Serve fixes the backlog at
# 2,048. Linux
# MERGED resets some of the connections that do not fit. So all are accepted at once, and wait here
# instead.


BACKLOG = 65_535  # the kernel lowers this to its own limit
AT_A_TIME = 8  # connections opened in one turn, so that running streams get theirs
OUT_OF_FILES_PAUSE = 0.1

NewProtocol = Callable[[], asyncio.Protocol]


class Listener:
    """As much of `asyncio.Server` as uvicorn uses."""

    def __init__(self, new: NewProtocol, sock: socket.socket) -> None:
        self._new, self._sock = new, sock
        self._loop = asyncio.get_running_loop()
        self._accepted: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._pause: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        sock.listen(BACKLOG)
        self._openers = [asyncio.create_task(self._open()) for _ in range(AT_A_TIME)]
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._sock)
        if self._pause:
            self._pause.cancel()
        for opener in self._openers:
            opener.cancel()
        while not self._accepted.empty():
            self._accepted.get_nowait().close()

    async def wait_closed(self) -> None:
        await asyncio.wait(self._openers)

    def _watch(self) -> None:
        self._loop.add_reader(self._sock, self._accept_all)

    def _accept_all(self) -> None:
        try:
            while True:
                self._accepted.put_nowait(self._sock.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:
            self._loop.remove_reader(self._sock)
            self._pause = self._loop.call_later(OUT_OF_FILES_PAUSE, self._watch)

    async def _open(self) -> None:
        while True:
            connection = await self._accepted.get()
            with contextlib.suppress(OSError):
                await self._loop.connect_accepted_socket(self._new, connection)


def accept_eagerly() -> None:
    """For the server that Serve is about to start on this loop. Serve has no hook for that."""
    loop = asyncio.get_running_loop()
    usual = loop.create_server

    async def create_server(new: NewProtocol, *address: Any, **options: Any) -> object:
        # A slow TLS handshake would hold up the connections behind it.
        if options.get("sock") and not options.get("ssl"):
            return Listener(new, options["sock"])
        return await usual(new, *address, **options)

    loop.create_server = create_server  # type: ignore[assignment]


# MERGED loopback:
# MERGED Keeps a Serve replica on loopback where the rest of its Ray node is.
# MERGED
# MERGED Serve gives each replica a gRPC port for other deployments' calls, on every address, and
# has no
# MERGED setting for it. Callers only ever use the node's own address.


LOOPBACK = "127.0.0.1"


def keep_to_loopback() -> None:
    """For a deployment's constructor, which runs before Serve opens that port."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        replica.add_port_to_grpc_server = _add_on_loopback  # type: ignore[attr-defined]


def _add_on_loopback(server: Any, address: str) -> int:
    port: int = add_port_to_grpc_server(server, address.replace("[::]", LOOPBACK))
    return port
