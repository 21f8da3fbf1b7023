"""How the reports of an engine's scheduler plugin reach the flow core, and which never do."""

import asyncio
import itertools

import msgspec
import pytest

from policies.token_budget import TokenBudget
from router.engine_protocol import RANK_HEADER, EngineProgress, EngineReport, Rank
from router.engines.reports import (
    GARBLED,
    MAX_FAULT_LENGTH,
    MAX_REPORT_BYTES,
    PluginStatus,
    PluginTotals,
    parse_report,
)
from router.flow.core import FlowCore
from router.flow.events import EngineReported
from tests.router.rig import backend, model, until
from tests.router.scripted import chunk, drop, hang, reply, report_line, stream

SOUND = EngineReport(0.5, 4096, 8, 1, [EngineProgress(7, 10, 3, True, 1, False)], 2, 30)
LINE = msgspec.json.encode(SOUND) + b"\n"


class SpyCore(FlowCore):
    """A core that keeps the reports that it is given."""

    def __init__(self):
        super().__init__()
        self.reports = []

    def handle(self, event, now):
        if isinstance(event, EngineReported):
            self.reports.append(event.report)
        return super().handle(event, now)


@pytest.fixture
def reports(rig):
    rig.core = SpyCore()
    return rig.core.reports


@pytest.mark.parametrize(
    ("sound", "spoilt"),
    [
        *((b"0.5", usage) for usage in (b"1.01", b"-0.1", b"NaN", b"1e999", b"null")),
        *((b"4096", capacity) for capacity in (b"-1", b"9" * 30)),
        (b":8,", b":-8,"),
        (b":1,", b":-1,"),
        (b":2,", b":-2,"),
        (b":30,", b":-30,"),
        (b"10,3", b"-10,3"),
        (b"10,3", b"10,99999999999"),
        (b"true,1", b"true,-1"),
        (b"}", b""),
    ],
)
def test_one_impossible_figure_spoils_a_report(sound, spoilt):
    assert parse_report(LINE) == SOUND
    assert parse_report(LINE.replace(sound, spoilt)) is GARBLED


def test_a_fault_becomes_one_short_printable_line():
    fault = parse_report(report_line(fault="a\n\x1b[2Jb" + "c" * 1000)).fault
    assert fault.startswith("a  [2Jb") and len(fault) == MAX_FAULT_LENGTH
    assert parse_report(report_line(fault="")).fault


def test_totals_count_only_what_is_new_and_outlast_a_restart_of_the_engine():
    totals = PluginTotals()
    plugin = PluginStatus(totals)
    for report, expected in [
        (EngineReport(preemptions=50, paced_steps=900), (0, 0)),
        (EngineReport(preemptions=52, paced_steps=910), (2, 10)),
        (None, (2, 10)),
        (GARBLED, (2, 10)),
        (EngineReport(preemptions=53, paced_steps=910), (3, 10)),
        (EngineReport(preemptions=60, paced_steps=4), (63, 14)),
    ]:
        plugin.note(report)
        assert totals == PluginTotals(*expected)


async def test_reports_reach_the_core_however_they_are_cut(rig, reports):
    engine, rest = await rig.scripted(), asyncio.Event()
    engine.reports = stream(LINE + LINE + LINE[:9], rest, LINE[9:], hang)
    await rig.start(engine)
    await until(lambda: reports == [SOUND] * 2)
    rest.set()
    await until(lambda: reports == [SOUND] * 3)


@pytest.mark.parametrize("ending", [(), (drop,)], ids=["cleanly", "dropped"])
async def test_the_core_hears_when_a_stream_ends_and_another_is_opened(rig, reports, ending):
    engine = await rig.scripted()
    engine.reports = stream(LINE, *ending)
    await rig.start(engine)
    await until(lambda: len(reports) >= 3)
    assert reports[:3] == [SOUND, None, SOUND]


@pytest.mark.parametrize(
    "bad",
    [report_line(fault="it broke"), b"\xff\n", b" " * (MAX_REPORT_BYTES + 1)],
    ids=["fault", "garbled", "huge"],
)
async def test_a_bad_report_turns_the_plugin_off_for_the_core_and_traffic_goes_on(
    rig, reports, bad
):
    engine, spoil, end = await rig.scripted(), asyncio.Event(), asyncio.Event()
    engine.reports = stream(LINE, spoil, bad, end)
    await rig.start(engine)
    await until(lambda: reports)
    engine.reports = reply(503)
    spoil.set()
    plugin = rig.router.engines.plugin(engine.name)
    await until(lambda: plugin.state == "failed")
    end.set()
    await until(lambda: engine.report_requests > 2)
    assert (await rig.complete()).status == 200
    assert (reports, plugin.state) == ([SOUND, None], "failed")
    engine.reports = stream(LINE, hang)
    await until(lambda: reports == [SOUND, None, SOUND])
    assert (plugin.state, plugin.fault) == ("on", None)


async def test_an_engine_with_no_plugin_is_seldom_asked_and_an_endpoint_never(rig):
    plain, external, starting = [await rig.scripted() for _ in range(3)]
    starting.reports = reply(503)
    await rig.start(plain, backend(external, external=True), starting)
    await until(lambda: starting.report_requests > 4)
    assert (plain.report_requests, external.report_requests) == (1, 0)


async def test_reports_that_repeat_themselves_do_not_hide_a_hang(rig):
    engine = await rig.scripted(hang)

    async def repeat(request):
        await until(lambda: engine.requests)
        rank = msgspec.json.decode(engine.requests[0].headers[RANK_HEADER], type=Rank)
        line = report_line(requests=[EngineProgress(rank.request, 2, 5, True, 0, False)])
        return await stream(*[line, lambda _: asyncio.sleep(0.005)] * 10_000)(request)

    engine.reports = repeat
    await rig.start(engine, chat=model(stall_timeout=0.2))
    await rig.begin()
    await until(lambda: rig.health(engine).lost)
    assert rig.router.engines.plugin(engine.name).state == "on"


looks = []


class Gate(TokenBudget):
    """A gate that counts the monitor's looks, at each of which it asks for the interval."""

    @property
    def metrics_interval(self):
        looks.append(None)
        return 1.0


@pytest.mark.slow
async def test_reports_stand_in_for_most_readings_of_an_engine_that_serves(rig):
    def for_ever(data):
        return stream(*[data, lambda _: asyncio.sleep(0.002)] * 100_000)

    async def metrics(request):
        read_at.append(len(looks))
        return await reply(200, b"")(request)

    read_at = []
    engine = await rig.scripted(for_ever(chunk() * 8))
    engine.reports, engine.metrics = for_ever(report_line()), metrics
    await rig.start(engine, chat=model(saturationController={"pluginRef": f"{__name__}:Gate"}))
    await rig.begin(stream=True)
    await until(lambda: any(b - a > 2 for a, b in itertools.pairwise(read_at)))
