"""The Fleet's loop: observe the cluster, plan, make Ray follow, and tell the routers.

It runs twice a second, or sooner on news. It decides nothing itself: `serving.plan` does.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ray.exceptions import RayActorError

from router.config.keys import KeyRecord
from router.config.state_files import StateError, check_writable
from router.table import Report, Table
from serving.config.root import Config
from serving.config.secrets import without_secrets
from serving.fleet import cluster
from serving.fleet.actors import ActorWatcher, KeeperClient, Superseded, open_orders
from serving.fleet.cluster import NodeDemand
from serving.fleet.history import History
from serving.fleet.hooks import HookRunner, PluginPass
from serving.fleet.publisher import Publisher
from serving.fleet.scalers import Scalers
from serving.fleet.stale_files import start_of
from serving.fleet.state import FleetState
from serving.fleet.weights import WeightFetcher
from serving.keyring import Keyring
from serving.live_config import LiveConfig, as_json, checked
from serving.plan.actions import (
    Action,
    Drain,
    Evict,
    Fail,
    Fetch,
    Halt,
    ProcessAction,
    Ready,
    ReplicaAction,
    Start,
    Verdict,
    Wait,
    Woke,
    Yield,
)
from serving.plan.planner import plan
from serving.plan.records import (
    NO_NODE_TYPE,
    EngineProcessState,
    Footprint,
    ModelState,
    Node,
    RoleReplica,
)
from serving.plan.sharing import ASSUMED_GPU_FOOTPRINT
from serving.replica.actor import Observation

logger = logging.getLogger("sluice")

PASS_INTERVAL = 0.5
BUSY_PASS_INTERVAL = 0.05  # after a pass with actions, or while Ray has a placement to grant
PROGRESS_INTERVAL = 10.0
KEYS_NOW_REQUIRED = (
    "this deploy is the first to require keys, so callers who send none now get 401. "
    "`sluice usage --by tenant,key` shows who has called without one"
)


class Reconciler:
    """Owns the Fleet's records, and keeps Ray and the routers in step with them.

    `keeper`, `new_watcher` and `read_nodes` are its ways to Ray, which a test may replace.
    """

    state: FleetState
    config: Config
    history: History
    _live: LiveConfig

    def __init__(
        self,
        app: str,
        keyring: Keyring,
        *,
        keeper: KeeperClient | None = None,
        new_watcher: Callable[[KeeperClient, Callable[[], None]], ActorWatcher] = ActorWatcher,
        read_nodes: Callable[[], dict[str, Node]] = cluster.read_nodes,
    ) -> None:
        self.keyring = keyring
        self.notices: list[str] = []  # what this start did to earlier live changes and callers
        self.nodes: dict[str, Node] = {}
        self.publisher = Publisher()
        self.keeper = keeper or KeeperClient(app)
        self._read_nodes = read_nodes
        self._wake = asyncio.Event()
        self._watcher = new_watcher(self.keeper, self._wake.set)
        self._weights = WeightFetcher(self.keeper, self._wake.set)
        self._log = _ProgressLog()
        self._scalers = Scalers(self.publisher.faults)
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake.set)
        self._hooks = HookRunner(self.publisher.faults, wake)
        self._demand = NodeDemand(cluster.VERDICT_WAIT)
        self._committing = asyncio.Lock()
        self._loop: asyncio.Task[None] | None = None

    async def start(self, deploy: str, args: dict[str, Any]) -> None:
        """Adopt the engines that the last Fleet left, and start the loop.

        A restart, or a deploy of unchanged `args`, carries on from the live config.
        """
        args = as_json(args)  # Serve's reader of YAML may have left dates in them
        self._live = LiveConfig(self.keyring.app, args)
        self._check_start()
        self.nodes = await asyncio.to_thread(self._read_nodes)
        adopted = await self.keeper.claim()
        self.state = adopted or FleetState(deploy, args)
        self.history = History(self._live.folder)
        if adopted and adopted.deploy == deploy:
            self.configure(adopted.args, checked(adopted.args))
        else:
            self.state.deploy = deploy
            self._start_deploy()
        self.history.record_start(args, self.state.args)
        await self.publish()
        self._loop = asyncio.create_task(self._run())

    def _check_start(self) -> None:
        """Raise if this Fleet could not start, before its claim takes the running one's place."""
        start = start_of(self._live, History(self._live.folder))
        keys = self.keyring.read(start.config, KeyRecord.empty())
        self.keyring.check_closed(start.config, keys)
        if start.replaced or start.config.keys_after(keys) != keys:
            check_writable(self._live.folder)

    def _start_deploy(self) -> None:
        start = start_of(self._live, self.history)  # the last Fleet took changes until the claim
        if start.replaced:
            self._live.keep_replaced(start.replaced)
        last = self.history.with_config[-1].config if self.history.with_config else None
        was_open = last and not last.needs_keys(self.keyring.read(start.config, self.state.keys))
        self.state.args = start.args
        self.configure(start.args, start.config)
        closes = was_open and start.config.needs_keys(self.state.keys)
        self.notices = [*filter(None, [start.notice, KEYS_NOW_REQUIRED if closes else None])]
        for notice in self.notices:
            logger.warning("WARNING: %s", notice)

    def check_in_charge(self) -> None:
        """Raise `Superseded` if the loop has ended, as it does when a newer Fleet takes over."""
        if self._loop and self._loop.done():
            raise Superseded

    def close(self) -> None:
        """Stop the loop. The engines run on, since the keeper owns them."""
        if self._loop:
            self._loop.cancel()
        self._weights.close()
        self._watcher.close()

    def configure(
        self, args: dict[str, Any], config: Config, restored_keys: Mapping[str, str] = {}
    ) -> None:
        """Make a validated config the live one. The routers get it with `publish`.

        Raises StateError, with nothing changed, if it cannot be saved.
        """
        # The config goes first: after a crash between the two, the next start records its keys.
        self._live.save(args)
        try:
            self.state.keys = self.keyring.update_record(config, self.state.keys, restored_keys)
        except StateError:
            self._live.save(self.state.args)
            raise
        self.notices = []
        self.config = config
        self.state.configure(args, config, time.time())

    async def change_keys(self, keys: KeyRecord) -> None:
        """Save and publish a new record of keys. Raises RecordError, with nothing changed."""
        self.state.keys = self.keyring.update_record(self.config, keys)
        await self._commit()

    async def publish(self) -> None:
        """Hand a change to the keeper and the routers now, and have the planner act on it."""
        await self._commit()
        self._wake.set()

    async def sync(self, report: Report) -> Table | None:
        """Take a router's report, and return a newer table than it has, if one comes soon."""
        scaled = self._scalers.update(self.state, report.traffic, time.time())
        if scaled or any(replica.turn == "draining" for _, replica in self.state.all_replicas()):
            self._wake.set()
        return await self.publisher.sync(report)

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            try:
                pause = await self._run_pass()
            except Superseded:
                self._weights.close()
                self._watcher.close()
                return
            except Exception:
                logger.exception("A pass of the fleet failed, and will be tried again")
                pause = PASS_INTERVAL
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):  # `wait_for` can swallow the cancel of `close`
                    await self._wake.wait()

    async def _run_pass(self) -> float:
        """Observe, plan and commit once. Return how long to wait for news before the next pass."""
        self.nodes = await asyncio.to_thread(self._read_nodes)
        awaiting_grants = await self._note_grants()
        refused = await self._ask_the_autoscaler()

        now = time.time()
        verdicts = self._demand.verdicts(refused, now)
        self._apply(itertools.chain(verdicts, self._read_news()), now)
        self._apply(self._weights.advance(self.state, self.nodes), now)
        plugins = PluginPass(self.nodes)
        self._apply(self._hooks.advance(self.state, plugins, now), now)

        actions = plan(self.state.models, self.nodes, self.publisher.busy(), now)
        self._apply(actions, now)
        self._apply(self._hooks.advance(self.state, plugins, now), now)  # for those just started
        self.state.forget_removed()
        self._demand.update(self.state, now)
        self._log.report_slow_starts(self.state, now)

        await self._commit()
        return BUSY_PASS_INTERVAL if actions or awaiting_grants else PASS_INTERVAL

    async def _note_grants(self) -> bool:
        """Mark the placements that Ray has granted. Return whether any was pending."""
        placements = (replica.placement for _, replica in self.state.all_replicas())
        pending = [placement for placement in placements if placement and not placement.granted]
        if pending:
            groups = self.keeper.placement_groups([placement.id for placement in pending])
            granted = await asyncio.to_thread(cluster.granted_groups, groups)
            for placement in pending:
                placement.granted = placement.id in granted
        return bool(pending)

    async def _ask_the_autoscaler(self) -> set[str]:
        """Return the keys of the stand-ins for which Ray's autoscaler will add no node."""
        invalid = self._demand.stand_ins.keys() & self.keeper.refused.keys()
        groups = self.keeper.placement_groups(self._demand.stand_ins)
        if not groups:
            return invalid
        granted = await asyncio.to_thread(cluster.granted_groups, groups)
        self._demand.note_granted(granted, time.time())
        refused = await asyncio.to_thread(cluster.with_no_node_coming, groups)
        return invalid | (refused - granted)

    def _read_news(self) -> Iterator[Action]:
        """Take in what the actors and routers say of each process, and fail those that broke."""
        condemned = self.publisher.condemned()
        for model, replica, process in self.state.all_processes():
            if process.id and process.running:
                if process.id in condemned and replica.turn in ("awake", "draining"):
                    why = f"was given up by the router: {condemned[process.id]}"
                    yield Fail(model, replica, process.index, why)
                elif seen := self._watcher.news.pop(process.id, None):
                    yield from self._record_observation(model, replica, process, seen)

    def _record_observation(
        self,
        model: ModelState,
        replica: RoleReplica,
        process: EngineProcessState,
        seen: Observation,
    ) -> Iterator[Action]:
        process.url = seen.url
        process.pid = seen.pid
        process.key = seen.key
        process.message = seen.message
        process.adapters = seen.adapters
        process.adapter_versions = seen.adapter_versions
        process.adapter_paths = seen.adapter_paths
        process.adapter_errors = seen.adapter_errors
        process.order_done = seen.order_done
        if seen.host_kept:
            gpu = ASSUMED_GPU_FOOTPRINT if seen.gpu_kept is None else seen.gpu_kept
            model.footprint = Footprint(gpu, seen.host_kept)
        ended = seen.phase in ("stopped", "failed")
        if ended and replica.stopping:
            process.phase = "stopped"
        elif ended:
            yield Fail(model, replica, process.index, seen.message or "was stopped")
        elif seen.phase == "ready" and process.id:
            self._hooks.engine_ready(process.id)

    def _apply(self, actions: Iterable[Action], now: float) -> None:
        for action in actions:
            self._log.report(action, now)
            action.apply(now)
            if isinstance(action, Halt):
                why = without_secrets(action.why.split("\n")[0])  # the rest is the engine's output
                self.history.note("stopped rollout", [f"{action.model.name}: {why}"])

    async def _commit(self) -> None:
        """Bring the keeper, then the actors, and then the routers up to date with the records."""
        async with self._committing:
            # A pass may go on while the keeper saves. An order that was sent and not saved would
            # leave the next Fleet taking an engine that is awake for one that is asleep.
            orders = open_orders(self.state)
            try:
                await self.keeper.commit(self.state, self._demand.stand_ins)
            except RayActorError:
                await self._replace_keeper()
            self._watcher.gateways_on_head = self.config.gateway_node_labels is None
            self._watcher.update(self.state, self.nodes)
            self._watcher.send_orders(orders)
            self.publisher.publish(self.config, self.state)

    async def _replace_keeper(self) -> None:
        """Claim a keeper again. If it is a new one, the engines are gone and are created afresh."""
        if await self.keeper.claim() is None:
            logger.error("The keeper died, and the engines with it. Starting them again.")
            for model in self.state.models:
                model.units.clear()
                model.released_at = time.time()
        await self.keeper.commit(self.state, self._demand.stand_ins)


