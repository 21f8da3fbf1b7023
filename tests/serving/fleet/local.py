"""A Fleet with real replica actors and engines in this process, and a keeper that needs no Ray."""

import asyncio
import functools
from types import SimpleNamespace

import msgspec

from serving.fleet.actors import ActorWatcher
from serving.fleet.operations import Admin
from serving.fleet.publisher import Publisher
from serving.fleet.reconciler import Reconciler
from serving.fleet.state import FleetState
from serving.keyring import Keyring
from serving.plan.records import Node
from serving.replica.actor import ReplicaActor


class Handle:
    """Calls a `ReplicaActor` as Ray's handle would."""

    def __init__(self):
        self.actor = ReplicaActor()
        self.__ray_call__ = SimpleNamespace(remote=lambda call: call(self.actor))

    def __getattr__(self, name):
        method = getattr(self.actor, name)
        return SimpleNamespace(remote=lambda *args: asyncio.ensure_future(method(*args)))


class Keeper:
    """Stands in for `KeeperClient`, on a cluster of one GPU."""

    def __init__(self):
        self.refused = {}
        self.saved = b""
        self.before_saving = None  # a coroutine function, which may hold a commit up
        self._handles = {}
        self._placements = set()

    def nodes(self):
        return {"n": Node("n", "127.0.0.1", 8, 1, 8, 1 - len(self._placements), {})}

    async def claim(self):
        return FleetState.decode(self.saved) if self.saved else None

    async def commit(self, state, asks):
        placements = [r.placement for _, r in state.all_replicas() if r.placement]
        for placement in placements:
            placement.granted = True
        encoded = msgspec.json.encode(state)
        wanted = {p.id for _, _, p in state.all_processes() if p.id and p.launch}
        if self.before_saving:
            await self.before_saving(FleetState.decode(encoded))
        self.saved = encoded
        self._placements = {placement.id for placement in placements}
        await self.release(self._handles.keys() - wanted)
        self._handles |= {key: Handle() for key in wanted - self._handles.keys()}

    async def release(self, keys=None):
        for key in list(self._handles if keys is None else keys):
            await self._handles.pop(key).actor.stop()

    def actor(self, process):
        return self._handles.get(process.id)

    def placement_groups(self, ids):
        return {}

    async def gpu_variables(self, placement, gpus):
        return {"CUDA_VISIBLE_DEVICES": "0"}


class LocalFleet:
    """A `FleetLink` to a real reconciler, which can be restarted over the same keeper."""

    def __init__(self, args):
        self.args = args
        self.keeper = Keeper()
        self.reconciler = None

    async def start(self):
        """Start a Fleet, and end the last one wherever it has got to."""
        self.crash()
        reconciler = Reconciler(
            "llm",
            Keyring("llm", "127.0.0.1"),
            keeper=self.keeper,
            new_watcher=functools.partial(ActorWatcher, own_address="127.0.0.1"),
            read_nodes=self.keeper.nodes,
        )
        reconciler.publisher = Publisher(sync_wait=0.05, other_routers_wait=0)
        await reconciler.start("deploy", self.args)
        self.reconciler = reconciler

    def crash(self):
        if self.reconciler:
            self.reconciler.close()

    async def close(self):
        self.crash()
        await self.keeper.release()

    async def sync(self, report):
        return await self.reconciler.sync(report)

    async def admin(self, operation, *arguments):
        return await getattr(Admin(self.reconciler), operation)(*arguments)

    def replica(self, model):
        """Return the record of a model's first replica, if it has one."""
        return next(iter(self.reconciler.state.servings[model].role_replicas), None)
