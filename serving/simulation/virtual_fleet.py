"""Simulated engines on simulated nodes, run by the real planner and autoscaler.

It does for virtual time what `serving.fleet` does for Ray: it tells the planner what has happened,
applies the actions, and tells the front end which replicas are ready.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from policies.settings import suggest
from router.flow.events import Endpoint
from serving.autoscaler import Counts, Decision, Scaler
from serving.config.model import Model, NetworkTopology
from serving.config.role import Bundle, Role, stage_of
from serving.config.root import Config
from serving.engine_args import max_loras
from serving.plan import actions
from serving.plan.outlook import outlook_of
from serving.plan.planner import plan, plan_turns
from serving.plan.records import (
    EngineProcessState,
    Footprint,
    ModelState,
    Node,
    Revision,
    RoleReplica,
)
from serving.plan.scaling import take_traffic
from serving.simulated.options import Options
from serving.simulation.engine_options import options_for
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.workload import SimulationError

REPORT_EVERY = 0.5  # seconds between reports to the autoscaler, as in a live Router
# To save time, an idle model on a pool reports only this often, and a fleet at rest plans so too.
REPORTS_PER_IDLE_ROUND = 10
ORDER_DELAY = 0.1  # for an order to sleep or wake to reach an engine, and its answer the Router
VERDICT_WAIT = 12.0  # until Ray's autoscaler is known to add no node
EPOCH = 1e6  # the planner's time as a run begins, so that its 0 is long ago

GPUS_PER_NODE = 8
# Of 256 GiB for each GPU, as on AWS's p5, Ray leaves 70% to its tasks.
RAM_PER_GPU = 0.7 * 256 * 2**30
# vLLM has been reported to leave 1.2 GiB on a GPU. The weights are Llama-3.1-8B's.
FOOTPRINT = Footprint(gpu=1.2 / 80, host=16.06e9)


class _SimulatedRevision(Revision):
    """A revision whose engines need only GPUs: one each, unless the config gives a number."""

    @cached_property
    def bundles(self) -> dict[str, tuple[Bundle, ...]]:
        gpus = {name: sum(b.gpus for b in role.bundles("gpu")) for name, role in self.roles.items()}
        return {name: (Bundle(0, 0 if self.spec.endpoints else gpus[name] or 1),) for name in gpus}


class _Role(NamedTuple):
    """How a role's engines are simulated."""

    options: Options
    has_plugin: bool
    max_sequences: int | None  # only if the config gives it, as the Router knows no other

    @classmethod
    def of(cls, model: Model, role: Role) -> Self:
        given = options_for(role)
        given["max_loras"] = max_loras(role.engine_args, len(model.adapters))
        has_plugin = role.scheduler_plugin and role.kind != "command" and not model.endpoints
        return cls(Options(**given), has_plugin, given.get("max_num_seqs"))


class _Busy:
    """The ids of the engines that may have a request running."""

    def __init__(self, is_busy: Callable[[object], bool]) -> None:
        self._is_busy = is_busy

    def __contains__(self, key: object) -> bool:
        return self._is_busy(key)


