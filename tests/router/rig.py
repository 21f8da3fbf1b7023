"""A Router and its gateways in this process, with engines and a stand-in for the fleet."""

import asyncio
import copy
import dataclasses
import functools
import json
import pickle
import socket
import time

import aiohttp
import openai
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from router.api.handle import HandleApi
from router.api.listener import Listener, Mount
from router.api.server import router_routes
from router.batches.service import Batches
from router.config.bounds import Bounds
from router.config.routing import Alias, Objective, RoutedModel, RouterConfig
from router.division import Division, Seat
from router.flow.config import FlowControl
from router.flow.events import Endpoint
from router.gateway import Gateway, GatewayApp
from router.jobs import RUNNER_PREFIX
from router.router import Router
from router.table import AdminReply, Backend, Table
from router.timings import DEFAULT_TIMINGS
from serving.simulated.server import SCHEDULER, Options, create_app
from tests.router.cable import Cable
from tests.router.scripted import Scripted, answer

TOKEN = "the-admin-token"
ADMIN = {"authorization": f"Bearer {TOKEN}"}
HELLO = [{"role": "user", "content": "Hello"}]


async def until(condition):
    """Wait for a condition, and fail the test if it does not come."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def model(limit=None, objectives=(), adapters=(), stall_timeout=600, **flow_control):
    """Return a model's config, which lets `limit` requests run on each replica."""
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": limit or 100}}
    control = FlowControl.model_validate({"saturationController": gate} | flow_control)
    named = {each["name"]: Objective.model_validate(each) for each in objectives}
    return RoutedModel(control, named, tuple(adapters), stall_timeout)


def config(aliases=(), tenants=(), bounds=None, **models):
    """Return a router's config. With no models given, it has one named `chat`."""
    aliases = {each["name"]: Alias.model_validate(each) for each in aliases}
    weights = dict.fromkeys(tenants, 1.0)
    return RouterConfig(models or {"chat": model()}, aliases, weights, Bounds(**bounds or {}))


def backend(engine, model="chat", stage="whole", group="", adapters=(), **fields):
    endpoint = Endpoint(engine.name, engine.name, stage, group, frozenset(adapters))
    return Backend(endpoint, model, engine.url, **{"served_name": "served"} | fields)


class ScaledClock:
    """A `Clock` that runs at `speed` times the real one. A test may change that at any time."""

    def __init__(self, speed):
        self._speed = speed
        self._now = self._read_at = time.monotonic()

    @property
    def now(self):
        real = time.monotonic()
        self._now += (real - self._read_at) * self._speed
        self._read_at = real
        return self._now

    @property
    def unix_time(self):
        return time.time()

    def set_speed(self, speed):
        self._now = self.now
        self._speed = speed

    def advance(self, seconds):
        self._now += seconds

    def call_at(self, when, action):
        # The speed may change meanwhile, and the core takes no harm from a timer that is early.
        delay = min((when - self.now) / self._speed, 0.05)
        return asyncio.get_running_loop().call_later(delay, action)


class Fleet:
    """A fake `FleetLink`. It hands out `table`, and keeps the last report and each admin call."""

    def __init__(self):
        self.table = self.report = None
        self.down = False
        self.calls = []
        self.reply = AdminReply(200, {"models": {}})

    async def sync(self, report):
        await asyncio.sleep(0.01)
        self._check()
        self.report = report
        return self.table if self.table and self.table.version > report.version else None

    async def admin(self, *call):
        self._check()
        self.calls.append(call)
        return dataclasses.replace(self.reply, body=copy.deepcopy(self.reply.body))

    def _check(self):
        if self.down:
            raise ConnectionError("The fleet is down.")


@dataclasses.dataclass
class Reply:
    """An HTTP response that has been read to its end."""

    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        payloads = [event.removeprefix(b"data: ") for event in self.data.split(b"\n\n")[:-1]]
        return ["DONE" if each == b"[DONE]" else json.loads(each) for each in payloads]


@dataclasses.dataclass
class Ingress:
    """A way in for requests: the HTTP server of one gateway."""

    owner: Gateway
    url: str
    http: aiohttp.ClientSession
    cable: Cable


