"""The Router's side of all its gateways: who is there, and whether the load is known."""

import asyncio
import logging
import os
import pickle
import secrets
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import msgspec
from starlette.types import ASGIApp

from router.config import RouterConfig
from router.control import LocalControl
from router.flow.messages import Command
from router.gateway import messages as m
from router.gateway import tunnel, wire
from router.gateway.link import GatewayLink
from router.gateway.wire import RouterAddress, Wire
from router.record import RequestRecord
from router.scheduler import now, until
from router.table import Backend

logger = logging.getLogger("sluice")

REPORT_WAIT = 15.0  # for gateways to find a new Router through Serve, on a busy machine

_decode = msgspec.msgpack.Decoder(m.Up).decode


class Hub:
    """With no gateway expected, it does nothing."""

    def __init__(self, control: LocalControl, expected: int) -> None:
        self.expected = expected
        self.load_known = not expected
        self.reports = 0  # each may have brought requests that ended unseen by the core
        self.links: set[GatewayLink] = set()
        self._control = control
        self._owners: dict[int, GatewayLink] = {}
        self._wires: set[Wire] = set()
        self._serial = 0
        self._offered: tuple[RouterConfig, dict[str, Backend]] | None = None
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        if expected:
            control.scheduler.core.hold_dispatch()

    async def open(self, routes: ASGIApp, admin_token: str) -> RouterAddress:
        self._routes, self._admin_token = routes, admin_token
        self._server = await asyncio.get_running_loop().create_server(self._accept, wire.HOST, 0)
        port = self._server.sockets[0].getsockname()[1]
        self._door = RouterAddress(port, secrets.token_bytes(32), secrets.token_bytes(32))
        self._spawn(self._beat())
        self._spawn(self._bound_the_wait())
        return self._door

    async def outlast(self, timeout: float) -> None:
        """Returns once every gateway has left. For when no other Router will hear from them."""
        await until(lambda: not self.links, now() + timeout)

    def close(self) -> None:
        """The gateways' requests go on, so none is recorded as ended."""
        for task in self._tasks:
            task.cancel()
        if self._server:
            self._server.close()
        self.links.clear()
        for each in self._wires:
            each.close()

    @property
    def busy(self) -> set[str]:
        return {endpoint for link in self.links for endpoint in link.busy}

    @property
    def open_records(self) -> list[RequestRecord]:
        return [request.record for link in self.links for request in link.requests.values()]

    def describe(self) -> dict[str, Any]:
        connected = [
            {"pid": link.pid, "silent": link.silent, "requests": len(link.requests)}
            for link in sorted(self.links, key=lambda link: link.pid)
            if link.pid
        ]
        return {
            "expected": self.expected,
            "connected": connected,
            "loadKnown": self.load_known,
            "routerPid": os.getpid(),
        }

    def count_present(self) -> int:
        return sum(link.present for link in self.links)

    def deliver(self, command: Command) -> bool:
        """Whether the request is a gateway's."""
        if link := self._owners.get(command.request):
            link.deliver(command)
        return link is not None

    def offer(self, config: RouterConfig, backends: Iterable[Backend]) -> None:
        """Before the core hears of a backend, so that no `Dispatch` can overtake it."""
        offered = config, {backend.endpoint.id: backend for backend in backends}
        if self.expected and offered != self._offered:
            self._offered = offered
            self._serial += 1
            self._send_setup(self.links)

    async def in_force(self) -> None:
        """Returns once each gateway has the last offer, or has been given up on."""
        serial = self._serial
        while not self.load_known or any(
            link.confirmed < serial and not link.silent for link in self.links
        ):
            self._changed.clear()
            await self._changed.wait()

    def _accept(self) -> Wire:
        handlers: dict[type, Callable[..., None]] = {}
        accepted = Wire(
            self._door.gateways_password,
            _decode,
            on_message=lambda news: handlers[type(news)](news),
            on_trusted=lambda: handlers.update(self._welcome(accepted)),
        )
        self._wires.add(accepted)
        accepted.closed.add_done_callback(lambda _: self._wires.discard(accepted))
        return accepted

    def _welcome(self, accepted: Wire) -> dict[type, Callable[..., None]]:
        self.links.add(link := GatewayLink(accepted, self._control, self._owners))
        accepted.closed.add_done_callback(lambda _: self._lose(link))
        accepted.greet(self._door.routers_password)
        self._send_setup([link])
        accepted.send(m.Resync())
        return link.handlers | {
            m.Present: lambda news: self._present(link, news.pid),
            m.Confirmed: lambda news: self._confirmed(link, news.serial),
            m.Question: lambda question: self._spawn(self._answer(link, question)),
        }

    def _send_setup(self, links: Iterable[GatewayLink]) -> None:
        for link in links:
            link.wire.send(m.Setup(self._serial, pickle.dumps((self._admin_token, self._offered))))

    def _present(self, link: GatewayLink, pid: int) -> None:
        link.pid, link.present, link.silent = pid, True, False
        self.reports += 1
        if self.load_known:
            link.admit()
        elif self.count_present() >= self.expected:
            self._stop_waiting()

    def _confirmed(self, link: GatewayLink, serial: int) -> None:
        link.confirmed = serial
        self._changed.set()

    async def _answer(self, link: GatewayLink, question: m.Question) -> None:
        link.wire.send(await tunnel.answer(self._routes, question))

    def _lose(self, link: GatewayLink) -> None:
        if link in self.links:
            self.links.remove(link)
            if link.requests:
                logger.warning("Gateway %s ended with %d requests.", link.pid, len(link.requests))
            link.bury()
            self._changed.set()

    def _give_up_on(self, link: GatewayLink) -> None:
        """Its records wait, since it may yet come back and finish its requests."""
        logger.warning("Gateway %s is silent. Its places are freed.", link.pid)
        link.silent = True
        link.free_places()
        link.wire.send(m.Resync())
        self._changed.set()

    def _stop_waiting(self) -> None:
        self.load_known = True
        self._control.scheduler.resume_dispatch()
        for link in self.links:
            if link.present:
                link.admit()
        self._changed.set()

    async def _bound_the_wait(self) -> None:
        await asyncio.sleep(REPORT_WAIT)
        if not self.load_known:
            logger.warning("Only %d of %d gateways reported.", self.count_present(), self.expected)
            self._stop_waiting()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(wire.BEAT)
            for link in self.links:
                link.acknowledge()
                if link.wire.silent and not link.silent:
                    self._give_up_on(link)
            for each in self._wires:
                each.beat()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