class VirtualFleet:
    """Runs some models on a pool of `gpus`, or with no pool on as many as they want.

    The first replicas are ready at once, and later ones after a cold start. `groups` fixes each
    model's number of groups, in place of any autoscaling.
    """

    def __init__(
        self,
        clock: VirtualClock,
        front_end: VirtualFrontEnd,
        specs: Sequence[Model],
        new_engine: Callable[[Options, bool], VirtualEngine],
        *,
        gpus: int | None,
        groups: int | None,
        cold_start: float,
    ) -> None:
        self.decisions: list[tuple[float, Decision]] = []
        self.engines: list[VirtualEngine] = []  # one for each time that a replica began to serve
        self.models = [_first_state(spec, groups, gpus is not None) for spec in specs]
        self.size = 0  # how many replicas are placed. Sleepers that share GPUs count as one
        self.wakes = self.cold_starts = 0
        self._clock = clock
        self._front_end = front_end
        self._new_engine = new_engine
        self._cold_start = cold_start
        self._roles = {(s.name, role.name): _Role.of(s, role) for s in specs for role in s.roles}
        self._nodes = _nodes(gpus, self.models)
        self._scalers = {
            spec.name: Scaler(front_end.scaling_faults[spec.name])
            for spec in specs
            if spec.autoscaled and groups is None
        }
        # Each engine's model and latest endpoint, by the id of its process.
        self._endpoints: dict[object, tuple[str, Endpoint]] = {}
        self._serving: dict[str, dict[Endpoint, VirtualEngine]] = {s.name: {} for s in specs}
        self._busy = _Busy(self._is_busy)
        self._waiting_since: dict[str, float] = {}  # of replicas that have asked for a node
        self._sizes: list[tuple[float, int]] = []  # each change of `size`, with its time
        self._begun = False
        self._plan()
        self._begun = True
        for model in self.models:
            model.cold_starts.clear()
            model.swap_seconds.clear()
            model.handover_counts.clear()
            self._publish(model)
        if self._scalers:
            self._report(0)

    @property
    def autoscaled(self) -> bool:
        return bool(self._scalers)

    @property
    def ready(self) -> list[VirtualEngine]:
        return [engine for own in self._serving.values() for engine in own.values()]

    def replica_seconds(self, until: float) -> float:
        """Return the sum of the time for which each replica, or share, has been held."""
        ends = [time for time, _ in self._sizes[1:]] + [math.inf]
        spans = zip(self._sizes, ends, strict=False)
        return sum(size * max(min(end, until) - start, 0) for (start, size), end in spans)

    @property
    def _now(self) -> float:
        return EPOCH + self._clock.now

    def _report(self, number: int) -> None:
        """Give the autoscalers their traffic, plan if that could change anything, and repeat."""
        whole_round = number % REPORTS_PER_IDLE_ROUND == 0
        needs_plan = whole_round
        needs_turns = False
        for model in self.models:
            scaler = self._scalers.get(model.name)
            if scaler and (
                whole_round or len(self.models) == 1 or self._front_end.has_traffic(model.name)
            ):
                traffic = self._front_end.take_traffic(model.name)
                decisions = take_traffic(model, scaler, traffic, self._now, self._cold_start)
                self.decisions += [(self._clock.now, decision) for decision in decisions]
                needs_plan |= bool(decisions) or any(r.leaving for r in model.role_replicas)
                needs_turns |= model.spec.sleep and _may_need_a_turn(model)
        if needs_plan:
            self._give_verdicts()
            self._plan()
        elif needs_turns:
            self._take_turns()
        self._clock.after(REPORT_EVERY, self._report, number + 1)

    def _give_verdicts(self) -> None:
        """Tell the planner, in time, that a pool never grows."""
        now = self._now
        for model in self.models:
            for replica in filter(model.asks_for_node, model.role_replicas):
                if now - self._waiting_since.setdefault(replica.id, now) >= VERDICT_WAIT:
                    actions.Verdict(model, replica, no_node_coming=True).apply(now)

    def _plan(self) -> None:
        while step := plan(self.models, self._nodes, self._busy, self._now):
            self._apply(step)
        placements = (r.placement for model in self.models for r in model.role_replicas)
        size = len({placement.id for placement in placements if placement})
        if size != self.size:
            self.size = size
            self._sizes.append((self._clock.now, size))
        for model in self.models:
            if model.name in self._scalers:
                self._front_end.set_outlook(model.name, outlook_of(model))

    def _take_turns(self) -> None:
        while step := plan_turns(self.models, self._nodes, self._busy, self._now):
            self._apply(step)

    def _apply(self, step: Collection[actions.Action]) -> None:
        """Apply one pass's actions, and do what Ray and the engines would do about them."""
        for action in step:
            action.apply(self._now)
        for action in step:
            match action:
                case actions.Place(replica=replica) if replica.placement:
                    replica.placement.granted = True
                case actions.Start(model=model, replica=replica):
                    self.cold_starts += self._begun
                    self._after(self._cold_start, self._come_up, model, replica, replica.entry)
                case actions.Sleep(model=model, replica=replica):
                    seconds = self._roles[model.name, replica.role].options.sleep_seconds
                    self._after(seconds + ORDER_DELAY, self._obey, replica.entry, replica.order)
                case actions.Wake(model=model, replica=replica):
                    self.wakes += self._begun
                    seconds = self._roles[model.name, replica.role].options.wake_seconds
                    self._after(seconds + ORDER_DELAY, self._obey, replica.entry, replica.order)
                case actions.Stop(replica=replica):
                    replica.entry.phase = "stopped"
        if self._begun:
            for model in {action.model.name: action.model for action in step}.values():
                self._publish(model)

    def _after(self, delay: float, happen: Callable[..., None], *arguments: object) -> None:
        """Have something happen later, or at once while the first replicas are being made."""
        if self._begun:
            self._clock.after(delay, happen, *arguments)
        else:
            happen(*arguments)

    def _come_up(self, model: ModelState, replica: RoleReplica, entry: EngineProcessState) -> None:
        if entry.phase == "starting":
            actions.Ready(model, replica, 0).apply(self._now)
            if self._begun:
                self._publish(model)
                self._plan()

    def _obey(self, entry: EngineProcessState, order: int) -> None:
        entry.order_done = order
        if self._begun:
            self._take_turns()

    def _publish(self, model: ModelState) -> None:
        """Tell the front end which of a model's replicas serve. One that wakes has a cold cache."""
        before = self._serving[model.name]
        serving = {}
        for replica in model.role_replicas:
            if replica.serving:
                known = self._endpoints.get(replica.entry.id)
                if known and known[1] in before:
                    serving[known[1]] = before[known[1]]
                    continue
                role = self._roles[model.name, replica.role]
                endpoint = _endpoint(model, replica, role, self._clock.now)
                self._endpoints[replica.entry.id] = model.name, endpoint
                serving[endpoint] = self._new_engine(role.options, role.has_plugin)
                self.engines.append(serving[endpoint])
        if serving.keys() != before.keys():
            self._serving[model.name] = serving
            self._front_end.set_ready(model.name, serving)

    def _is_busy(self, process_id: object) -> bool:
        known = self._endpoints.get(process_id)
        return known is not None and self._front_end.is_busy(*known)


