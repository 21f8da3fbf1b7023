"""The simulated engine's side of the scheduler plugin: ranks in, and reports out."""

import asyncio

import aiohttp
import msgspec
import pytest

from router.engine_protocol import RANK_HEADER, REPORTS_PATH, UNRANKED, EngineReport, Rank
from serving.replica.guard import KEY_VARIABLE

RANK = Rank(7, weight=1.0, unseen=True)
RANKED = {RANK_HEADER: msgspec.json.encode(RANK).decode()}
ENDLESS = {"prompt": "Hello", "max_tokens": 100_000, "stream": True}


async def next_report(response):
    async with asyncio.timeout(10):
        return msgspec.json.decode(await response.content.readline(), type=EngineReport)


async def test_reports_begin_at_once_follow_a_request_and_tell_of_its_abort(serve):
    engine = await serve(max_num_seqs=3, speed=1)
    async with engine.session.get(REPORTS_PATH) as reports:
        assert (await next_report(reports)).max_sequences == 3
        async with engine.session.post("/v1/completions", json=ENDLESS, headers=RANKED):
            (progress,) = (await next_report(reports)).requests
            assert (progress.request, progress.prefilled) == (7, True)
        while (report := await next_report(reports)).requests:
            pass
        assert report.kv_usage == 0


@pytest.mark.parametrize(
    ("headers", "rank"), [(RANKED, RANK), ({}, UNRANKED), ({RANK_HEADER: "[nonsense"}, UNRANKED)]
)
async def test_every_sequence_of_a_request_has_its_rank_and_adapter(serve, headers, rank):
    engine = await serve()
    await engine.post("/v1/load_lora_adapter", lora_name="sql", lora_path="/sql")
    body = ENDLESS | {"model": "sql", "n": 2}
    async with engine.session.post("/v1/completions", json=body, headers=headers):
        await engine.until(lambda scheduler: scheduler.running)
        assert [(s.rank, s.adapter) for s in engine.scheduler.running] == [(rank, "sql")] * 2


async def test_reports_need_the_plugin_and_the_key(serve, monkeypatch):
    without = await serve(scheduler_plugin=False)
    monkeypatch.setenv(KEY_VARIABLE, "key")
    guarded = await serve()
    for engine, key, status in ((without, "", 404), (guarded, "no", 401), (guarded, "key", 200)):
        headers = {"authorization": f"Bearer {key}"}
        async with engine.session.get(REPORTS_PATH, headers=headers) as response:
            assert response.status == status


async def test_a_reader_of_reports_does_not_hold_up_a_shutdown(serve):
    engine = await serve()
    async with engine.session.get(REPORTS_PATH) as reports:
        await next_report(reports)
        await asyncio.wait_for(engine.runner.cleanup(), 20)  # aiohttp would wait for a minute
        with pytest.raises(aiohttp.ClientPayloadError):
            await reports.read()
