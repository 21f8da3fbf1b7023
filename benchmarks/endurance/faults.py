"""The faults. Each returns once it has stopped doing harm, with the processes that must be gone."""

import asyncio
import contextlib
import functools
import random
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil

from benchmarks.endurance.app import App

Harm = Callable[[App, random.Random], Awaitable[set[int]]]

LASTS = 2.0  # of a fault that passes


@dataclass(frozen=True)
class Fault:
    name: str
    harm: Harm
    a_round: int = 1  # the slow ones come less often
    may_fail_requests: bool = True
    may_break_connections: bool = False
    may_restart_router: bool = False
    may_pass_limits: bool = False  # while the old Router's streams finish beside the new one's


def faults_for(gateways: int) -> list[Fault]:
    harmless = functools.partial(Fault, may_fail_requests=False)
    fatal = functools.partial(Fault, may_break_connections=True)
    of_router = harmless if gateways else fatal  # whose connections they are
    return [
        Fault("kill an engine", _kill_engine, 3),
        Fault("kill a replica actor", _kill_replica_actor, 2),
        *[fatal("kill a gateway", _killing("Gateway"), 3)] * bool(gateways),
        of_router("kill the Router", _killing("Router"), 2, may_restart_router=True),
        harmless("kill the Fleet", _killing("Fleet"), 2),
        Fault("kill the keeper", _kill_keeper),
        Fault("kill a node", _kill_node),
        Fault("freeze an engine", _freeze),
        Fault("freeze an engine, and thaw it", _freeze_and_thaw),
        harmless("stop an engine's metrics", _ordering("metrics-hang", "metrics-fail"), 2),
        harmless("garble an engine's metrics", _ordering("metrics-garble"), 2),
        Fault("cut streams mid-chunk", _ordering("cut"), 3),
        harmless("apply a rollout", roll),
        harmless("apply another count", _scale),
        fatal("deploy again", _redeploy, may_restart_router=True, may_pass_limits=True),
        fatal("two at once", _two_at_once, 2, may_restart_router=True),
    ]


def _signal(app: App, pid: int, number: signal.Signals = signal.SIGKILL) -> set[int]:
    with contextlib.suppress(psutil.NoSuchProcess):  # another fault has got it
        if process := app.cluster.process(pid):
            process.send_signal(number)
    return {pid}


def _engines(app: App) -> set[int]:
    return {replica["pid"] for replica in app.replicas}


def _actors(app: App, *kinds: str) -> list[int]:
    return sorted(pid for pid, a in app.cluster.actors(app.name).items() if a["Kind"] in kinds)


async def _kill_engine(app: App, rng: random.Random) -> set[int]:
    return _signal(app, rng.choice(app.replicas)["pid"])


async def _kill_replica_actor(app: App, rng: random.Random) -> set[int]:
    engine = app.cluster.process(pid := rng.choice(app.replicas)["pid"])
    return {pid} | (_signal(app, engine.ppid()) if engine else set())


def _killing(kind: str) -> Harm:
    async def kill(app: App, rng: random.Random) -> set[int]:
        return _signal(app, rng.choice(_actors(app, kind) or [0]))

    return kill


async def _kill_keeper(app: App, rng: random.Random) -> set[int]:
    return _engines(app) | await _killing("keeper")(app, rng)


async def _kill_node(app: App, rng: random.Random) -> set[int]:
    """A new one follows at once, as no cloud's would."""
    node = rng.choice(app.replicas)["node"]
    lost = {replica["pid"] for replica in app.replicas if replica["node"] == node}
    await asyncio.to_thread(app.cluster.kill_node, node)
    await asyncio.to_thread(app.cluster.add_node)
    return lost


async def _freeze(app: App, rng: random.Random) -> set[int]:
    return _signal(app, rng.choice(app.replicas)["pid"], signal.SIGSTOP)


async def _freeze_and_thaw(app: App, rng: random.Random) -> set[int]:
    """Before or after the router has given up on it."""
    (pid,) = await _freeze(app, rng)
    await asyncio.sleep(rng.uniform(1, 9))
    _signal(app, pid, signal.SIGCONT)
    return set()


def _ordering(*faults: str) -> Harm:
    async def order(app: App, rng: random.Random) -> set[int]:
        set_to = functools.partial(app.order_fault, rng.choice(app.replicas))
        await set_to(rng.choice(faults))
        await asyncio.sleep(LASTS)
        await set_to("none")
        return set()

    return order


async def roll(app: App, rng: random.Random) -> set[int]:
    model = rng.choice(app.args["models"])
    old = {r["pid"] for r in app.replicas if r["name"].startswith(model["name"])}
    model["roles"][0]["env"] = {"REVISION": str(rng.random())}
    await app.apply()
    return old


async def _scale(app: App, rng: random.Random) -> set[int]:
    model = app.args["models"][0]
    model["replicas"] = 5 - model["replicas"]  # 2, 3, 2, ...
    await app.apply()
    return set()


async def _redeploy(app: App, rng: random.Random) -> set[int]:
    old = set(_actors(app, "Router", "Gateway", "Fleet"))
    app.args["tenants"][0]["weight"] = 1 + rng.random()
    await app.deploy(app.args)
    return old


async def _two_at_once(app: App, rng: random.Random) -> set[int]:
    """An actor dies while the fleet is in the middle of something."""
    first = rng.choice([_kill_engine, _kill_replica_actor, _kill_keeper, roll, _scale])
    actors = ["Router", "Fleet", "Fleet", "Gateway" if app.args["gateways"] else "Router"]
    gone = await first(app, rng)
    await asyncio.sleep(rng.uniform(0, 2))
    return gone | await _killing(rng.choice(actors))(app, rng)