class Rig:
    """Starts engines, a Router and its gateways, sends them requests, and reads their state."""

    def __init__(self, stack, gateways=1, timings=DEFAULT_TIMINGS):
        self.timings = timings
        self.clock = None  # for the Router and the gateways, in place of the live one
        self.core = None  # for the Router, in place of a new one
        self.fleet = Fleet()
        self.gateways = []
        self.division = Division()  # of the models, among the Routers that start from now on
        self.others = {}  # the Routers after the first, by index
        self.ledger = None  # the path of a usage ledger, if the Router is to keep one
        self.alive = {f"g{n}" for n in range(gateways)}  # the gateways that a Router waits for
        self._expected = gateways
        self._stack = stack
        self._engines = 0

    def set_timings(self, **fields):
        """Override fields of `Timings`, for each Router and gateway that starts from now on."""
        self.timings = dataclasses.replace(self.timings, **fields)

    async def scripted(self, script=answer):
        engine = Scripted(script)
        return await self._listen(engine, engine.app)

    async def simulated(self, **options):
        defaults = {"speed": 100, "api_key": None, "served_model_name": "served"}
        app = create_app(Options(**defaults | options))
        engine = Simulated(app[SCHEDULER])
        return await self._listen(engine, app)

    async def start(self, *backends, root_path="", **settings):
        """Start the Router and its gateways. A bare engine stands for a backend of `chat`."""
        self.offer(backends, config(**settings))
        self._root_path = root_path
        await self.start_routers()
        for _ in range(self._expected):
            await self.add_gateway()
        await self.all_dispatching()
        self.through(self.gateways[0])

    async def start_routers(self):
        for index in range(self.division.routers):
            await self.start_router(index)

    async def start_router(self, index=0):
        others = [] if index else range(1, self.division.routers)
        router = Router(
            self.fleet,
            self._expected,
            self.ledger,
            seat=Seat(index, self.division),
            peers=[functools.partial(self._run_in, each) for each in others],
            timings=self.timings,
            clock=self.clock,
            core=self.core,
        )
        self._stack.push_async_callback(router.close)
        if not index:
            self.router = router
        await router.start()
        address = await router.gateways.open(
            router_routes(router, TOKEN, "proxy"), TOKEN, self._roster
        )
        if index:
            self.others[index] = router
        else:
            self.router_address = address

    async def all_dispatching(self):
        routers = [self.router, *self.others.values()]
        await until(lambda: all(each.gateways.load_known for each in routers))

    async def _run_in(self, index, *call):
        """Call another Router as Ray would, through pickle."""
        question, *arguments = pickle.loads(pickle.dumps(call))
        return pickle.loads(pickle.dumps(await question(self.others[index], *arguments)))

    async def _roster(self):
        return self.alive

    async def kill_router(self):
        """End the Router with no last word. No gateway finds another until it is `reconnect`ed."""
        for ingress in self.gateways:
            ingress.cable.freeze()
        await self.router.close()
        for ingress in self.gateways:
            ingress.cable.cut()
        await until(lambda: not any(ingress.owner.connected for ingress in self.gateways))

    async def reconnect(self, *ingresses):
        """Let these gateways find the Router, and wait until they have reported to it."""
        hub = self.router.gateways
        expected = hub.count_in_sync() + len(ingresses)
        for ingress in ingresses:
            ingress.cable.plugged_in = True
        await until(lambda: hub.count_in_sync() == expected)

    async def replace_router(self):
        """Start a Router after `kill_router`, and have every gateway report to it."""
        await self.start_router()
        await self.reconnect(*self.gateways)
        await until(lambda: self.router.gateways.load_known)

    async def add_gateway(self, cable=None):
        cable = cable or Cable()
        self._stack.push_async_callback(cable.close)
        name = f"g{len(self.gateways)}"
        gateway = Gateway(name, lambda: cable.to(self.router_address), self.timings, self.clock)
        self._stack.push_async_callback(gateway.close)
        await gateway.start()
        self.gateways.append(await self._open(gateway, cable))
        return self.gateways[-1]

    async def start_batches(self, folder, **options):
        """Start the process behind `/v1/files` and `/v1/batches`."""

        async def find_router():
            return self.router_address

        gateway = Gateway(f"{RUNNER_PREFIX}0", find_router, self.timings, self.clock)
        self.batches = Batches(gateway, folder, **{"interval": 0.01} | options)
        self._stack.push_async_callback(self.batches.stop, 0, 0)
        await self.batches.start()

    def through(self, ingress):
        """Send requests through this ingress from now on."""
        self.front = ingress.owner.front
        self.url = ingress.url
        self.http = ingress.http
        self.handle = HandleApi()
        self.handle.front = self.front
        return self

    async def publish(self, *backends, **settings):
        """Have the fleet list these backends, and wait until the Router has applied that."""
        self.offer(backends, config(**settings) if settings else self.fleet.table.config)
        await until(lambda: self.fleet.report.version == self.fleet.table.version)
        await self.router.gateways.until_applied()

    def openai(self):
        client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key="the-callers-key",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=False),
        )
        self._stack.push_async_callback(client.close)
        return client

    async def request(self, method, path, **arguments):
        async with self.http.request(method, path, **arguments) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path, headers=None):
        return await self.request("GET", path, headers=headers)

    async def complete(self, prompt="Hello", headers=None, **fields):
        body = {"model": "chat", "prompt": prompt} | fields
        return await self.request("POST", "/v1/completions", json=body, headers=headers)

    async def begin(self, *arguments, **fields):
        """Send a completion, and return its task once the flow core has it."""
        before = self._open_ids
        task = asyncio.create_task(self.complete(*arguments, **fields))
        self._stack.callback(task.cancel)
        await until(lambda: self._open_ids - before)
        return task

    async def begin_at_gateway(self, *arguments, **fields):
        """Send a completion, and return its task once the front end has it. No Router is needed."""
        before = len(self.front.open_records)
        task = asyncio.create_task(self.complete(*arguments, **fields))
        await until(lambda: len(self.front.open_records) > before)
        return task

    def open_stream(self, **fields):
        body = {"model": "chat", "prompt": "Hello", "stream": True} | fields
        return self.http.post("/v1/completions", json=body)

    async def samples(self, name):
        families = text_string_to_metric_families((await self.get("/metrics", ADMIN)).data.decode())
        return [s for family in families for s in family.samples if s.name == f"sluice_{name}"]

    async def metric(self, name, **labels):
        """Return the sum of the samples of `sluice_<name>` that have these labels."""
        samples = await self.samples(name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    async def replicas(self):
        status = (await self.get("/admin/status", ADMIN)).json
        return {each["name"]: each for each in status["models"]["chat"]["replicas"]}

    def load(self, engine):
        return self.router.snapshots.replica("chat", engine.name)

    def health(self, engine):
        return self.router.engines[engine.name].health

    @property
    def open_requests(self):
        """How many requests the flow core has, waiting or running."""
        return len(self._open_ids)

    @property
    def _open_ids(self):
        snapshots = self.router.snapshots
        return {each.id for name in snapshots.model_names() for each in snapshots.requests(name)}

    async def in_step(self):
        """Wait until the Router has all that the gateway has sent it, and the other way round."""
        await self.get("/health")

    async def at_rest(self):
        """Wait until every request has ended, and return whether every engine is then idle."""
        await self.in_step()
        await until(lambda: not self.open_requests)
        return not self.router.engines.busy

    def offer(self, backends, settings):
        """Give the fleet a new table, without waiting for a Router to take it."""
        listed = tuple(each if isinstance(each, Backend) else backend(each) for each in backends)
        version = self.fleet.table.version + 1 if self.fleet.table else 1
        self.fleet.table = Table(version, settings, listed)

    async def _open(self, owner, cable):
        url = self._serve(owner)
        session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
        return Ingress(owner, url, await self._stack.enter_async_context(session), cable)

    async def _listen(self, engine, app):
        runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        engine.site = web.TCPSite(runner, "127.0.0.1", 0)
        await engine.site.start()
        engine.name, engine.url = f"e{self._engines}", f"http://127.0.0.1:{runner.addresses[0][1]}"
        self._engines += 1
        return engine

    def _serve(self, gateway):
        sock = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        mount = Mount(root_path=self._root_path)
        app = GatewayApp(gateway, lambda: self.batches.address())
        listener = Listener(app, sock, lambda: gateway.front.config.bounds, mount)
        self._stack.push_async_callback(listener.close)
        return f"http://127.0.0.1:{sock.getsockname()[1]}"


@dataclasses.dataclass
class Simulated:
    """A simulated vLLM. The rig gives it a `name` and a `url`."""

    scheduler: object
