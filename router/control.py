"""All that a front end tells the Router and asks of it, and how that goes in one process."""

from collections.abc import Iterable
from typing import Protocol

from router.engines.client import EngineClient
from router.engines.registry import Engines
from router.explain.recent import RecentRequests
from router.flow.messages import Arrival
from router.metrics.requests import Metrics
from router.record import EarlyRejection, RequestRecord
from router.scheduler import CoreDriver
from router.table import Backend
from router.ui.history import History
from router.usage.ledger import UsageLedger
from router.usage.rows import UsageRow


class Control(Protocol):
    """No call waits. The core's commands come back through `FrontEnd.deliver`."""

    def arrive(self, arrival: Arrival, record: RequestRecord) -> None: ...

    def prefilled(self, request: int) -> None: ...

    def progress(self, request: int, input_tokens: int, output_tokens: int) -> None: ...

    def requeue(self, request: int, failed_on: str) -> None: ...

    def paused(self, record: RequestRecord) -> None: ...

    def resumed(self, record: RequestRecord) -> None: ...

    def keep_running(self, request: int) -> None: ...

    def finish(self, record: RequestRecord) -> None: ...

    def turned_away(self, request: EarlyRejection) -> None: ...

    def backends(self) -> Iterable[Backend]: ...

    def engine(self, endpoint: str) -> EngineClient:
        """One that a `Dispatch` has named, or that is among the `backends`."""

    def failed(
        self, engine: EngineClient, fingerprint: int, tenant: str, unreachable: bool
    ) -> None: ...

    def blame(self, engine: EngineClient) -> None:
        """A failure that was reported is the engine's own, and not the request's."""

    def free_prefill(self, decode: EngineClient, params: object) -> None: ...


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
