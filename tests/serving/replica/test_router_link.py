"""The middleware and the report socket, on a real uvicorn, with stand-ins for vLLM's parts."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
import uvicorn
from fastapi import FastAPI

from router.engine_protocol import RANK_HEADER, REPORTS_PATH, EngineProgress, EngineReport
from serving.replica.report_socket import SOCKET_VARIABLE, ReportSocket
from serving.replica.router_link import RouterLink
from tests.router.rig import until


@pytest.fixture
def path(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # `tmp_path` can be too long for a socket
        monkeypatch.setenv(SOCKET_VARIABLE, f"{folder}/reports")
        yield f"{folder}/reports"


@pytest.fixture
def reports(path):
    reports = ReportSocket.from_environment()
    reports.publish(EngineReport(waiting=1))
    return reports


@asynccontextmanager
async def serving(has_hook=True):
    """Run an API server, and give a session to it and a function that stops it."""
    hook = {"assign_request_id": staticmethod(lambda request: None)} if has_hook else {}
    processor = type("InputProcessor", (), hook)
    app = FastAPI()
    app.add_middleware(RouterLink, input_processor=processor)

    @app.post("/generate")
    async def generate():
        request = SimpleNamespace(trace_headers={"traceparent": "kept", RANK_HEADER: "forged"})
        processor().assign_request_id(request)
        return request.trace_headers

    server = app.state.server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))

        async def stop():
            server.should_exit = True
            await asyncio.wait_for(task, 10)

        await until(lambda: server.started)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            yield client, stop
        await stop()


async def next_report(response):
    line = await asyncio.wait_for(response.content.readline(), 10)
    return msgspec.json.decode(line, type=EngineReport)


async def test_only_a_requests_own_header_ranks_it():
    async with serving() as (client, _):
        for headers, rank in [({RANK_HEADER: "[7]"}, "[7]"), ({}, "")]:  # on one connection
            response = await client.post("/generate", headers=headers)
            assert await response.json() == {"traceparent": "kept", RANK_HEADER: rank}


async def test_each_reader_gets_the_latest_report_at_once_and_then_new_ones(reports):
    async with serving() as (client, _):
        readers = [await client.get(REPORTS_PATH) for _ in range(2)]
        assert [(await next_report(reader)).waiting for reader in readers] == [1, 1]
        reports.publish(EngineReport(waiting=2))
        assert [(await next_report(reader)).waiting for reader in readers] == [2, 2]


def test_a_reader_that_stalls_holds_up_nobody_and_then_gets_whole_lines(reports, path):
    many = [EngineProgress(index, 1, 1, True, 0, False) for index in range(20_000)]
    with socket.socket(socket.AF_UNIX) as reader:
        reader.settimeout(10)
        reader.connect(path)
        lines = reader.makefile("rb")
        lines.readline()
        for waiting in range(20):  # each is more than the socket's buffer holds
            reports.publish(EngineReport(waiting=waiting, requests=many))
        seen = []
        while 19 not in seen:
            seen.append(msgspec.json.decode(lines.readline(), type=EngineReport).waiting)
    assert len(seen) <= 2


async def test_an_open_stream_does_not_keep_the_server_from_stopping(reports):
    async with serving() as (client, stop):
        reader = await client.get(REPORTS_PATH)
        await next_report(reader)
        await stop()
        assert await reader.read() == b""


async def test_there_is_no_stream_from_a_scheduler_that_does_not_listen(path):
    async with serving() as (client, _):
        assert (await client.get(REPORTS_PATH)).status == 404


async def test_a_vllm_without_the_hook_is_reported_as_a_fault(reports):
    async with serving(has_hook=False) as (client, _):
        report = await next_report(await client.get(REPORTS_PATH))
        assert "assign_request_id" in report.fault
