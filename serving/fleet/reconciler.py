"""Observes, plans, and carries the plan out. It decides nothing itself."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ray.exceptions import RayActorError

from policies.registry import ALREADY_CHECKED
from router.table import Report, Table
from serving.config.root import Config
from serving.fleet import cluster
from serving.fleet.actors import Followers, Holdings, Superseded
from serving.fleet.cluster import NodeDemand
from serving.fleet.hooks import Hooks, PluginPass
from serving.fleet.publisher import Publisher
from serving.fleet.scalers import Scalers
from serving.fleet.state import FleetState
from serving.keyring import Keyring
from serving.plan.actions import Action, Drain, Fail, Halt, Ready, Start, Verdict, Wait
from serving.plan.planner import plan
from serving.plan.records import NO_NODE_TYPE, EngineProcessState, ModelState, Node, RoleReplica
from serving.replica.actor import Observation

# MERGED narration:
# MERGED Tells whoever is watching `serve run` what the fleet is doing, and what it is waiting for.


logger = logging.getLogger("sluice")

PROGRESS_INTERVAL = 10.0


class Narrator:
    def __init__(self) -> None:
        self._last_progress = 0.0

    def tell(self, action: Action, now: float) -> None:
        """Before the action is applied."""
        serving = action.serving
        match action:
            case Start(unit=unit):
                logger.info("%s is starting", serving.name_of(unit, action.replica))
                self._last_progress = now
            case Ready(unit=unit):
                took = now - action.replica.since
                logger.info(
                    "%s is ready, after %.0f s", serving.name_of(unit, action.replica), took
                )
            case Fail(unit=unit, why=why):
                indented = why.replace("\n", "\n    | ")
                logger.error("%s %s", serving.name_of(unit, action.replica), indented)
            case Wait(unit=unit, lacks=lacks):
                logger.warning("%s is waiting: %s", serving.name_of(unit, unit.replicas[0]), lacks)
            case Verdict(unit=unit, no_node_coming=True):
                why = NO_NODE_TYPE if unit.too_large else "no node can be added"
                logger.warning("%s finds no room: %s", serving.name_of(unit, unit.replicas[0]), why)
            case Drain(unit=unit, to_make_way_for=other) if other:
                name = serving.name_of(unit, unit.replicas[0])
                logger.warning("%s is draining, as %s lacks its minimum", name, other)
            case Drain(unit=unit, cause=cause) if not unit.leaving:
                logger.info(
                    "%s is draining, to be %s", serving.name_of(unit, unit.replicas[0]), cause
                )
            case Halt(why=why):
                logger.error("The rollout of %s has stopped: %s", serving.name, why.split("\n")[0])

    def tell_progress(self, state: FleetState, now: float) -> None:
        if now - self._last_progress < PROGRESS_INTERVAL:
            return
        self._last_progress = now
        for serving, unit, replica in state.replicas():
            if replica.phase == "starting":
                name, took = serving.name_of(unit, replica), now - replica.since
                doing = replica.message[:200] or "no output yet"
                logger.info("Waiting for %s to load (%.0f s): %s", name, took, doing)


PASS_INTERVAL = 0.5
GRANT_INTERVAL = 0.05


class Reconciler:
    state: FleetState
    config: Config

    def __init__(self, app: str, keyring: Keyring) -> None:
        self.keyring = keyring
        self.nodes: dict[str, Node] = {}
        self.publisher = Publisher()
        self.holdings = Holdings(app)
        self._wake = asyncio.Event()
        self._followers = Followers(self.holdings, self._wake.set)
        self._narrator = Narrator()
        self._scalers = Scalers(self.publisher.faults)
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake.set)
        self._hooks = Hooks(self.publisher.faults, wake)
        self._demand = NodeDemand(cluster.VERDICT_WAIT)
        self._committing = asyncio.Lock()
        self._loop: asyncio.Task[None] | None = None

    async def start(self, deploy: str, args: dict[str, Any]) -> None:
        """A new deploy begins from its own args; a restart carries on from the live ones."""
        self.state = await self.holdings.claim() or FleetState(deploy, args)
        self.nodes = await asyncio.to_thread(cluster.read_nodes)
        live = self.state.args if self.state.deploy == deploy else args
        self.state.deploy = deploy
        await self.configure(live, Config.model_validate(live, context=ALREADY_CHECKED))
        self._loop = asyncio.create_task(self._run())

    def check_in_charge(self) -> None:
        if self._loop and self._loop.done():
            raise Superseded

    def close(self) -> None:
        if self._loop:
            self._loop.cancel()
        self._followers.close()

    async def configure(self, args: dict[str, Any], config: Config) -> None:
        self.state.keys = self.keyring.settle(config, self.state.keys)
        self.config = config
        self.state.configure(args, config, time.time())
        await self._commit()
        self._wake.set()

    async def sync(self, report: Report) -> Table | None:
        if self._scalers.hear(self.state.servings, report.traffic, time.time()):
            self._wake.set()
        return await self.publisher.sync(report)

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            try:
                pause = await self._pass()
            except Superseded:
                return self._followers.close()
            except Exception:
                logger.exception("A pass of the fleet failed, and will be tried again")
                pause = PASS_INTERVAL
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause)

    async def _pass(self) -> float:
        """Returns how long to wait for news before the next."""
        self.nodes = await asyncio.to_thread(cluster.read_nodes)
        awaiting_grants = await self._note_grants()
        refused = await self._ask_the_autoscaler()
        now = time.time()
        self._apply(itertools.chain(self._demand.verdicts(refused, now), self._news()), now)
        plugins = PluginPass(self.nodes)
        self._apply(self._hooks.advance(self.state, plugins, now), now)
        actions = plan(self.state.servings.values(), self.nodes, self.publisher.busy(), now)
        self._apply(actions, now)
        self._apply(self._hooks.advance(self.state, plugins, now), now)  # for those just started
        self.state.forget_removed()
        self._demand.update(self.state, now)
        self._narrator.tell_progress(self.state, now)
        await self._commit()
        return GRANT_INTERVAL if actions or awaiting_grants else PASS_INTERVAL

    async def _note_grants(self) -> bool:
        placements = (unit.placement for _, unit in self.state.units())
        pending = [placement for placement in placements if placement and not placement.granted]
        if pending:
            asked = self.holdings.placements([placement.id for placement in pending])
            granted = await asyncio.to_thread(cluster.granted, asked)
            for placement in pending:
                placement.granted = placement.id in granted
        return bool(pending)

    async def _ask_the_autoscaler(self) -> set[str]:
        """Returns the asks that no node will come for."""
        invalid = self._demand.asks.keys() & self.holdings.refused.keys()
        if not (asked := self.holdings.placements(self._demand.asks)):
            return invalid
        granted = await asyncio.to_thread(cluster.granted, asked)
        self._demand.granted(granted, time.time())
        return invalid | (await asyncio.to_thread(cluster.refused_nodes, asked) - granted)

    def _news(self) -> Iterator[Action]:
        condemned = self.publisher.condemned()
        for serving, unit, replica in self.state.replicas():
            if replica.id and replica.running:
                if replica.id in condemned:
                    why = f"was given up by the router: {condemned[replica.id]}"
                    yield Fail(serving, unit, replica.index, why)
                elif seen := self._followers.news.pop(replica.id, None):
                    yield from self._take_in(serving, unit, replica, seen)

    def _take_in(
        self, serving: ModelState, unit: RoleReplica, replica: EngineProcessState, seen: Observation
    ) -> Iterator[Action]:
        replica.url, replica.pid, replica.message = seen.url, seen.pid, seen.message
        replica.adapters, replica.adapter_errors = seen.adapters, seen.adapter_errors
        replica.key = seen.key
        if unit.stopping and seen.phase in ("stopped", "failed"):
            replica.phase = "stopped"
        elif seen.phase in ("stopped", "failed"):
            yield Fail(serving, unit, replica.index, seen.message or "was stopped")
        elif seen.phase == "ready" and replica.id:
            self._hooks.engine_ready(replica.id)

    def _apply(self, actions: Iterable[Action], now: float) -> None:
        for action in actions:
            self._narrator.tell(action, now)
            action.apply(now)

    async def _commit(self) -> None:
        async with self._committing:
            try:
                await self.holdings.commit(self.state, self._demand.asks)
            except RayActorError:
                await self._start_over()
            self._followers.update(self.state, self.nodes)
            self.publisher.publish(self.config, self.state)

    async def _start_over(self) -> None:
        if await self.holdings.claim() is None:
            logger.error("The keeper died, and the engines with it. Starting them again.")
            for serving in self.state.servings.values():
                serving.units.clear()
                serving.released_at = time.time()
        await self.holdings.commit(self.state, self._demand.asks)
