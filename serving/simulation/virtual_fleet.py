"""One model's simulated engines, started and drained as the real autoscaler decides."""

from collections.abc import Callable
from dataclasses import dataclass

from policies.settings import suggest
from router.flow.events import Endpoint, Outlook
from serving.autoscaler import Counts, Decision, Scaler, Supply
from serving.config.model import Model
from serving.config.role import stage_of
from serving.config.root import Config
from serving.engine_args import max_loras
from serving.simulated.options import Options
from serving.simulation.engine_options import options_for
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.workload import SimulationError

REPORT_EVERY = 0.5  # seconds between reports to the autoscaler, as in a live Router

Slot = tuple[int, str, int]  # a replica's group, its role, and its number in that role


@dataclass(frozen=True, slots=True)
class _Replica:
    """A simulated replica, with when it was ordered and when it is ready."""

    endpoint: Endpoint
    engine: VirtualEngine
    ordered_at: float
    ready_at: float


class VirtualFleet:
    """Keeps one model's replicas at the wanted counts, and tells the front end which are ready.

    The first replicas are ready at once, and later ones after a cold start. A replica is paid for
    from when it is asked for until it has drained.
    """

    def __init__(
        self,
        clock: VirtualClock,
        front_end: VirtualFrontEnd,
        model: Model,
        counts: Counts,
        new_engine: Callable[[Options, bool], VirtualEngine],
    ) -> None:
        self.decisions: list[tuple[float, Decision]] = []
        self.engines: list[VirtualEngine] = []  # including those that are gone
        self._clock = clock
        self._front_end = front_end
        self._model = model
        self._counts = counts
        self._new_engine = new_engine
        self._slots: dict[Slot, _Replica] = {}
        self._draining: list[_Replica] = []
        self._cold_start = 0.0
        self._released_seconds = 0.0  # what the replicas that are gone were held for
        self._reconcile()

    @property
    def ready(self) -> list[VirtualEngine]:
        return [r.engine for r in self._slots.values() if r.ready_at <= self._clock.now]

    @property
    def size(self) -> int:
        """How many replicas are starting, ready or draining."""
        return len(self._slots) + len(self._draining)

    def replica_seconds(self, until: float) -> float:
        """Return the sum of the time for which each replica has been held."""
        held = (*self._slots.values(), *self._draining)
        return self._released_seconds + sum(max(until - replica.ordered_at, 0) for replica in held)

    def autoscale(self, cold_start: float) -> None:
        """Let the autoscaler set the counts from now on."""
        self._cold_start = cold_start
        self._front_end.set_outlook(Outlook(patience=self._model.startup_timeout))
        self._scale(Scaler(self._front_end.scaling_faults))

    def _scale(self, scaler: Scaler) -> None:
        """Act on the autoscaler's decisions, release drained replicas, and set the next round."""
        supplies = {role.name: self._supply(role.name) for role in self._model.roles}
        traffic = self._front_end.take_traffic()
        self._counts, decisions = scaler.decide(self._model, self._counts, supplies, traffic)
        if decisions:
            self.decisions += [(self._clock.now, decision) for decision in decisions]
            self._reconcile()
        for replica in [r for r in self._draining if not self._front_end.is_busy(r.endpoint)]:
            self._draining.remove(replica)
            self._released_seconds += self._clock.now - replica.ordered_at
        self._clock.after(REPORT_EVERY, self._scale, scaler)

    def _supply(self, role: str) -> Supply:
        now = self._clock.now
        own = [replica for slot, replica in self._slots.items() if slot[1] == role]
        starting = tuple(now - replica.ordered_at for replica in own if replica.ready_at > now)
        return Supply(len(own) - len(starting), starting, self._cold_start)

    def _reconcile(self) -> None:
        """Start and drain replicas to match the counts."""
        now = self._clock.now
        counts = self._counts
        wanted = [
            (group, role, index)
            for role, count in counts.roles.items()
            for group in range(counts.groups)
            for index in range(count)
        ]
        self._draining += [self._slots.pop(slot) for slot in sorted(self._slots.keys() - wanted)]
        for slot in wanted:
            if slot not in self._slots:
                endpoint, options = _describe_replica(self._model, *slot, started_at=now)
                engine = self._new_engine(options, _has_plugin(self._model, slot[1]))
                self.engines.append(engine)
                self._slots[slot] = _Replica(endpoint, engine, now, now + self._cold_start)
        self._publish()
        self._clock.at(now + self._cold_start, self._publish)

    def _publish(self) -> None:
        ready = (replica for replica in self._slots.values() if replica.ready_at <= self._clock.now)
        self._front_end.set_ready({replica.endpoint: replica.engine for replica in ready})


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


def _has_plugin(model: Model, role_name: str) -> bool:
    role = next(role for role in model.roles if role.name == role_name)
    return role.scheduler_plugin and role.kind != "command" and not model.endpoints


def _describe_replica(
    model: Model, group: int, role_name: str, index: int, started_at: float
) -> tuple[Endpoint, Options]:
    """Return a new replica's endpoint, and the options of its engine."""
    role = next(role for role in model.roles if role.name == role_name)
    given = options_for(role)
    given["max_loras"] = max_loras(role.engine_args, len(model.adapters))
    name = f"{model.name}-{group}-{role.name}-{index}-0"
    endpoint_id = f"{name}@{started_at:g}" if started_at else name
    endpoint = Endpoint(
        endpoint_id,
        name,
        stage_of(role.name),
        str(group),
        adapters=frozenset(adapter.name for adapter in model.adapters),
        max_sequences=given.get("max_num_seqs"),
        max_adapters=None if model.endpoints else given["max_loras"],
    )
    return endpoint, Options(**given)
