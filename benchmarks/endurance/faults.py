"""The faults that the fault run causes, and what each may cost."""

import asyncio
import contextlib
import functools
import random
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil
from ray import serve

from benchmarks.endurance.app import App, until
from benchmarks.endurance.verdicts import Json

# Causes a fault. It returns when the harm is over, with the pids that recovery must remove.
Harm = Callable[[App, random.Random], Awaitable[set[int]]]

PASSING_FAULT_SECONDS = 2.0


@dataclass(frozen=True)
class Fault:
    """A kind of fault: how it is caused, how often, and which failures it excuses."""

    name: str
    harm: Harm
    per_round: int = 1  # slow faults come less often
    may_fail_requests: bool = True
    may_break_connections: bool = False
    needs_long_answer: bool = False  # running when it comes


def send_signal(app: App, pid: int, number: signal.Signals = signal.SIGKILL) -> set[int]:
    with contextlib.suppress(psutil.NoSuchProcess):  # another fault has killed it
        if process := app.cluster.process(pid):
            process.send_signal(number)
    return {pid}


def _engines(app: App) -> set[int]:
    return {replica["pid"] for replica in app.replicas}


def _actors(app: App, *kinds: str) -> list[int]:
    return sorted(pid for pid, a in app.cluster.actors(app.name).items() if a["Kind"] in kinds)


def _killing_engine(chosen: Callable[[Json], object]) -> Harm:
    """Return a harm that kills one of the engine processes whose status is `chosen`."""

    async def kill(app: App, rng: random.Random) -> set[int]:
        return send_signal(app, rng.choice([r for r in app.replicas if chosen(r)])["pid"])

    return kill


_kill_engine = _killing_engine(lambda r: r["role"] == "server" and not r["workerIndex"])


async def _kill_replica_actor(app: App, rng: random.Random) -> set[int]:
    pid = rng.choice(app.replicas)["pid"]
    engine = app.cluster.process(pid)
    return {pid} | (send_signal(app, engine.ppid()) if engine else set())


def killing(kind: str) -> Harm:
    async def kill(app: App, rng: random.Random) -> set[int]:
        return send_signal(app, rng.choice(_actors(app, kind) or [0]))

    return kill


async def kill_keeper(app: App, rng: random.Random) -> set[int]:
    return _engines(app) | await killing("keeper")(app, rng)


async def _kill_node(app: App, rng: random.Random) -> set[int]:
    """Kill a node, and add a new one at once, which is sooner than a cloud would."""
    node = rng.choice(app.replicas)["node"]
    lost = {replica["pid"] for replica in app.replicas if replica["node"] == node}
    await asyncio.to_thread(app.cluster.kill_node, node)
    await asyncio.to_thread(app.cluster.add_node)
    return lost


async def _kill_controller(app: App, rng: random.Random) -> set[int]:
    (old,) = send_signal(app, app.cluster.controller())

    async def replaced() -> bool:
        return app.cluster.controller() not in (0, old)

    await until(replaced, "a new controller")
    await asyncio.to_thread(serve.status)
    return set()


async def _kill_haproxy(app: App, rng: random.Random) -> set[int]:
    return {pid for each in app.cluster.haproxies() for pid in send_signal(app, each)}


async def _freeze(app: App, rng: random.Random) -> set[int]:
    return send_signal(app, rng.choice(app.entries)["pid"], signal.SIGSTOP)


async def _freeze_and_thaw(app: App, rng: random.Random) -> set[int]:
    """Stop an engine, and let it go on either before or after the router has given up on it."""
    (pid,) = await _freeze(app, rng)
    await asyncio.sleep(rng.uniform(1, 9))
    send_signal(app, pid, signal.SIGCONT)
    return set()


def _ordering_engine_fault(*faults: str) -> Harm:
    """Return a harm that has one engine show one of these faults for a while."""

    async def order(app: App, rng: random.Random) -> set[int]:
        set_to = functools.partial(app.order_fault, rng.choice(app.entries))
        await set_to(rng.choice(faults))
        await asyncio.sleep(PASSING_FAULT_SECONDS)
        await set_to("none")
        return set()

    return order


async def roll(app: App, rng: random.Random) -> set[int]:
    """Start a rollout of one model."""
    model = rng.choice(app.args["models"])
    old = {r["pid"] for r in app.replicas if r["name"].startswith(model["name"])}
    for role in model["roles"]:
        role["env"] = {"REVISION": str(rng.random())}
    await app.apply()
    return old


async def _scale(app: App, rng: random.Random) -> set[int]:
    model = app.args["models"][0]
    model["replicas"] = 5 - model["replicas"]  # 2, 3, 2, ...
    await app.apply()
    return set()


async def _redeploy(app: App, rng: random.Random) -> set[int]:
    old = set(_actors(app, "Router", "Gateway", "Fleet", "Batches"))
    app.args["tenants"][0]["weight"] = 1 + rng.random()
    await app.deploy(app.args)
    return old


async def _kill_router_and_batches(app: App, rng: random.Random) -> set[int]:
    """Kill the Router and Batches together, so that no live process knows what was billed."""
    return await killing("Router")(app, rng) | await killing("Batches")(app, rng)


async def _two_at_once(app: App, rng: random.Random) -> set[int]:
    """Kill one of Sluice's actors while the fleet is dealing with another fault or change."""
    first = rng.choice([_kill_engine, _kill_replica_actor, kill_keeper, roll, _scale])
    actors = ["Router", "Fleet", "Fleet", "Gateway", "Batches"]
    gone = await first(app, rng)
    await asyncio.sleep(rng.uniform(0, 2))
    return gone | await killing(rng.choice(actors))(app, rng)


_harmless = functools.partial(Fault, may_fail_requests=False)
_fatal = functools.partial(Fault, may_break_connections=True)

FAULTS = [
    Fault("kill an engine", _kill_engine, 2),
    Fault("kill a prefill or decode", _killing_engine(lambda r: r["role"] != "server")),
    Fault("kill a worker", _killing_engine(lambda r: r["workerIndex"])),
    Fault("kill a replica actor", _kill_replica_actor, 2),
    _fatal("kill a gateway", killing("Gateway"), 2),
    _harmless("kill the Router", killing("Router"), 3),
    _harmless("kill the Fleet", killing("Fleet"), 2),
    _harmless("kill Batches", killing("Batches"), 3),
    _harmless("kill the Router and Batches", _kill_router_and_batches),
    _harmless("kill Serve's controller", _kill_controller),
    _fatal("kill HAProxy", _kill_haproxy),
    Fault("kill the keeper", kill_keeper),
    Fault("kill a node", _kill_node),
    Fault("freeze an engine", _freeze),
    Fault("freeze an engine, and thaw it", _freeze_and_thaw),
    _harmless(
        "stop an engine's metrics", _ordering_engine_fault("metrics-hang", "metrics-fail"), 2
    ),
    _harmless("garble an engine's metrics", _ordering_engine_fault("metrics-garble"), 2),
    Fault("cut streams mid-chunk", _ordering_engine_fault("cut"), 3),
    _harmless("apply a rollout", roll),
    _harmless("apply another count", _scale),
    _harmless("deploy again", _redeploy, needs_long_answer=True),
    _fatal("two at once", _two_at_once, 2),
]
