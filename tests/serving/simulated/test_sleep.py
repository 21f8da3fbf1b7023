"""The simulated engine's sleep mode."""

import asyncio

import aiohttp
import pytest


async def test_a_sleep_aborts_answers_empties_the_cache_and_holds_requests_until_a_wake(serve):
    engine = await serve(sleep_seconds=0, wake_seconds=0)
    prompt = "A prompt that fills some blocks. " * 20
    await engine.complete(prompt)
    running = asyncio.create_task(engine.complete("Go on.", max_tokens=100_000))
    await engine.until(lambda scheduler: scheduler.running)

    await engine.post("/sleep")
    with pytest.raises(aiohttp.ClientError):
        await running
    held = asyncio.create_task(engine.complete(prompt))
    assert not (await asyncio.wait([held], timeout=0.1))[0]

    await engine.post("/wake_up")
    assert (await held)[0] == 200
    assert engine.scheduler.totals.hit_tokens == 0
