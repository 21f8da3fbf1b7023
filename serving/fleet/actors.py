"""Makes Ray match the records: a placement group for each role replica, an actor for each process.

`KeeperClient` has the keeper create and release them. `ActorWatcher` then starts the engine in each
actor, and listens for what becomes of it. The keeper and the actors outlive an upgrade of the
Fleet, so only built-in types are sent to them.
"""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlsplit

import msgspec
import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError, RayActorError, RayError, TaskUnschedulableError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from router import ray_compat
from serving.config.role import Bundle
from serving.fleet import keeper
from serving.fleet.cluster import NODE_ID_LABEL, STAND_IN_PREFIX, StandIn
from serving.fleet.state import FleetState
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica, Weights
from serving.plugins.interface import GPU_VARIABLES
from serving.replica import weights as node_weights
from serving.replica.actor import Observation
from serving.replica.sleep import Order

# Some images tell Ray not to hide the GPUs that a worker has not reserved.
_HIDE_OTHER_GPUS = {f"RAY_EXPERIMENTAL_NOSET_{name}": "0" for name in GPU_VARIABLES}
# A lambda is sent by value, so the worker that runs it need not import Sluice.
_read_gpu_variables = ray.remote(
    lambda: {name: os.environ[name] for name in GPU_VARIABLES if name in os.environ}
)
_fetch_weights = ray.remote(node_weights.fetch)


class Superseded(Exception):
    """A newer Fleet has claimed the keeper, so this one may change nothing more."""


class KeeperClient:
    """The Fleet's side of the keeper. It has the keeper hold exactly what the records name."""

    def __init__(self, app: str) -> None:
        self.refused: dict[str, str] = {}  # what the last commit could not create, by id, and why
        self._app = app
        self._held: keeper.Held = {}
        self._saved = b""
        self._runtime_env = dict(ray.get_runtime_context().runtime_env)

    async def claim(self) -> FleetState | None:
        """Take the keeper over, starting one if need be, and return what the last Fleet saved."""
        while True:
            try:
                self._keeper = await asyncio.to_thread(keeper.find_or_start, self._app)
                self._epoch, self._saved, self._held = await self._keeper.claim.remote()
                return FleetState.decode(self._saved) if self._saved else None
            except RayActorError:
                await asyncio.sleep(0.5)  # that keeper was on its way out

    async def commit(self, state: FleetState, asks: Mapping[str, StandIn]) -> None:
        """Save the records, create what they name, and release what they no longer name.

        It is one call to the keeper, so a new Fleet finds no duplicate and no leak. `asks` are the
        stand-ins, the placement groups that only show demand to Ray's autoscaler. Raises
        `RayActorError` if the keeper has died, and every engine with it.
        """
        wanted, create = self._wanted_and_missing(state, asks)
        # Stand-ins go first, or Ray would grant one the resources that a replica gives up.
        release = sorted(
            self._held.keys() - wanted, key=lambda key: not key.startswith(STAND_IN_PREFIX)
        )
        encoded = msgspec.json.encode(state)
        changed = encoded if encoded != self._saved else None
        result = await self._keeper.commit.remote(self._epoch, changed, create, release)
        if not result:
            raise Superseded
        created, self.refused = result
        self._saved = encoded
        self._held = {key: held for key, held in self._held.items() if key in wanted} | created

    def actor(self, process: EngineProcessState) -> ActorHandle[Any] | None:
        """Return the actor that runs a process, if it has one."""
        return cast(ActorHandle[Any] | None, self._held.get(process.id or ""))

    def placement_groups(self, ids: Iterable[str]) -> dict[str, PlacementGroup]:
        """Return the placement groups with these ids, leaving out those not yet created."""
        return {key: cast(PlacementGroup, self._held[key]) for key in ids if key in self._held}

    async def gpu_variables(self, placement: str, gpus: float) -> dict[str, str]:
        """Return the variables that show an engine the GPUs of a placement group that is shared.

        Ray sets them only for whoever reserves the GPUs. No sleeper does, so a task can, briefly.
        """
        group = self.placement_groups([placement])[placement]
        task = _read_gpu_variables.options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            runtime_env={"env_vars": _HIDE_OTHER_GPUS},
        )
        return await task.remote()

    async def fetch_weights(self, weights: Weights, node: str) -> str:
        """Bring a model's weights to a node. Return why that has failed, or "" if it has not."""
        try:
            task = _fetch_weights.options(
                num_cpus=0,
                label_selector={NODE_ID_LABEL: node},
                runtime_env=self._runtime_env_with(weights.runtime_env),
            )
            where = weights.revision, weights.download_dir, weights.load_format
            outcome = task.remote(weights.source, *where, weights.env)
            return await outcome
        except asyncio.CancelledError:
            ray.cancel(outcome, force=True)
            raise
        except TaskUnschedulableError:
            return ""  # the node is gone, which is no fault of the weights
        except Exception as error:  # a bad `runtimeEnv` must stop only its own rollout
            return f"{type(error).__name__}: {error}"

    def _runtime_env_with(self, role_env: Mapping[str, Any]) -> dict[str, Any]:
        """Return the app's runtime env, with a role's laid over it."""
        env_vars = self._runtime_env.get("env_vars", {}) | (role_env.get("env_vars") or {})
        return {**self._runtime_env, **role_env, "env_vars": env_vars}

    def _wanted_and_missing(
        self, state: FleetState, asks: Mapping[str, StandIn]
    ) -> tuple[set[str], dict[str, dict[str, Any]]]:
        """Return the ids of all that the keeper should hold, and a spec for each one to create."""
        wanted = set(asks)
        missing = {key: _placement_spec(asks[key].bundles) for key in asks if key not in self._held}
        for model, replica in state.all_replicas():
            placement = replica.placement
            if not placement:
                continue
            wanted.add(placement.id)
            if placement.id not in self._held:
                missing[placement.id] = _placement_spec(model.bundles(replica), placement.nodes)
            for process in replica.processes:
                if process.id and process.launch:
                    wanted.add(process.id)
                    if process.id not in self._held and process.phase == "starting":
                        missing[process.id] = self._actor_spec(model, replica, process)
        return wanted, missing

    def _actor_spec(
        self, model: ModelState, replica: RoleReplica, process: EngineProcessState
    ) -> dict[str, Any]:
        assert replica.placement
        bundle = model.bundles(replica)[process.index]
        # The runtime env is given in full, or the actor would inherit the keeper's, which is that
        # of the first deploy.
        role = model.revisions[replica.revision].roles[replica.role]
        runtime_env = self._runtime_env_with(role.runtime_env)
        if bundle.gpus:
            runtime_env["env_vars"] |= _HIDE_OTHER_GPUS
        shared = model.sleeps(replica)  # the group holds the resources, for all its sleepers
        return {
            "placement": replica.placement.id,
            "bundle": process.index,
            "num_cpus": 0 if shared else bundle.cpus,
            "num_gpus": 0 if shared else bundle.gpus,
            "runtime_env": runtime_env,
        }


