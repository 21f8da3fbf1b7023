"""Damaged reports of a scheduler plugin, from the reader into a flow core that has a request."""

import math

import msgspec

from router.config.routing import RoutedModel
from router.engine_protocol import EngineProgress, EngineReport
from router.engines.reports import PluginStatus, PluginTotals, parse_report
from router.flow.config import FlowControl
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    Configured,
    Dispatch,
    Endpoint,
    EngineReported,
    Finished,
    ReplicasChanged,
)
from tests.fuzz.budget import draws
from tests.fuzz.mutations import garbled

LINE = msgspec.json.encode(
    EngineReport(0.5, 4096, 8, 1, [EngineProgress(1, 10, 3, True, 1, False)], 2, 30)
)
IDLE = EngineReport(kv_capacity=4096, max_sequences=8)
ARRIVAL = Arrival(1, "chat", "tenant", input_tokens=10, streamed=False)


def test_a_garbled_report_is_a_fault_or_one_that_the_core_can_take():
    core, totals = FlowCore(), PluginTotals()
    plugin = PluginStatus(totals)
    core.handle(Configured({"chat": RoutedModel(FlowControl(), {}, (), 600).pool_settings}, {}), 0)
    core.handle(ReplicasChanged("chat", [Endpoint("e", "e")]), 0)
    for now, draw in enumerate(draws(3000)):
        line = garbled(LINE, draw)
        report = parse_report(line)
        before = totals.preemptions, totals.paced_steps
        plugin.note(report)
        assert totals.preemptions >= before[0] and totals.paced_steps >= before[1], line
        if report.fault is not None:
            assert report.fault.isprintable(), line
            continue
        assert 0 <= report.kv_usage <= 1 and 0 <= report.waiting < 2**24, line
        assert Dispatch in map(type, core.handle(ARRIVAL, now)), line
        core.handle(EngineReported("chat", "e", report), now)
        assert 0 <= core.snapshots.replica("chat", "e").tokens < 2**34, line
        assert math.isfinite(core.snapshots.models(now)[0].saturation), line
        core.handle(Finished(1), now)
        core.handle(EngineReported("chat", "e", IDLE), now)
        assert not core.snapshots.replica("chat", "e").busy, line
