"""One model's engines in virtual time, started and drained as the real scaler decides."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from policies.settings import suggest
from router.flow.events import Endpoint, Outlook
from serving.autoscaler import Counts, Decision, Scaler, Supply
from serving.config.model import Model
from serving.config.role import Role, stage_of
from serving.config.root import Config
from serving.engine_args import as_flags
from serving.simulated.options import Options, parser
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_engine import VirtualEngine
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.workload import SimulationError

# MERGED specs:
# MERGED The engines that a config stands for, and what in it the simulator leaves out.


_SIMULATED_KEYS = {
    *("name", "model", "replicas", "autoscaling", "roles", "endpoints"),
    *("flow_control", "objectives", "token_weights"),
}
_SIMULATED_OPTIONS = {
    *("speed", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("block_size", "num_gpu_blocks_override", "enable_prefix_caching"),
}


def choose_model(config: Config, name: str | None) -> Model:
    models = {model.name: model for model in config.models}
    if name is None and len(models) > 1:
        raise SimulationError(f"there are several models; choose with --model: {', '.join(models)}")
    if name is not None and name not in models:
        raise SimulationError(f"there is no model {name!r}; {suggest(name, models)}")
    return models[name or config.models[0].name]


def first_counts(model: Model, groups: int | None) -> Counts:
    counts = Counts.first(model)
    if groups is None:
        groups = len(set(model.endpoints)) if model.endpoints else counts.groups
    return Counts(groups, counts.roles)


def engine_of(
    model: Model, group: int, role_name: str, index: int, started_at: float
) -> tuple[Endpoint, Options]:
    role = next(role for role in model.roles if role.name == role_name)
    given = {key: value for name in role.engine_args for key, value in _read(role, name).items()}
    name = f"{model.name}-{group}-{role.name}-{index}-0"
    key, limit = f"{name}@{started_at:g}" if started_at else name, given.get("max_num_seqs")
    endpoint = Endpoint(key, name, stage_of(role.name), str(group), max_sequences=limit)
    return endpoint, Options(**given)


def left_out(model: Model) -> Iterator[str]:
    if any(role.kind != "simulated" for role in model.roles):
        yield "each engine is taken to be Llama-3.1-8B on one H100"
    keys = sorted(map(to_camel, model.model_fields_set - _SIMULATED_KEYS))
    for role in model.roles:
        keys += [f"engineArgs.{name}" for name in role.engine_args if not _read(role, name)]
    if keys:
        yield f"not simulated: {', '.join(dict.fromkeys(keys))}"


def _read(role: Role, name: str) -> dict[str, Any]:
    """One of the role's flags as an option of the step model, or nothing if it has no such."""
    flags = parser()
    flags.exit_on_error = False
    if name.replace("-", "_") not in _SIMULATED_OPTIONS:
        return {}
    try:
        return vars(flags.parse_known_args(list(as_flags({name: role.engine_args[name]})))[0])
    except argparse.ArgumentError:
        return {}  # a spelling that only vLLM knows, such as `max-model-len: auto`


REPORT_EVERY = 0.5  # as the live router does

Slot = tuple[int, str, int]  # a group, a role, and a number within it


@dataclass(frozen=True, slots=True)
class _Replica:
    endpoint: Endpoint
    engine: VirtualEngine
    ordered_at: float
    ready_at: float


class VirtualFleet:
    """Those that it starts with are ready at once. A replica is paid for from order to release."""

    def __init__(
        self,
        clock: VirtualClock,
        router: VirtualFrontEnd,
        spec: Model,
        counts: Counts,
        new_engine: Callable[[Options], VirtualEngine],
    ) -> None:
        self.decisions: list[tuple[float, Decision]] = []
        self.engines: list[VirtualEngine] = []  # all that there have been
        self._clock, self._router, self._spec = clock, router, spec
        self._counts, self._new_engine = counts, new_engine
        self._slots: dict[Slot, _Replica] = {}
        self._draining: list[_Replica] = []
        self._cold_start = self._paid = 0.0
        self._follow()

    @property
    def ready(self) -> list[VirtualEngine]:
        return [r.engine for r in self._slots.values() if r.ready_at <= self._clock.now]

    @property
    def size(self) -> int:
        return len(self._slots) + len(self._draining)

    def replica_seconds(self, until: float) -> float:
        held = (*self._slots.values(), *self._draining)
        return self._paid + sum(max(until - replica.ordered_at, 0) for replica in held)

    def autoscale(self, cold_start: float) -> None:
        self._cold_start = cold_start
        self._router.expect_replicas(Outlook(patience=self._spec.startup_timeout))
        self._report(Scaler(self._router.scaling_faults))

    def _report(self, scaler: Scaler) -> None:
        supplies = {role.name: self._supply(role.name) for role in self._spec.roles}
        traffic = self._router.take_traffic()
        self._counts, decisions = scaler.decide(self._spec, self._counts, supplies, traffic)
        if decisions:
            self.decisions += [(self._clock.now, decision) for decision in decisions]
            self._follow()
        for replica in [r for r in self._draining if not self._router.uses(r.endpoint)]:
            self._draining.remove(replica)
            self._paid += self._clock.now - replica.ordered_at
        self._clock.after(REPORT_EVERY, self._report, scaler)

    def _supply(self, role: str) -> Supply:
        now = self._clock.now
        own = [replica for slot, replica in self._slots.items() if slot[1] == role]
        starting = tuple(now - replica.ordered_at for replica in own if replica.ready_at > now)
        return Supply(len(own) - len(starting), starting, self._cold_start)

    def _follow(self) -> None:
        now, counts = self._clock.now, self._counts
        wanted = [
            (group, role, index)
            for role, count in counts.roles.items()
            for group in range(counts.groups)
            for index in range(count)
        ]
        self._draining += [self._slots.pop(slot) for slot in sorted(self._slots.keys() - wanted)]
        for slot in wanted:
            if slot not in self._slots:
                endpoint, options = engine_of(self._spec, *slot, started_at=now)
                self.engines.append(engine := self._new_engine(options))
                self._slots[slot] = _Replica(endpoint, engine, now, now + self._cold_start)
        self._publish()
        self._clock.at(now + self._cold_start, self._publish)

    def _publish(self) -> None:
        ready = (replica for replica in self._slots.values() if replica.ready_at <= self._clock.now)
        self._router.use({replica.endpoint: replica.engine for replica in ready})
