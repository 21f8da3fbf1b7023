"""The swap run: two sleepers share one GPU under alternating bursts, with faults in mid-swap."""

import asyncio
import functools
import random
import signal
import sys
from collections import Counter

from benchmarks.endurance.app import App, until
from benchmarks.endurance.fault_run import FaultRun
from benchmarks.endurance.faults import Fault, Harm, kill_keeper, killing, send_signal
from benchmarks.endurance.gpu import read_takings
from benchmarks.endurance.verdicts import Json, Request

MODELS = ("left", "right")
ONE_GPU = {"gpus": "one"}  # the label of the node that they share
RATE = 10.0  # requests a second
BURST = 30  # requests to one model, before the other's turn
STEP_SECONDS = 0.7  # to fall asleep, and to wake: long enough for a fault to come in between


async def _in_mid_swap(app: App, rng: random.Random) -> Json:
    """Wait until an engine is falling asleep, or else until one is waking, and return it."""
    step = rng.choice(["falling-asleep", "waking"])

    async def swapping() -> bool:
        return await app.is_healthy() and any(r["state"] == step for r in app.replicas)

    await until(swapping, f"an engine to be {step}")
    return next(replica for replica in app.replicas if replica["state"] == step)


def _during_a_swap(harm: Harm) -> Harm:
    async def timed(app: App, rng: random.Random) -> set[int]:
        await _in_mid_swap(app, rng)
        return await harm(app, rng)

    return timed


def _signalling_engine(number: signal.Signals) -> Harm:
    async def harm(app: App, rng: random.Random) -> set[int]:
        return send_signal(app, (await _in_mid_swap(app, rng))["pid"], number)

    return harm


async def _kill_actor(app: App, rng: random.Random) -> set[int]:
    pid = (await _in_mid_swap(app, rng))["pid"]
    engine = app.cluster.process(pid)
    return {pid} | (send_signal(app, engine.ppid()) if engine else set())


def _spoiling_next_swap(fault: str) -> Harm:
    async def harm(app: App, rng: random.Random) -> set[int]:
        replica = await _in_mid_swap(app, rng)
        await app.order_fault(replica, fault)
        return {replica["pid"]}

    return harm


_harmless = functools.partial(Fault, may_fail_requests=False)

SWAP_FAULTS = [
    _harmless("kill the Fleet in mid-swap", _during_a_swap(killing("Fleet")), 2),
    _harmless("kill the Router in mid-swap", _during_a_swap(killing("Router"))),
    Fault("kill the keeper in mid-swap", _during_a_swap(kill_keeper)),
    _harmless("kill an engine in mid-swap", _signalling_engine(signal.SIGKILL)),
    _harmless("freeze an engine in mid-swap", _signalling_engine(signal.SIGSTOP)),
    _harmless("kill a replica actor in mid-swap", _kill_actor),
    _harmless("spoil a sleep", _spoiling_next_swap("sleep-frees-nothing")),
    _harmless("spoil a wake", _spoiling_next_swap("wake-fails")),
]


class SwapRun(FaultRun):
    """A fault run whose audit is that no two engines were ever awake on the GPU at once."""

    faults = SWAP_FAULTS
    runs_jobs = False

    def draw(self, rng: random.Random, number: int) -> Request:
        model = MODELS[number // BURST % len(MODELS)]
        prompt = rng.randbytes(8).hex()
        return Request("search", number, model, "standard", prompt, rng.randrange(1, 40))

    async def _start(self) -> None:
        app = self._app
        await asyncio.to_thread(app.cluster.add_node, gpus=1, labels=ONE_GPU)
        flags = {"speed": 0.35, "sleep-seconds": STEP_SECONDS, "wake-seconds": STEP_SECONDS}
        resources = {"gpus": 1, "nodeLabels": ONE_GPU}
        plugin = "benchmarks.endurance.gpu:OnSharedGpu"
        model = {
            "sleep": True,
            "replicas": 0,
            "autoscaling": {"minReplicas": 0, "maxReplicas": 1, "scaleDownDelay": "1h"},
            "roles": [{"engine": "simulated", "engineArgs": flags, "resources": resources}],
            "plugins": [{"name": plugin, "config": {"folder": str(app.records)}}],
        }
        await app.start(
            {
                "models": [{"name": name, **model} for name in MODELS],
                "objectives": [{"name": "standard"}, {"name": "unused"}],
                "tenants": [{"name": "search"}, {"name": "unused"}],
            }
        )

    async def _check_afterwards(self) -> None:
        takings = read_takings(self._app.records)
        steps = Counter(step for _, step, _ in takings)
        print(f"The GPU went to {steps['start']} starts, {steps['wake']} wakes", file=sys.stderr)
        self.findings.problems += [
            f"{engine} found another engine awake on its GPU, at its {step}"
            for engine, step, found in takings
            if found != "free"
        ]
        await self._check_bills()
