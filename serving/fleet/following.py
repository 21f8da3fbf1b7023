"""Talks to the replica actors: tells each what the records want of it, and collects its news."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayError

from serving.fleet.holdings import Holdings
from serving.fleet.state import FleetState
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.replica.actor import Observation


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