@dataclass
class _Watch:
    """The task that watches one actor, and what that actor has been told so far."""

    task: asyncio.Task[None]
    adapters: Mapping[str, object]
    told_to_stop: bool = False


class ActorWatcher:
    """Tells each replica actor what its engine is to do, and collects what it reports."""

    def __init__(
        self, keeper: KeeperClient, on_news: Callable[[], None], own_address: str | None = None
    ) -> None:
        self.news: dict[str, Observation] = {}  # the latest unread report, by process id
        self._keeper = keeper
        self._on_news = on_news
        self._watches: dict[str, _Watch] = {}
        self.gateways_on_head = True  # so an engine there need listen only on loopback
        self._own_address = own_address or ray.util.get_node_ip_address()

    def update(self, state: FleetState, nodes: Mapping[str, Node]) -> None:
        """Bring the actor of each running process up to date, and stop watching the others."""
        running = set()
        for model, replica, process in state.all_processes():
            if process.id and process.running:
                running.add(process.id)
                if actor := self._keeper.actor(process):
                    self._instruct(model, replica, process, actor, nodes)
                    self._check_reachable(process)
                elif process.id in self._keeper.refused or process.phase == "ready":
                    why = self._keeper.refused.get(process.id, "it is gone")
                    self._report(process.id, Observation("failed", message=f"has no actor: {why}"))
        for key in self._watches.keys() - running:
            self._watches.pop(key).task.cancel()
        self.news = {key: seen for key, seen in self.news.items() if key in running}

    def send_orders(self, orders: Iterable[tuple[EngineProcessState, Order]]) -> None:
        """Tell engines to sleep or wake. It does no harm to repeat an order."""
        for process, order in orders:
            if actor := self._keeper.actor(process):
                ray_compat.call_by_name(actor, "take_order", *order)

    def close(self) -> None:
        """Stop watching. The actors and their engines run on."""
        for watch in self._watches.values():
            watch.task.cancel()

    @property
    def _head_host(self) -> str:
        return ray_compat.LOOPBACK if self.gateways_on_head else self._own_address

    def _check_reachable(self, process: EngineProcessState) -> None:
        """Have an engine restarted if it is on loopback, and the gateways have left the head."""
        if self._head_host == ray_compat.LOOPBACK or process.phase != "ready":
            return
        if process.id and urlsplit(process.url or "").hostname == ray_compat.LOOPBACK:
            why = "listens on loopback, which gateways on other nodes cannot reach"
            self._report(process.id, Observation("failed", message=why))

    def _instruct(
        self,
        model: ModelState,
        replica: RoleReplica,
        process: EngineProcessState,
        actor: ActorHandle[Any],
        nodes: Mapping[str, Node],
    ) -> None:
        """Tell an actor whatever it has not been told yet."""
        assert process.id and replica.placement
        adapters = _adapters_to_send(model, replica, process)
        watch = self._watches.get(process.id)
        if not watch:
            node = nodes.get(replica.placement.nodes[process.index])
            host = node.address if node and node.address != self._own_address else self._head_host
            actor.set_adapters.remote(adapters)
            start = functools.partial(self._start_engine, model, replica, process, actor, host)
            task = asyncio.create_task(self._watch(process.id, actor, start))
            watch = self._watches[process.id] = _Watch(task, adapters)
        if watch.adapters != adapters:
            watch.adapters = adapters
            actor.set_adapters.remote(adapters)
        if replica.stopping and not watch.told_to_stop:
            watch.told_to_stop = True
            actor.stop.remote()

    async def _watch(
        self, process_id: str, actor: ActorHandle[Any], start_engine: Callable[[], Awaitable[None]]
    ) -> None:
        """Start an actor's engine, and then report each change in it until the actor is lost."""
        seen = None
        while True:
            try:
                if seen is None:
                    await start_engine()
                known, seen = seen, await actor.observe.remote(seen)
                self.news[process_id] = msgspec.convert(seen, Observation)
                if seen != known:  # else the next pass is soon enough
                    self._on_news()
            except ActorUnavailableError:
                await asyncio.sleep(1)  # Ray does not know yet whether the actor has died
            except RayError as error:
                self._report(process_id, Observation("failed", message=f"lost its actor\n{error}"))
                return

    async def _start_engine(
        self,
        model: ModelState,
        replica: RoleReplica,
        process: EngineProcessState,
        actor: ActorHandle[Any],
        host: str,
    ) -> None:
        is_entry = process.index == 0
        if is_entry:
            ports = await actor.claim_ports.remote(replica.entry_ports)
            replica.entry_ports = replica.entry_ports or ports
        while replica.entry_ports is None:  # a worker meets its entry on the entry's ports
            if replica.stopping:  # the entry has failed before it had any
                return
            await asyncio.sleep(0.05)
        launch = msgspec.to_builtins(process.launch)
        gpus = model.bundles(replica)[process.index].gpus
        if gpus and model.sleeps(replica) and replica.placement and not process.pid:
            launch["env"] |= await self._keeper.gpu_variables(replica.placement.id, gpus)
        await actor.start.remote(launch, host, replica.entry_ports, is_entry)

    def _report(self, process_id: str, seen: Observation) -> None:
        self.news[process_id] = seen
        self._on_news()


