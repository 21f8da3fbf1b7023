"""Checks the reports of an engine's scheduler plugin, and keeps what operators see of them."""

import enum
from dataclasses import dataclass

import msgspec

from router.engine_protocol import EngineReport
from router.engines.readings import KV_CAPACITIES, MAX_WAITING

MAX_REPORT_BYTES = 2**20  # enough for 20,000 requests
MAX_FAULT_LENGTH = 300
MAX_TOTAL = 2**53  # so that a metric holds it exactly
MAX_REQUEST_TOKENS = 2**32

GARBLED = EngineReport(fault="its report is garbled or impossible")

_decode = msgspec.json.Decoder(EngineReport).decode


def parse_report(line: bytes) -> EngineReport:
    """Return the report in a line. One that is garbled or impossible is turned into a fault."""
    try:
        report = _decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return GARBLED
    if report.fault is not None:
        return EngineReport(fault=_one_line(report.fault) or "it gave no reason")
    return report if _is_possible(report) else GARBLED


def _is_possible(report: EngineReport) -> bool:
    return (
        0 <= report.kv_usage <= 1
        and 0 <= report.kv_capacity < KV_CAPACITIES.stop
        and 0 <= report.max_sequences <= MAX_WAITING
        and 0 <= report.waiting <= MAX_WAITING
        and 0 <= report.preemptions < MAX_TOTAL
        and 0 <= report.paced_steps < MAX_TOTAL
        and 0 <= report.offload_tokens < MAX_TOTAL
        and all(0 <= share <= 1 for share in (report.evicted or {}).values())
        and all(
            0 <= progress.input_tokens < MAX_REQUEST_TOKENS
            and 0 <= progress.output_tokens < MAX_REQUEST_TOKENS
            and 0 <= progress.preemptions < MAX_TOTAL
            for progress in report.requests
        )
    )


def _one_line(text: str) -> str:
    """Return the start of a text, fit for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:MAX_FAULT_LENGTH]).strip()


class PluginState(enum.StrEnum):
    """Whether an engine runs the scheduler plugin."""

    ON = "on"
    OFF = "off"  # it gives no reports
    FAILED = "failed"


@dataclass(slots=True)
class PluginTotals:
    """What the plugins in one model's engines have done while this Router has watched them."""

    preemptions: int = 0
    paced_steps: int = 0


class PluginStatus:
    """Whether one engine's scheduler plugin works, going by its reports."""

    def __init__(self, totals: PluginTotals) -> None:
        self.state = PluginState.OFF
        self.fault: str | None = None  # while it has failed
        self._totals = totals
        self._counted: EngineReport | None = None  # the last sound report

    def note(self, report: EngineReport | None) -> None:
        """Take in a report. None means that the engine gives none."""
        self.fault = report.fault if report else None
        if not report:
            self.state = PluginState.OFF
        elif report.fault:
            self.state = PluginState.FAILED
        else:
            self.state = PluginState.ON
            self._count(report)

    def _count(self, report: EngineReport) -> None:
        """Add what is new to the totals. An earlier Router counted what the first report holds."""
        last = self._counted or report
        if report.preemptions < last.preemptions or report.paced_steps < last.paced_steps:
            last = EngineReport()  # the engine has restarted
        self._totals.preemptions += report.preemptions - last.preemptions
        self._totals.paced_steps += report.paced_steps - last.paced_steps
        self._counted = report
