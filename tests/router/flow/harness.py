"""The flow core in virtual time: driven by hand through a `Rig`, or by declared clients."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from policies import Reading
from router.engine_protocol import EngineReport
from router.flow.config import FlowControl, PoolSettings
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Configured,
    Dispatch,
    Endpoint,
    EngineReported,
    Finished,
    MetricsSeen,
    Paused,
    Progressed,
    Reject,
    ReplicasChanged,
    Revoke,
    TimerDue,
)
from router.flow.state_machine import StateMachine

MODEL = "chat"


def ref(name, **parameters):
    return {"pluginRef": name, "parameters": parameters}


def endpoint(name, **fields):
    return Endpoint(id=name, name=name, **fields)


class Rig:
    """A flow core with one model, and a front end that a test works by hand.

    Extra keywords are `flowControl` keys, and `slots` is each replica's concurrency. `model`,
    `bands` and `replica` look inside the state machine, for what no snapshot shows.
    """

    def __init__(self, replicas=("a",), explains=False, machine=None, **settings):
        self.machine = machine or StateMachine()
        self.core = FlowCore(explains, self.machine)
        self.snapshots = self.core.snapshots
        self.now = 0.0
        self.arrivals = {}
        self.running = {}  # request: its Dispatch, oldest first
        self.started = []
        self.rejected = {}  # request: outcome
        self.retry_after = {}
        self.pausing = []  # told to pause, and not yet answered for
        self._ids = itertools.count()
        self.configure(**settings)
        self.set_replicas(*replicas)

    @property
    def model(self):
        return self.machine.models[MODEL]

    @property
    def bands(self):
        return self.model.queues.bands

    def replica(self, name):
        return self.model.pool.replicas.get(name)

    def open_requests(self):
        """Return the ids of the requests that are waiting or running, in any model."""
        names = self.snapshots.model_names()
        return [request.id for name in names for request in self.snapshots.requests(name)]

    def band_snapshots(self):
        [model] = self.snapshots.models(self.now)
        return {band.priority: band for band in model.bands}

    def where(self, request):
        return self.running[request].answer.endpoint

    def event(self, event):
        """Give the core an event, record its commands, and return them."""
        commands = self.core.handle(event, self.now)
        for command in commands:
            if isinstance(command, Dispatch):
                self.running[command.request] = command
                self.started.append(command.request)
            elif isinstance(command, Reject):
                self.rejected[command.request] = command.outcome
                self.retry_after[command.request] = command.retry_after
            elif isinstance(command, Revoke) and command.pause:
                self.pausing.append(command.request)
        return commands

    def configure(self, slots=1, weights=None, priorities=(), **flow_control):
        gate = {"saturationController": ref("concurrency-limit", maxConcurrency=slots)}
        control = FlowControl.model_validate(gate | flow_control)
        pools = {MODEL: PoolSettings(control, frozenset(priorities))}
        return self.event(Configured(pools, weights or {}))

    def set_replicas(self, *replicas):
        ready = [endpoint(each) if isinstance(each, str) else each for each in replicas]
        return self.event(ReplicasChanged(MODEL, ready))

    def send(self, tenant="t", model=MODEL, **fields):
        arrival = Arrival(next(self._ids), model, tenant, **fields)
        self.arrivals[arrival.id] = arrival
        self.event(arrival)
        return arrival.id

    def send_many(self, count, tenant="t", **fields):
        return [self.send(tenant, **fields) for _ in range(count)]

    def progress(self, request, input_tokens=0, output_tokens=1):
        return self.event(Progressed(request, input_tokens, output_tokens))

    def read(self, replica, reading):
        return self.event(MetricsSeen(MODEL, replica, reading))

    def report(self, replica, *requests, **fields):
        """Have a replica's scheduler plugin report, with the progress of these requests."""
        fields = {"kv_capacity": 10_000, "max_sequences": 8} | fields
        report = EngineReport(requests=list(requests), **fields)
        return self.event(EngineReported(MODEL, replica, report))

    def requeue(self, request, failed_on=None):
        failed = self.running.pop(request)
        return self.event(AttemptFailed(request, failed_on or failed.answer.endpoint))

    def pause(self):
        """Obey every order to pause, and return the requests that were paused."""
        paused = []
        while self.pausing:
            paused.append(self.pausing.pop(0))
            del self.running[paused[-1]]
            self.event(Paused(paused[-1]))
        return paused

    def finish(self, request):
        self.running.pop(request, None)
        return self.event(Finished(request))

    def wait(self, seconds):
        """Let time pass, firing the timer only when the core asked for it."""
        until = self.now + seconds
        while self.core.next_timer <= until:
            self.now = self.core.next_timer
            self.event(TimerDue())
        self.now = until

    def drain(self):
        """Finish the oldest running request until none is left, and return their order."""
        order = []
        while self.running:
            order.append(next(iter(self.running)))
            self.finish(order[-1])
        return order

    def tenants(self, requests):
        return "".join(self.arrivals[request].tenant for request in requests)


def budget_rig(replicas="a", kv=10_000, parameters=None, **settings):
    """A rig with the default gate, whose engines have reported this KV capacity."""
    rig = Rig(replicas, saturationController=ref("token-budget", **parameters or {}), **settings)
    for replica in rig.model.pool.ready if kv else ():
        rig.read(replica.id, Reading(rig.now, 0, 0.0, kv))
    return rig


def decoding(rig, input_tokens, output_tokens=1, **fields):
    """Sends a request and, if it starts, gives it its first tokens."""
    request = rig.send(input_tokens=input_tokens, **fields)
    if request in rig.running:
        rig.progress(request, input_tokens, output_tokens)
    return request


def busy_rig(**settings):
    """A rig whose one slot is taken by request 0, so that whatever is sent next must queue."""
    rig = Rig(**settings)
    rig.send("_")
    return rig


@dataclass
class Client:
    """Keeps `threads` requests open from tick `start` on."""

    tenant: str
    threads: int = 20
    input_tokens: int = 20
    output_tokens: int = 5
    priority: int = 0
    start: int = 0
    open: set = field(default_factory=set)


class Load:
    """Every running request gets one token a tick. Service is priced as in the VTC paper."""

    TICK = 0.01

    def __init__(self, rig, *clients):
        self.rig, self.clients = rig, {client.tenant: client for client in clients}
        self.ticks = 0
        self.service, self.completed = Counter(), Counter()
        self._emitted = Counter()

    def run(self, ticks):
        """Return each tenant's share of the service given during this many more ticks."""
        before = self.service.copy()
        for _ in range(ticks):
            self._tick()
        given = self.service - before
        return {tenant: given[tenant] / given.total() for tenant in self.clients}

    def _tick(self):
        for client in self.clients.values():
            if self.ticks >= client.start:
                self._top_up(client)
        for request in list(self.rig.running):
            self._emit(self.clients[self.rig.arrivals[request].tenant], request)
        self.rig.wait(self.TICK)
        self.ticks += 1

    def _top_up(self, client):
        client.open = {request for request in client.open if request not in self.rig.rejected}
        fields = {"priority": client.priority, "input_tokens": client.input_tokens}
        missing = client.threads - len(client.open)
        client.open.update(self.rig.send_many(missing, client.tenant, **fields))

    def _emit(self, client, request):
        self.service[client.tenant] += 2 + (0 if self._emitted[request] else client.input_tokens)
        self._emitted[request] += 1
        self.rig.progress(request, client.input_tokens, self._emitted[request])
        if self._emitted[request] == client.output_tokens:
            self.rig.finish(request)
            client.open.remove(request)
            self.completed[client.tenant] += 1