def open_orders(state: FleetState) -> list[tuple[EngineProcessState, Order]]:
    """Return the orders to sleep or wake that their engines have not been seen to carry out."""
    return [
        (replica.entry, Order(replica.order, replica.should_sleep))
        for _, replica in state.all_replicas()
        if replica.order > replica.entry.order_done and replica.entry.phase == "ready"
    ]


def _adapters_to_send(
    model: ModelState, replica: RoleReplica, process: EngineProcessState
) -> Mapping[str, object]:
    """Return the argument of an actor's `set_adapters`.

    When an entry loads an adapter, each worker reads it from its own node. So the entry is told
    what they have, and waits for them.
    """
    sources = model.adapters_for(replica)
    workers = [w for w in replica.processes[1:] if not w.launch or w.launch.reads_adapters]
    if process.index or not (workers and process.launch and process.launch.reads_adapters):
        return sources
    outcomes = [worker.adapter_errors | worker.adapter_paths for worker in workers]
    return {
        name: [source, *(outcome.get(source, "") for outcome in outcomes)]
        for name, source in sources.items()
    }


def _placement_spec(bundles: Sequence[Bundle], nodes: Sequence[str] = ()) -> dict[str, Any]:
    """Describe a placement group: pinned to these nodes, or else wherever its labels allow."""
    amounts = ({"CPU": bundle.cpus, "GPU": bundle.gpus} for bundle in bundles)
    pins = [{NODE_ID_LABEL: node} for node in nodes]
    return {
        "bundles": [{name: n for name, n in bundle.items() if n} for bundle in amounts],
        "bundle_label_selector": pins or [dict(bundle.labels) for bundle in bundles],
    }