def choose_model(config: Config, name: str | None) -> Model:
    """Return the model to simulate: the one named, or else the config's only one."""
    models = {model.name: model for model in config.models}
    if name is None and len(models) > 1:
        raise SimulationError(f"there are several models; choose with --model: {', '.join(models)}")
    if name is not None and name not in models:
        raise SimulationError(f"there is no model {name!r}; {suggest(name, models)}")
    return models[name or config.models[0].name]


def first_counts(model: Model, groups: int | None) -> Counts:
    """Return the replica counts that a run begins with. `groups` overrides the config's."""
    counts = Counts.first(model)
    if groups is None:
        groups = len(set(model.endpoints)) if model.endpoints else counts.groups
    return Counts(groups, counts.roles)


def _first_state(spec: Model, groups: int | None, on_pool: bool) -> ModelState:
    """Return a model's records as a run begins, less the keys that have no meaning in it."""
    sleeps = spec.sleep and on_pool
    changes = {"network_topology": NetworkTopology(), "sleep": sleeps}
    plain = spec if spec.endpoints else spec.model_copy(update=changes)
    model = ModelState.of(spec.name, _SimulatedRevision.of(plain, "gpu"))
    if groups is not None or spec.endpoints:
        model.scaled = first_counts(spec, groups)
    if sleeps:
        gpus = model.revisions[model.target].bundles[spec.roles[0].name][0].gpus
        model.footprint = Footprint(FOOTPRINT.gpu, FOOTPRINT.host * gpus)
    return model


def _nodes(gpus: int | None, models: Collection[ModelState]) -> dict[str, Node]:
    """Return a pool's nodes, each large enough for any engine, or one node without a limit."""
    if gpus is None:
        return {"n": Node("n", "", 0, 1e9, 0, 1e9, {})}
    shapes = (shape for m in models for shape in m.revisions[m.target].bundles.values())
    most = max(GPUS_PER_NODE, *(math.ceil(shape[0].gpus) for shape in shapes))
    sizes = {f"n{first}": min(most, gpus - first) for first in range(0, gpus, most)}
    return {
        name: Node(name, "", 0, size, 0, size, {}, memory=size * RAM_PER_GPU)
        for name, size in sizes.items()
    }


def _may_need_a_turn(model: ModelState) -> bool:
    """Return whether a sleeping model's latest report could begin or advance a swap."""
    turns = [replica.turn for replica in model.role_replicas]
    short = turns.count("awake") < max(model.usage.needed.values(), default=0)
    return bool(model.usage.queued) or "draining" in turns or (short and model.in_use)


def _endpoint(model: ModelState, replica: RoleReplica, role: _Role, now: float) -> Endpoint:
    spec = model.spec
    name = model.name_of(replica, replica.entry)
    return Endpoint(
        f"{name}@{now:.10g}" if now else name,
        name,
        stage_of(replica.role),
        str(replica.group_index),
        adapters=frozenset(adapter.name for adapter in spec.adapters),
        max_sequences=role.max_sequences,
        max_adapters=None if spec.endpoints else role.options.max_loras,
    )
