"""Hands what front ends report to the flow core, the telemetry and the usage ledger."""

import msgspec

from router.control.interface import (
    EngineBlamed,
    EngineDeclined,
    EngineFailed,
    EngineSucceeded,
    JobsSeen,
    Notice,
    PrefillAbandoned,
    RejectedEarly,
    RequestUpdate,
    Resumed,
    TransferFailed,
)
from router.control.quarantine import Quarantine, QuarantineNotice
from router.driver import CoreDriver
from router.engines.monitor import Engines
from router.flow.events import Finished, Paused
from router.jobs import JobSummary
from router.request.record import RequestRecord
from router.telemetry.explain import RecentRequests
from router.telemetry.history import History
from router.telemetry.metrics import Metrics
from router.usage.billing import UsageRow
from router.usage.ledger import UsageLedger


class LocalControl:
    """The Router's end of a gateway's `Control`: all that gateways report ends up here."""

    def __init__(
        self,
        driver: CoreDriver,
        engines: Engines,
        metrics: Metrics,
        recent: RecentRequests,
        history: History,
        usage: UsageLedger | None,
        quarantine: Quarantine,
    ) -> None:
        self.driver = driver
        self.engines = engines
        self.quarantine = quarantine
        self.jobs: list[JobSummary] = []  # as last reported
        self._metrics = metrics
        self._recent = recent
        self._history = history
        self._usage = usage

    def report(self, update: RequestUpdate, record: RequestRecord) -> None:
        if isinstance(update, Resumed):
            self._metrics.count_resume(record)
            return
        if isinstance(update, Paused):
            self._metrics.count_pause(record)
        self.driver.handle(update)

    def close(self, record: RequestRecord) -> int:
        """Free a request's room, count it, and bill it. Every request with a record ends here.

        Returns the number by which to ask whether its row `is_stored`.
        """
        billed = record.input_tokens, record.output_tokens
        self.driver.handle(Finished(record.id, billed, record.cached_tokens))
        self.quarantine.end_trial(record.id)
        spans = self.driver.take_wait_spans(record.id)
        if record.moved_on:
            return 0
        self._recent.record(record, spans)
        self._metrics.record(record, spans)
        self._history.record(record)
        # A batch's line is run again unless its result reaches the disk, and is billed only then.
        return 0 if record.batch else self.bill(record)

    def bill(self, record: RequestRecord) -> int:
        """Give a record to the ledger, and return the number of its row."""
        if not self._usage:
            return 0
        self._usage.record(UsageRow.of(record))
        return self._usage.recorded

    def is_stored(self, number: int) -> bool:
        return not self._usage or number <= self._usage.stored

    def notify(self, notice: Notice) -> None:
        if isinstance(notice, RejectedEarly):
            self._metrics.count_early_rejection(notice.request.rejection)
            self._recent.record_early_rejection(notice.request)
            return
        if isinstance(notice, JobsSeen):
            self.jobs = notice.jobs
            return
        if isinstance(notice, QuarantineNotice):
            self.quarantine.handle(notice)
            return
        engine = self.engines.get(notice.endpoint)
        if not engine:
            return
        match notice:
            case EngineSucceeded():
                engine.health.succeeded()
            case EngineFailed():
                self.engines.failed(
                    engine, notice.fingerprint, notice.tenant, notice.unreachable, notice.why
                )
            case EngineDeclined():
                self.engines.declined(engine, notice.why, notice.retry_after)
            case TransferFailed():
                self.engines.transfer_failed(engine, notice.decode, notice.request)
            case EngineBlamed():
                self.engines.blame(engine)
            case PrefillAbandoned():
                self.engines.free_prefill(engine, msgspec.json.decode(notice.kv_transfer_params))
