"""Tells the operator what users' policies and plugins have got wrong, here and in the fleet."""

import logging
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from policies.faults import Fault
from router.flow.core import FlowCore
from router.metrics.families import Labels, counter

logger = logging.getLogger("sluice")

LOG_EVERY = 60.0
WARN_FOR = 600.0


@dataclass(slots=True)
class _Seen:
    fault: Fault
    changed_at: float
    logged_at: float
    logged_count: int


class FaultReport(Collector):
    def __init__(self, core: FlowCore) -> None:
        self.in_fleet: tuple[Fault, ...] = ()
        self._core = core
        self._seen: dict[Labels, _Seen] = {}

    def log(self, now: float) -> None:
        """The first failure of a method with its traceback, and then a line a minute at most."""
        known, self._seen = self._seen, {}
        for key, fault in self._faults().items():
            if not (seen := known.get(key)):
                trace = textwrap.indent(fault.trace, "    | ")
                logger.warning("%s", f"{describe(fault)}\n{trace}".rstrip())
                seen = _Seen(fault, now, now, fault.count)
            elif fault != seen.fault:
                seen.fault, seen.changed_at = fault, now
            if fault.count != seen.logged_count and now >= seen.logged_at + LOG_EVERY:
                logger.warning("%s", describe(fault))
                seen.logged_at, seen.logged_count = now, fault.count
            self._seen[key] = seen

    def warnings(self, now: float) -> list[str]:
        self.log(now)
        return [describe(s.fault) for s in self._seen.values() if now < s.changed_at + WARN_FOR]

    def collect(self) -> Iterator[Metric]:
        counts = {key: fault.count for key, fault in self._faults().items()}
        meaning = "Times that a user's policy or plugin raised, or gave an answer of no use."
        yield counter("sluice_plugin_failures", meaning, ("model", "plugin", "method"), counts)

    def _faults(self) -> dict[Labels, Fault]:
        here = (fault for model in self._core.models.values() for fault in model.faults)
        return {(f.model, f.policy, f.method): f for f in (*here, *self.in_fleet)}


def describe(fault: Fault) -> str:
    times = f", {fault.count:,} times so far" if fault.count > 1 else ""
    return f"{fault.policy} failed in {fault.method} for model {fault.model}{times}: {fault.error}"
