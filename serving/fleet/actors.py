"""Has the keeper hold just what the records say: a placement group a unit, an actor a replica."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec
import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayActorError, RayError
from ray.util.placement_group import PlacementGroup

from serving.config.role import Bundle
from serving.fleet import keeper
from serving.fleet.cluster import ASK, NODE_ID_LABEL, Ask
from serving.fleet.state import FleetState
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.replica.actor import Observation


class Superseded(Exception):
    """A newer Fleet has claimed the keeper."""


class Holdings:
    def __init__(self, app: str) -> None:
        self.refused: dict[str, str] = {}  # why the last commit did not create these
        self._app = app
        self._held: keeper.Held = {}
        self._saved = b""
        self._runtime_env = dict(ray.get_runtime_context().runtime_env)

    async def claim(self) -> FleetState | None:
        """What the last Fleet left, if the keeper has seen one."""
        while True:
            try:
                self._keeper = await asyncio.to_thread(keeper.find_or_start, self._app)
                self._epoch, self._saved, self._held = await self._keeper.claim.remote()
                return FleetState.decode(self._saved) if self._saved else None
            except RayActorError:
                await asyncio.sleep(0.5)  # it was on its way out

    async def commit(self, state: FleetState, asks: Mapping[str, Ask]) -> None:
        """Raises `RayActorError` if the keeper has died, and every engine with it."""
        wanted = set(asks)
        create = {key: _placement_spec(asks[key].bundles) for key in asks if key not in self._held}
        for serving, unit in state.units():
            if unit.placement:
                wanted.add(key := unit.placement.id)
                if key not in self._held:
                    create[key] = _placement_spec(serving.bundles(unit), unit.placement.nodes)
                for replica in unit.replicas:
                    if replica.id and replica.launch:
                        wanted.add(replica.id)
                        if replica.id not in self._held and replica.phase == "starting":
                            create[replica.id] = self._actor_spec(serving, unit, replica, key)
        # Stand-ins first, or one would be granted the room that a unit gives up.
        release = sorted(self._held.keys() - wanted, key=lambda key: not key.startswith(ASK))
        encoded = msgspec.json.encode(state)
        changed = encoded if encoded != self._saved else None
        if not (result := await self._keeper.commit.remote(self._epoch, changed, create, release)):
            raise Superseded
        created, self.refused = result
        self._saved = encoded
        self._held = {key: held for key, held in self._held.items() if key in wanted} | created

    def actor(self, replica: EngineProcessState) -> ActorHandle[Any] | None:
        return cast(ActorHandle[Any] | None, self._held.get(replica.id or ""))

    def placements(self, keys: Iterable[str]) -> dict[str, PlacementGroup]:
        return {key: cast(PlacementGroup, self._held[key]) for key in keys if key in self._held}

    def _actor_spec(
        self, serving: ModelState, unit: RoleReplica, replica: EngineProcessState, placement: str
    ) -> dict[str, Any]:
        bundle = serving.bundles(unit)[replica.index]
        # In full: the actor would otherwise inherit the keeper's, which is the first deploy's.
        ours, own = self._runtime_env, serving.revisions[unit.revision].roles[unit.role].runtime_env
        env_vars = ours.get("env_vars", {}) | (own.get("env_vars") or {})
        return {
            "placement": placement,
            "bundle": replica.index,
            "num_cpus": bundle.cpus,
            "num_gpus": bundle.gpus,
            "runtime_env": {**ours, **own, "env_vars": env_vars},
        }


def _placement_spec(bundles: Sequence[Bundle], nodes: Sequence[str] = ()) -> dict[str, Any]:
    """Pinned to the nodes, or with none, free to go wherever the labels allow."""
    amounts = ({"CPU": bundle.cpus, "GPU": bundle.gpus} for bundle in bundles)
    pins = [{NODE_ID_LABEL: node} for node in nodes]
    return {
        "bundles": [{name: n for name, n in bundle.items() if n} for bundle in amounts],
        "bundle_label_selector": pins or [dict(bundle.labels) for bundle in bundles],
    }


# MERGED following:
# MERGED Talks to the replica actors: tells each what the records want of it, and collects its news.


@dataclass
class _Followed:
    task: asyncio.Task[None]
    adapters: dict[str, str]
    told_to_stop: bool = False


class Followers:
    def __init__(self, holdings: Holdings, on_news: Callable[[], None]) -> None:
        self.news: dict[str, Observation] = {}
        self._holdings = holdings
        self._on_news = on_news
        self._followed: dict[str, _Followed] = {}
        self._own_address = ray.util.get_node_ip_address()

    def update(self, state: FleetState, nodes: Mapping[str, Node]) -> None:
        running = set()
        for serving, unit, replica in state.replicas():
            if replica.id and replica.running:
                running.add(replica.id)
                if actor := self._holdings.actor(replica):
                    self._instruct(serving, unit, replica, actor, nodes)
                elif replica.id in self._holdings.refused or replica.phase == "ready":
                    why = self._holdings.refused.get(replica.id, "it is gone")
                    self._report(replica.id, Observation("failed", message=f"has no actor: {why}"))
        for key in self._followed.keys() - running:
            self._followed.pop(key).task.cancel()
        self.news = {key: seen for key, seen in self.news.items() if key in running}

    def close(self) -> None:
        for followed in self._followed.values():
            followed.task.cancel()

    def _instruct(
        self,
        serving: ModelState,
        unit: RoleReplica,
        replica: EngineProcessState,
        actor: ActorHandle[Any],
        nodes: Mapping[str, Node],
    ) -> None:
        assert replica.id and unit.placement
        adapters = serving.adapters_for(unit)
        if not (followed := self._followed.get(replica.id)):
            # An engine beside the router need not listen where anyone else can reach it.
            node = nodes.get(unit.placement.nodes[replica.index])
            host = node.address if node and node.address != self._own_address else "127.0.0.1"
            actor.set_adapters.remote(adapters)
            task = asyncio.create_task(self._follow(unit, replica, replica.id, actor, host))
            followed = self._followed[replica.id] = _Followed(task, adapters)
        if followed.adapters != adapters:
            followed.adapters = adapters
            actor.set_adapters.remote(adapters)
        if unit.stopping and not followed.told_to_stop:
            followed.told_to_stop = True
            actor.stop.remote()

    async def _follow(
        self,
        unit: RoleReplica,
        replica: EngineProcessState,
        key: str,
        actor: ActorHandle[Any],
        host: str,
    ) -> None:
        seen = None
        while True:
            try:
                if seen is None:
                    await self._start(unit, replica, actor, host)
                seen = await actor.observe.remote(seen)
                self._report(key, msgspec.convert(seen, Observation))
            except ActorUnavailableError:
                await asyncio.sleep(1)  # Ray does not know yet whether it has died
            except RayError as error:
                return self._report(key, Observation("failed", message=f"lost its actor\n{error}"))

    async def _start(
        self, unit: RoleReplica, replica: EngineProcessState, actor: ActorHandle[Any], host: str
    ) -> None:
        if replica.index == 0:
            ports = await actor.claim_ports.remote(unit.entry_ports)
            unit.entry_ports = unit.entry_ports or ports
        while unit.entry_ports is None:  # a worker meets its entry on the entry's ports
            if unit.stopping:  # its entry has failed first
                return
            await asyncio.sleep(0.05)
        launch = msgspec.to_builtins(replica.launch)
        await actor.start.remote(launch, host, unit.entry_ports, replica.index == 0)

    def _report(self, key: str, seen: Observation) -> None:
        self.news[key] = seen
        self._on_news()
