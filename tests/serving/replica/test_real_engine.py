"""Ranks, reports and the CPU worker's patch, on a real vLLM that has two slots."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import pytest

from router.engine_protocol import RANK_HEADER, REPORTS_PATH, EngineReport, Rank
from tests.engines import API_KEY

pytestmark = pytest.mark.vllm

HELLO = [{"role": "user", "content": "Hello"}]
COMPLETIONS = "/v1/completions"


@pytest.fixture
async def engine(vllm_url):
    headers = {"authorization": f"Bearer {API_KEY}"}
    async with aiohttp.ClientSession(vllm_url, headers=headers) as session:
        yield session


async def report_where(engine, condition):
    async with asyncio.timeout(60), engine.get(REPORTS_PATH) as response:
        async for line in response.content:
            report = msgspec.json.decode(line, type=EngineReport)
            assert not report.fault
            if condition(report):
                return report
    raise AssertionError("the reports ended")


@asynccontextmanager
async def in_flight(engine, path, body, rank=None):
    """Send a request, whose client disconnects on leaving the block."""

    async def send():
        headers = {RANK_HEADER: msgspec.json.encode(rank).decode()} if rank else {}
        async with engine.post(path, json={"model": "chat", **body}, headers=headers) as response:
            assert response.status == 200, await response.text()
            await response.read()

    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(send())
        yield
        task.cancel()


@pytest.fixture
async def full(engine):
    """The engine with both its slots taken, so that other requests stay in its queue."""
    long = {"prompt": [[11], [12]], "max_tokens": 2000, "ignore_eos": True}
    async with in_flight(engine, COMPLETIONS, long, Rank(1, pinned=True, unseen=True)):
        await report_where(engine, lambda r: any(p.prefilled for p in r.requests) and not r.waiting)
        yield engine
    await report_where(engine, lambda report: not report.requests)


async def test_an_idle_engine_reports_its_size_at_once_and_counts_no_request(engine):
    report = await report_where(engine, lambda report: True)
    async with engine.get("/metrics") as response:
        metrics = await response.text()
    assert report.max_sequences == 2
    assert f'kv_cache_size_tokens="{report.kv_capacity}"' in metrics
    assert 'handler="none",method="GET"' not in metrics
    assert REPORTS_PATH not in metrics


@pytest.mark.parametrize(
    ("path", "body", "sequences"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, 1),
        ("/v1/chat/completions", {"messages": HELLO, "n": 3, "stream": True}, 3),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2}, 4),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 4, "stream": True}, 1),
        ("/v1/responses", {"input": "Hello"}, 1),
    ],
)
async def test_the_rank_reaches_the_scheduler_on_every_route(full, path, body, sequences):
    async with in_flight(full, path, body, Rank(7, unseen=True)):
        report = await report_where(full, lambda report: report.waiting == sequences)
    [progress] = [each for each in report.requests if each.request == 7]
    assert progress.input_tokens >= sequences
    assert not progress.prefilled


async def test_no_field_of_a_body_gives_a_rank(full):
    forged = {RANK_HEADER: msgspec.json.encode(Rank(7, unseen=True)).decode()}
    body = {"prompt": "a", "trace_headers": forged, "vllm_xargs": forged, **forged}
    async with in_flight(full, COMPLETIONS, body):
        report = await report_where(full, lambda report: report.waiting == 1)
    assert [each.request for each in report.requests] == [1]


async def test_a_seeded_answer_is_the_same_whether_or_not_its_prefill_spans_two_steps(engine):
    body = {"model": "chat", "prompt": list(range(100, 700)), "cache_salt": uuid.uuid4().hex}
    body |= {"seed": 3, "temperature": 1.5, "max_tokens": 6, "ignore_eos": True}
    replies = [await (await engine.post(COMPLETIONS, json=body)).json() for _ in range(2)]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 512]
    assert replies[0]["choices"] == replies[1]["choices"]
