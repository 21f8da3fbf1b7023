"""One model's engines in virtual time, started and drained as the real scaler decides."""

from collections.abc import Callable
from dataclasses import dataclass

from router.flow.messages import Endpoint, Outlook
from serving.autoscaling.counts import Counts
from serving.autoscaling.decisions import Decision
from serving.autoscaling.loads import Supply
from serving.autoscaling.scaler import Scaler
from serving.config.model import Model
from serving.simulated.options import Options
from serving.simulation.clock import VirtualClock
from serving.simulation.engine import VirtualEngine
from serving.simulation.router import VirtualFrontEnd
from serving.simulation.specs import engine_of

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
        self._report(Scaler(self._router.faults))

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