class _ProgressLog:
    """Tells whoever is watching the log what the fleet is doing, and what it is waiting for."""

    def __init__(self) -> None:
        self._last_progress = 0.0

    def report(self, action: Action, now: float) -> None:
        """Log an action that is about to be applied, if users would want to know of it."""
        match action:
            case Start():
                logger.info("%s is starting", _name(action))
                self._last_progress = now
            case Ready():
                logger.info("%s is ready, after %.0f s", _name(action), now - action.process.since)
            case Fail(why=why):
                logger.error("%s %s", _name(action), why.replace("\n", "\n    | "))
            case Wait(why=why):
                logger.warning("%s is waiting: %s", _name(action), why)
            case Verdict(no_node_coming=True):
                why = NO_NODE_TYPE if action.replica.too_large else "no node can be added"
                logger.warning("%s finds no room: %s", _name(action), why)
            case Evict(to=other, why=reason):
                logger.warning(
                    "%s is draining, to make way for %s (%s)", _name(action), other, reason
                )
            case Yield(to=other, why=reason) if other:
                logger.info("%s is going to sleep, for %s (%s)", _name(action), other, reason)
            case Woke(replica=replica):
                logger.info("%s is awake, after %.1f s", _name(action), now - replica.turn_since)
            case Drain(cause=cause) if not action.replica.leaving:
                logger.info("%s is draining, to be %s", _name(action), cause)
            case Fetch(model=model):
                logger.info("%s is fetching its new weights, and serves meanwhile", model.name)
            case Halt(model=model, why=why):
                logger.error("The rollout of %s has stopped: %s", model.name, why.split("\n")[0])

    def report_slow_starts(self, state: FleetState, now: float) -> None:
        """Every so often, log what each process that is still starting last printed."""
        if now - self._last_progress < PROGRESS_INTERVAL:
            return
        self._last_progress = now
        for model, replica, process in state.all_processes():
            if process.phase == "starting":
                name = model.name_of(replica, process)
                doing = process.message[:200] or "no output yet"
                logger.info("Waiting for %s to load (%.0f s): %s", name, now - process.since, doing)


def _name(action: ReplicaAction) -> str:
    """Return the name of the process that an action is about, or else of its replica's entry."""
    process = action.process if isinstance(action, ProcessAction) else action.replica.entry
    return action.model.name_of(action.replica, process)
