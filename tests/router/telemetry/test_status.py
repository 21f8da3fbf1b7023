"""The failures of users' policies and plugins, in the status, the metrics and the log."""

from dataclasses import replace

from policies.faults import Fault
from router.telemetry.status import FAULT_LOG_INTERVAL, FAULT_WARNING_SECONDS, FaultReport
from tests.policies.unruly import name_of, unruly
from tests.router.flow.harness import Rig
from tests.router.rig import ADMIN, model, until


async def test_failures_in_the_router_and_in_the_fleet_are_named_while_traffic_flows(rig, caplog):
    await rig.start(await rig.scripted(), chat=model(**unruly("Picker", "pick", "exits")))
    table = rig.fleet.table
    in_fleet = Fault("chat", "mine:Plugin", "on_ready", 2, "KeyError", "")
    rig.fleet.table = replace(table, version=table.version + 1, faults=(in_fleet,))
    assert [(await rig.complete()).status for _ in range(3)] == [200] * 3
    await until(lambda: "SystemExit" in caplog.text and "mine:Plugin" in caplog.text)

    assert await rig.metric("plugin_failures_total", plugin=name_of("Picker"), method="pick") == 3
    assert await rig.metric("plugin_failures_total", plugin="mine:Plugin", model="chat") == 2
    assert (await rig.get("/admin/status", ADMIN)).json["warnings"] == [
        f"{name_of('Picker')} failed in pick for model chat, 3 times so far: SystemExit: 3",
        "mine:Plugin failed in on_ready for model chat, 2 times so far: KeyError",
    ]


def test_the_log_has_one_traceback_and_then_a_line_a_minute_and_the_warning_lapses(caplog):
    rig = Rig(**unruly("Picker", "pick", "raises"))
    report = FaultReport(rig.core.snapshots)
    end = 2.5 * FAULT_LOG_INTERVAL
    while rig.now < end:
        rig.finish(rig.send())
        report.log(rig.now)
        rig.wait(1)
    assert ["Traceback" in line for line in caplog.messages] == [True, False, False]
    assert "unruly.py" in caplog.messages[0] and "121 times" in caplog.messages[2]
    assert caplog.text.encode()  # though the error has a lone surrogate
    assert report.warnings(end + FAULT_WARNING_SECONDS - 2)
    assert not report.warnings(end + FAULT_WARNING_SECONDS)
