"""The relay benchmark is too slow to run here, so this checks the parts that it rests on."""

import asyncio
import json
import math
import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.relay import engine
from benchmarks.relay.answers import DONE, Pacer, decode_request
from benchmarks.relay.compare import Run
from benchmarks.relay.load import LARGE, Exchange, send
from benchmarks.relay.meter import Meter, Usage
from benchmarks.relay.report import Report, median_and_range
from benchmarks.relay.rows import (
    ClosedLoop,
    PacedStreams,
    Result,
    SystemUnderTest,
    gaps_within,
    percentile,
)
from router.engines.readings import parse_metrics
from router.request.body import Body, Route
from router.request.resumable import is_resumable

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's CPU clocks")


@pytest.fixture
async def port():
    server = await engine.listen(0)
    yield server.sockets[0].getsockname()[1]
    server.close()


class Events(list):
    """A sink that collects an answer's events."""

    send = list.append
    __hash__ = object.__hash__

    def end(self):
        pass


def chunks(**fields):
    """Return the parsed events of the paced engine's one-token answer to a request."""
    body = {"model": "m", "messages": [{"content": "x" * 384}], "user": "0", "max_tokens": 1}
    Pacer().start(decode_request(json.dumps(body | fields)), events := Events())
    assert events.pop() == DONE
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def test_the_engine_gives_ids_and_running_usage_only_when_asked():
    role, token = chunks()
    assert role["prompt_token_ids"] is token["choices"][0]["token_ids"] is None
    assert "usage" not in role | token

    options = {"include_usage": True, "continuous_usage_stats": True}
    role, token, total = chunks(stream_options=options, return_token_ids=True)
    assert len(role["prompt_token_ids"]) == role["usage"]["prompt_tokens"] == 100
    assert len(token["choices"][0]["token_ids"]) == token["usage"]["completion_tokens"] == 1
    assert (total["choices"], total["usage"]["total_tokens"]) == ([], 101)


async def test_the_router_can_read_the_engines_metrics_which_are_as_long_as_vllms(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /metrics HTTP/1.1\r\n\r\n")
    length = int((await reader.readuntil(b"\r\n\r\n")).split()[-1])
    reading, _ = parse_metrics(await reader.readexactly(length), 0)
    writer.close()
    assert 90_000 < length < 110_000
    assert reading.waiting == 0 < reading.kv_capacity


def test_the_load_takes_the_routers_costliest_path_with_prompts_that_differ():
    first, second = (
        Body(Route.CHAT, b"".join(Exchange(prompt_bytes=LARGE).request()).split(b"\r\n\r\n")[1])
        for _ in range(2)
    )
    assert is_resumable(first)
    assert first.size == pytest.approx(LARGE, rel=0.001)
    assert not set(first.prompt.prefix_hashes()) & set(second.prompt.prefix_hashes())


@pytest.mark.parametrize("until_stopped", [False, True])
async def test_any_lost_repeated_or_swapped_event_is_a_fault(port, until_stopped):
    exchange = await send(port, Exchange(4, until_stopped=until_stopped))
    assert exchange.fault() is None
    role, *events = [event + b"\n\n" for event in b"".join(exchange.parts).split(b"\n\n")[:-1]]
    spoilt = [events[:n] + events[n + 1 :] for n in range(5)]
    spoilt += [events[: n + 1] + events[n:] for n in range(4)]
    spoilt += [[events[1], events[0], *events[2:]]]
    for parts in spoilt:
        exchange.parts = [role, *parts]
        assert exchange.fault() == "not whole"


async def test_a_rejection_and_a_cut_stream_are_faults(port):
    assert (await send(port, Exchange(pace='"'))).fault() == "status 400"
    assert Exchange(status=200).fault() == "unfinished"


def test_a_token_has_come_when_its_event_is_complete():
    event = b'data: {"content":" w1"}\n\n'
    parts = [b'data: {"content":""}\n\n', event[:-1], event[-1:] + event + event[:9], event[9:]]
    assert Exchange(times=[1, 2, 3, 4], parts=parts).token_times() == [3, 3, 4]


@linux_only
@pytest.mark.parametrize(
    ("load", "figure"),
    [
        (PacedStreams(3, 1, 0.2), "cpu_a_token"),
        (PacedStreams(3, 1, 0, 0, math.inf), "last_first_token"),
        (ClosedLoop(3, 0.05, LARGE), "cpu_a_request"),
    ],
)
async def test_a_load_gives_its_figures_and_no_fault(port, load, figure):
    result = await load.run(SystemUnderTest(port, Meter(psutil.Process()), patience=60))
    assert result.faults == {}
    assert result.figures[figure] > 0 < result.figures["ttft_p50"]


@linux_only
@pytest.mark.parametrize("load", [PacedStreams(3, 1, 0), ClosedLoop(3, 0)])
async def test_a_system_that_never_answers_fails_in_bounded_time_and_gets_no_cpu_figure(load):
    silent = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)
    system = SystemUnderTest(
        silent.sockets[0].getsockname()[1], Meter(psutil.Process()), patience=0.05
    )
    result = await load.run(system)
    silent.close()
    assert result.faults == {"unfinished": 3}
    assert not any("cpu" in name for name in result.figures)


@linux_only
def test_the_meter_counts_a_childs_cpu():
    burn = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", burn], **pipes) as child:
        child.stdout.readline()
        meter = Meter(psutil.Process(os.getpid()))
        own = time.process_time()
        total = sum(meter.read().cpu.values())
        child.communicate(b"\n")
    assert total >= own + 0.2


def test_idle_cpu_is_taken_off_each_process_for_as_long_as_the_load_ran():
    used = Usage(12, {"a": 5.0, "b": 3.0}) - Usage(10, {"a": 2.0, "b": 2.0})
    assert used.cores == 2
    assert used.above(Usage(4, {"a": 1.0})).cpu == {"a": 2.5, "b": 1.0}


def test_only_rays_housekeeping_is_left_out():
    on_the_path = ["haproxy", "HAProxyManager", "ProxyActor", "raylet", "ServeReplica:a:Router"]
    used = Usage(1, dict.fromkeys([*on_the_path, "gcs_server", "ray-dashboard-JobHead-0"], 1.0))
    assert list(used.without_housekeeping().cpu) == on_the_path


def test_percentiles_gaps_and_ranges_are_computed_exactly():
    assert [percentile(range(200, 0, -1), share) for share in (0.5, 0.99)] == [100, 198]
    assert gaps_within([[0, 1, 3, 9], [2, 5]], 1, 5) == [2, 3]
    assert [median_and_range([]), median_and_range([1.5]), median_and_range([90, 1200, 2090])] == [
        "",
        "1.50",
        "1,200 ±1,000",
    ]


def test_the_report_takes_off_the_engines_part_and_names_every_miss():
    def run(system, row, faults=(), **figures):
        return Run(0, system, row, Result(figures, dict(faults)))

    costs = {"direct": 1, "sluice": 2, "vllm-router": 1, "ray-llm-fastest": 5}
    runs = [run(system, "tokens-32", cpu_a_token=cost) for system, cost in costs.items()]
    text = Report(runs).markdown()
    assert "| CPU a token, tokens-32 | 1x ray-llm-fastest | 0.50x |" in text
    assert "| CPU a token, tokens-32 | 1.5x vllm-router | 2.00x (missed) |" in text

    text = Report([*runs, run("sluice", "tokens-32", {"unfinished": 7})]).markdown()
    assert "0.50x (missed)" in text
    assert "| sluice, tokens-32 | 7 unfinished |" in text
