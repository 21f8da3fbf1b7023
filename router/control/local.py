"""All that a front end tells the Router and asks of it, and how that goes in one process."""

from collections.abc import Iterable

from router.driver import CoreDriver
from router.engines.client import EngineClient
from router.engines.monitor import Engines
from router.flow.events import Arrival
from router.request.record import EarlyRejection, RequestRecord
from router.table import Backend
from router.telemetry.explain import RecentRequests
from router.telemetry.history import History
from router.telemetry.metrics import Metrics
from router.usage.database import UsageRow
from router.usage.ledger import UsageLedger


class LocalControl:
    """What gateways report comes through here too, so both ways have one effect."""

    def __init__(
        self,
        scheduler: CoreDriver,
        engines: Engines,
        metrics: Metrics,
        recent: RecentRequests,
        usage: UsageLedger | None,
    ) -> None:
        self._recent, self._usage = recent, usage
        self.scheduler, self.engines, self.metrics = scheduler, engines, metrics
        self.history = History(scheduler.core)
        self.prefilled = scheduler.prefilled
        self.progress = scheduler.progress
        self.requeue = scheduler.requeue
        self.keep_running = scheduler.keep_running
        self.resumed = metrics.resumed
        self.failed, self.blame = engines.failed, engines.blame
        self.free_prefill = engines.free_prefill

    def arrive(self, arrival: Arrival, record: RequestRecord) -> None:
        self.scheduler.arrive(arrival)

    def paused(self, record: RequestRecord) -> None:
        self.metrics.paused(record)
        self.scheduler.paused(record.id)

    def finish(self, record: RequestRecord) -> None:
        self.scheduler.finish(record.id, (record.input_tokens, record.output_tokens))
        self.metrics.record(record, self._recent.ended(record))
        self.history.record(record)
        if self._usage:
            self._usage.record(UsageRow.of(record))

    def turned_away(self, request: EarlyRejection) -> None:
        self.metrics.turned_away(request.refusal)
        self._recent.turned_away(request)

    def backends(self) -> Iterable[Backend]:
        return (engine.backend for engine in self.engines)

    def engine(self, endpoint: str) -> EngineClient:
        return self.engines[endpoint]
