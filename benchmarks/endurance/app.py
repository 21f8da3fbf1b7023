"""A client for one Sluice application, as its users and its operator reach it."""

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

from benchmarks.endurance import verdicts
from benchmarks.endurance.cluster import LocalCluster
from benchmarks.endurance.engine import FAULT_PATH
from benchmarks.endurance.verdicts import Ending, Json, Request, Verdict
from router.config.admin_token import token_path
from serving.cli.terminal import WORKING_STATES
from serving.config.root import DEFAULT_STATE_DIR

TIMEOUT = 180.0  # for a request, and for anything else that the run waits for
_COUNTS = ("queued", "paused", "inFlight")


class Stuck(Exception):
    """The run cannot go on, as when something that it waits for does not happen."""


async def until(condition: Callable[[], Awaitable[object]], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not await condition():
        if time.monotonic() > deadline:
            raise Stuck(f"After {TIMEOUT:.0f} s, still waiting for {what}.")
        await asyncio.sleep(0.2)


class App:
    """One application under test: deploys it, sends it requests and reads its status."""

    args: Json

    def __init__(self, name: str, cluster: LocalCluster, http: aiohttp.ClientSession) -> None:
        self.name = name
        self.cluster = cluster
        self.records = cluster.home / f"{name}-records"
        self.records.mkdir()
        self.last_status: Json = {}
        self._http = http
        self._url = f"{cluster.url}/{name}"

    def role(self, resources: Json, workers: int = 0, **keys: object) -> Json:
        """Return the config of a role that runs `FaultyEngine`."""
        program = [sys.executable, "-m", "benchmarks.endurance.engine", str(self.records)]
        role = {"command": [*program, "{host}", "{port}"], "resources": resources, **keys}
        return role | (
            {"workerReplicas": workers, "worker": {"command": program}} if workers else {}
        )

    async def deploy(self, args: Json) -> None:
        self.args = args
        await self.cluster.deploy(self.name, args)

    async def start(self, args: Json) -> None:
        await self.deploy(args)
        await until(self.is_healthy, f"{self.name} to start")
        self._handle = await asyncio.to_thread(serve.get_app_handle, self.name)

    async def admin(self, method: str, path: str, body: object = None) -> Json | None:
        """Return an admin route's JSON, or None if it fails, as it may while an actor restarts."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            token = token_path(DEFAULT_STATE_DIR, self.name).read_text().strip()
            url, headers = f"{self._url}/admin/{path}", {"authorization": f"Bearer {token}"}
            async with self._http.request(method, url, json=body, headers=headers) as reply:
                return dict(await reply.json()) if reply.status == 200 else None
        return None

    async def call(self, tenant: str, method: str, path: str, **body: Any) -> tuple[int, bytes]:
        """Return the status and the body of a tenant's request to a route under `/v1`."""
        url, headers = f"{self._url}/v1/{path}", {"x-sluice-tenant": tenant}
        async with self._http.request(method, url, headers=headers, **body) as reply:
            return reply.status, await reply.read()

    async def apply(self) -> None:
        """Put `args` in force as a live change, trying until the app accepts it."""
        await until(lambda: self.admin("PUT", "config", self.args), "a config to be taken")

    async def is_healthy(self) -> bool:
        """Return whether every actor answers, and just the wanted engines are there and ready."""
        status = self.last_status = await self.admin("GET", "status") or {}
        if not status or "fleet" in status:
            return False
        for spec in self.args["models"]:
            if spec.get("sleep"):  # a spare engine may wait for ever for a GPU to sleep on
                model = status["models"][spec["name"]]
                model["replicas"] = [replica for replica in model["replicas"] if "node" in replica]
        gateways = status["gateways"]
        return (
            gateways["loadKnown"]
            and len(status.get("routers", [1])) == self.args.get("routers", 1)
            and len(gateways["connected"]) == self.args.get("gateways", 1)
            and all(_is_fully_ready(status["models"][m["name"]], m) for m in self.args["models"])
        )

    async def is_idle(self) -> bool:
        """Return whether the app is healthy, and counts no request as waiting or running."""
        if not await self.is_healthy():
            return False
        counts = [m[key] for m in self.last_status["models"].values() for key in _COUNTS]
        serving = [entry for entry in self.entries if entry["state"] == "ready"]
        return not any(counts + [r[key] for r in serving for key in ("inFlight", "tokens")])

    @property
    def replicas(self) -> list[Json]:
        return [r for model in self.last_status["models"].values() for r in model["replicas"]]

    @property
    def entries(self) -> list[Json]:
        """The engine processes that take requests, as workers do not."""
        return [replica for replica in self.replicas if not replica["workerIndex"]]

    async def order_fault(self, replica: Json, fault: str) -> None:
        """Tell a replica's engine to begin a fault, or with `none`, to end it."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # another fault has killed it
            async with asyncio.timeout(5), self._http.post(replica["url"] + FAULT_PATH, data=fault):
                pass

    async def send(self, request: Request) -> Verdict:
        """Send a request, and judge what comes back."""
        try:
            async with asyncio.timeout(request.leaves_after or TIMEOUT):
                if request.by_handle:
                    return await self._by_handle(request)
                return await self._by_http(request)
        except TimeoutError:
            return Ending.LEFT if request.leaves_after else Ending.HUNG, ""
        except msgspec.DecodeError as error:
            return Ending.WRONG, repr(error)

    async def _by_http(self, request: Request) -> Verdict:
        headers = {"x-sluice-tenant": request.tenant, "x-sluice-objective": request.objective}
        headers["x-request-id"] = request.name
        url = f"{self._url}/v1/{request.route}"
        try:
            async with self._http.post(url, json=request.body, headers=headers) as reply:
                data = await reply.read()
        except aiohttp.ClientError as error:
            return Ending.BROKEN, repr(error)
        if reply.status != 200:
            reason = reply.headers.get("x-llm-d-request-dropped-reason", "")
            return verdicts.judge_error(f"{reply.status} {reason} {data.decode(errors='replace')}")
        if request.streamed:
            return verdicts.judge_stream(request, verdicts.events_of(data))
        return verdicts.judge_whole(request, msgspec.json.decode(data))

    async def _by_handle(self, request: Request) -> Verdict:
        method = request.route.partition("/")[0]
        if request.streamed:
            method = f"stream_{method}"
        call: Any = self._handle.options(method_name=method, stream=request.streamed).remote(
            request.body,
            tenant=request.tenant,
            objective=request.objective,
            request_id=request.name,
        )
        try:
            if request.streamed:
                return verdicts.judge_stream(
                    request, [*[chunk async for chunk in call], verdicts.DONE]
                )
            return verdicts.judge_whole(request, await call)
        except (RayError, RuntimeError, serve.exceptions.RayServeException) as error:
            return verdicts.judge_error(repr(getattr(error, "cause", error)))
        except asyncio.CancelledError:
            call.cancel()
            raise


def processes_of(model: Json) -> int:
    """Return how many entries and workers a model has, or with autoscaling, has when it is idle."""
    in_a_group = sum(1 + role.get("workerReplicas", 0) for role in model["roles"])
    return int(model.get("replicas", 0) * in_a_group)


def _is_fully_ready(status: Json, spec: Json) -> bool:
    states = [replica["state"] for replica in status["replicas"]]
    if spec.get("sleep"):
        states = ["ready" if state in (*WORKING_STATES, "draining") else state for state in states]
    wanted = len(states) if "autoscaling" in spec else processes_of(spec)
    return states == ["ready"] * wanted and status["rollout"]["state"] == "complete"
