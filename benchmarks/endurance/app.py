"""One Sluice application, as its users and its operator reach it."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgspec
from ray import serve
from ray.exceptions import RayError

from benchmarks.endurance import asks
from benchmarks.endurance.asks import Ask, Ending, Json, Verdict
from benchmarks.endurance.cluster import LocalCluster
from benchmarks.endurance.engine import FAULT_PATH
from router.config.admin_token import token_path
from serving.config.root import DEFAULT_STATE_DIR

PATIENCE = 180.0


class Stuck(Exception):
    pass


async def until(condition: Callable[[], Awaitable[object]], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not await condition():
        if time.monotonic() > deadline:
            raise Stuck(f"After {PATIENCE:.0f} s, still waiting for {what}.")
        await asyncio.sleep(0.2)


class App:
    args: Json

    def __init__(self, name: str, cluster: LocalCluster, http: aiohttp.ClientSession) -> None:
        self.name, self.cluster = name, cluster
        self.records = cluster.home / f"{name}-records"
        self.records.mkdir()
        self.last_status: Json = {}
        self._http = http
        self._url = f"{cluster.url}/{name}"

    def model(self, name: str, replicas: int, resources: Json, **keys: object) -> Json:
        engine = [sys.executable, "-m", "benchmarks.endurance.engine", "{host}", "{port}"]
        role = {"command": [*engine, str(self.records)], "resources": resources}
        return {"name": name, "replicas": replicas, "roles": [role], **keys}

    async def deploy(self, args: Json) -> None:
        self.args = args
        await self.cluster.deploy(self.name, args)

    async def start(self, args: Json) -> None:
        await self.deploy(args)
        await until(self.is_healthy, f"{self.name} to start")
        self._handle = await asyncio.to_thread(serve.get_app_handle, self.name)

    async def admin(self, method: str, path: str, body: object = None) -> Json | None:
        """None if it does not succeed, as it need not while an actor restarts."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            token = token_path(DEFAULT_STATE_DIR, self.name).read_text().strip()
            url, headers = f"{self._url}/admin/{path}", {"authorization": f"Bearer {token}"}
            async with self._http.request(method, url, json=body, headers=headers) as reply:
                return dict(await reply.json()) if reply.status == 200 else None
        return None

    async def apply(self) -> None:
        await until(lambda: self.admin("PUT", "config", self.args), "a config to be taken")

    async def is_healthy(self) -> bool:
        """Every actor answers, and every wanted engine is ready, with no other beside them."""
        status = self.last_status = await self.admin("GET", "status") or {}
        if not status or "fleet" in status:
            return False
        gateways = status.get("gateways", {"connected": [], "loadKnown": True})
        return (
            gateways["loadKnown"]
            and len(gateways["connected"]) == self.args["gateways"]
            and all(_is_whole(status["models"][m["name"]], m) for m in self.args["models"])
        )

    async def is_idle(self) -> bool:
        if not await self.is_healthy():
            return False
        counts = [m[key] for m in self.last_status["models"].values() for key in _COUNTS]
        return not any(counts + [r[key] for r in self.replicas for key in ("inFlight", "tokens")])

    @property
    def replicas(self) -> list[Json]:
        return [r for model in self.last_status["models"].values() for r in model["replicas"]]

    async def order_fault(self, replica: Json, fault: str) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # another fault has got it
            async with asyncio.timeout(5), self._http.post(replica["url"] + FAULT_PATH, data=fault):
                pass

    async def ask(self, ask: Ask) -> Verdict:
        try:
            async with asyncio.timeout(ask.leaves_after or PATIENCE):
                return await (self._by_handle(ask) if ask.by_handle else self._by_http(ask))
        except TimeoutError:
            return Ending.LEFT if ask.leaves_after else Ending.HUNG, ""
        except msgspec.DecodeError as error:
            return Ending.WRONG, repr(error)

    async def _by_http(self, ask: Ask) -> Verdict:
        headers = {"x-sluice-tenant": ask.tenant, "x-sluice-objective": ask.objective}
        headers["x-request-id"] = ask.name
        url = f"{self._url}/v1/{ask.route}"
        try:
            async with self._http.post(url, json=ask.body, headers=headers) as reply:
                data = await reply.read()
        except aiohttp.ClientError as error:
            return Ending.BROKEN, repr(error)
        if reply.status != 200:
            reason = reply.headers.get("x-llm-d-request-dropped-reason", "")
            return asks.judge_error(f"{reply.status} {reason} {data.decode(errors='replace')}")
        if ask.streamed:
            return asks.judge_stream(ask, asks.events_of(data))
        return asks.judge_whole(ask, msgspec.json.decode(data))

    async def _by_handle(self, ask: Ask) -> Verdict:
        method = "stream_" * ask.streamed + ask.route.partition("/")[0]
        call: Any = self._handle.options(method_name=method, stream=ask.streamed).remote(
            ask.body, tenant=ask.tenant, objective=ask.objective, request_id=ask.name
        )
        try:
            if ask.streamed:
                return asks.judge_stream(ask, [*[chunk async for chunk in call], asks.DONE])
            return asks.judge_whole(ask, await call)
        except (RayError, RuntimeError, serve.exceptions.RayServeException) as error:
            return asks.judge_error(repr(getattr(error, "cause", error)))
        except asyncio.CancelledError:
            call.cancel()
            raise


_COUNTS = ("queued", "paused", "inFlight")


def _is_whole(status: Json, spec: Json) -> bool:
    states = [replica["state"] for replica in status["replicas"]]
    return states == ["ready"] * spec["replicas"] and status["rollout"]["state"] == "complete"
