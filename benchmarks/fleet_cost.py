"""Measures the Fleet's CPU time with 1,000 engines in 20 autoscaled models, and several Routers.

    python -m benchmarks.fleet_cost

The reconciler, the planner, the autoscaler and the pickling of tables are real. Ray, the engines
and the Routers are stand-ins, so Ray's own cost for each call is left out.
"""

import argparse
import asyncio
import functools
import logging
import pickle
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from policies.views import Tokens
from router.division import Division, Seat
from router.flow.traffic import Demand, StageLoad, Traffic
from router.table import Report
from serving.fleet.actors import ActorWatcher, KeeperClient
from serving.fleet.reconciler import Reconciler
from serving.fleet.state import FleetState
from serving.keyring import Keyring
from serving.plan.records import EngineProcessState, Node
from serving.replica.actor import OBSERVE_TIMEOUT, Observation

MODELS = 20
GPUS_ON_A_NODE = 8
READY = msgspec.to_builtins(Observation("ready", url="http://10.0.0.2:20000", pid=1))


class StandInActor:
    """Answers as a replica actor whose engine is ready at once."""

    def __init__(self) -> None:
        self._wait = random.uniform(0, OBSERVE_TIMEOUT)  # as if it had started at any time

    def __getattr__(self, name: str) -> Any:
        async def answer(*arguments: Any) -> Any:
            if name == "observe" and arguments[0]:
                await asyncio.sleep(self._wait)
                self._wait = OBSERVE_TIMEOUT
            return READY if name == "observe" else 20_000

        return SimpleNamespace(remote=lambda *arguments: asyncio.create_task(answer(*arguments)))


class StandInKeeper:
    """Encodes the records as `KeeperClient` does, and grants every placement."""

    def __init__(self, gpus: int) -> None:
        self.refused: dict[str, str] = {}
        self._free = {f"n{n}": GPUS_ON_A_NODE for n in range(-(-gpus // GPUS_ON_A_NODE))}
        self._actors = defaultdict[str, StandInActor](StandInActor)

    def nodes(self) -> dict[str, Node]:
        return {
            name: Node(name, "10.0.0.2", 64, GPUS_ON_A_NODE, 64, free, {})
            for name, free in self._free.items()
        }

    async def claim(self) -> None:
        return None

    async def commit(self, state: FleetState, asks: Mapping[str, object]) -> None:
        for _, replica in state.all_replicas():
            if replica.placement and not replica.placement.granted:
                replica.placement.granted = True
                self._free[replica.placement.nodes[0]] -= 1
        msgspec.json.encode(state)

    def actor(self, process: EngineProcessState) -> StandInActor | None:
        return self._actors[process.id] if process.id and process.launch else None

    def placement_groups(self, ids: object) -> dict[str, Any]:
        return {}


def steady_traffic(engines: int) -> Traffic:
    """Return half a second of a model's traffic, at about 20 requests a second for each engine."""
    arrivals = round(engines * 10 * random.uniform(0.95, 1.05))
    tokens = Tokens(1024 * arrivals, 200 * arrivals)
    stage = StageLoad(ready=engines, fullness=0.7, running=100 * engines, kv_usage=0.5)
    return Traffic(0.5, Demand(arrivals, tokens), served=tokens, stages={"whole": stage}, busy=True)


async def report_for_ever(fleet: Reconciler, seat: Seat, engines: int, tables: list[int]) -> None:
    """Report as one Router does, and note the size of each table that comes back."""
    version = 0
    while True:
        models = filter(seat.has, fleet.publisher.table.config.models)
        traffic = {name: steady_traffic(engines) for name in models}
        busy = frozenset(
            b.endpoint.id for b in fleet.publisher.table.backends if b.model in traffic
        )
        if table := await fleet.sync(Report(str(seat.index), version, busy, {}, traffic, seat)):
            version = table.version
            tables.append(len(pickle.dumps(table)))


async def measure(gpus: int, routers: int, seconds: float, folder: str) -> None:
    each = gpus // MODELS
    model = {
        "model": "m",
        "replicas": each,
        "autoscaling": {"maxReplicas": 2 * each},
        "roles": [{"resources": {"gpus": 1}}],
    }
    models = [model | {"name": f"m{n}"} for n in range(MODELS)]
    keeper = StandInKeeper(gpus)
    fleet = Reconciler(
        "sluice",
        Keyring("sluice", "127.0.0.1"),
        keeper=cast(KeeperClient, keeper),
        new_watcher=functools.partial(ActorWatcher, own_address="10.0.0.1"),
        read_nodes=keeper.nodes,
    )
    began = time.process_time()
    await fleet.start("deploy", {"device": "gpu", "models": models, "stateDir": folder})
    tables: list[int] = []
    seats = (Seat(index, Division(routers)) for index in range(routers))
    reporting = [asyncio.create_task(report_for_ever(fleet, seat, each, tables)) for seat in seats]
    while len(fleet.publisher.table.backends) < each * MODELS:
        await asyncio.sleep(0.5)
    print(f"Starting {each * MODELS:,} engines took {time.process_time() - began:.1f} s of CPU.")

    await asyncio.sleep(2)
    began, sent = time.process_time(), len(tables)
    await asyncio.sleep(seconds)
    print(f"From then on, the Fleet used {(time.process_time() - began) / seconds:.2f} of a core.")
    rate = (len(tables) - sent) / routers / seconds
    print(f"It sent each Router {rate:.1f} tables a second, of {tables[-1] / 1000:,.0f} KB.")
    for task in reporting:
        task.cancel()
    fleet.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1000)
    parser.add_argument("--routers", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    logging.getLogger("sluice").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(options.gpus, options.routers, options.seconds, folder))


if __name__ == "__main__":
    main()
