"""Split prefill and decode between two simulated engines."""

import pytest

from serving.simulated.engine import RealTimeEngine
from serving.simulated.scheduler import Scheduler, SchedulerLimits

PROMPT = "four" * 100


@pytest.fixture
async def prefiller(serve):
    return await serve(kv_transfer_config={"kv_role": "kv_producer"})


@pytest.fixture
async def decoder(serve):
    return await serve(kv_transfer_config={"kv_role": "kv_consumer"})


async def prefill(engine):
    asked = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
    _, reply = await engine.complete(PROMPT, max_tokens=1, kv_transfer_params=asked)
    return reply["kv_transfer_params"]


async def test_blocks_are_held_until_the_decode_takes_them(prefiller, decoder):
    params = await prefill(prefiller)
    assert params["do_remote_prefill"]
    assert prefiller.scheduler.pool.usage > 0
    _, split = await decoder.complete(PROMPT, kv_transfer_params=params)
    assert prefiller.scheduler.pool.usage == 0
    assert split["choices"] == (await prefiller.complete(PROMPT))[1]["choices"]


class RecordingScheduler(Scheduler):
    """Keeps how many tokens each step computed."""

    def __init__(self, limits):
        super().__init__(limits)
        self.step_tokens = []

    def end_step(self, step):
        self.step_tokens.append(step.tokens)
        return super().end_step(step)


async def test_a_decode_computes_no_prompt(serve, prefiller):
    # One token a step, so that computing the prompt here would take a step for each of its tokens.
    limits = SchedulerLimits(max_num_batched_tokens=1)
    engine = RealTimeEngine(limits, speed=100)
    engine.scheduler = RecordingScheduler(limits)
    decoder = await serve(engine, kv_transfer_config={"kv_role": "kv_consumer"})
    await decoder.complete(PROMPT, max_tokens=3, kv_transfer_params=await prefill(prefiller))
    assert engine.scheduler.step_tokens == [1, 1, 1]


async def test_a_decode_reports_the_prefill_engines_cache_hit(prefiller, decoder):
    await prefiller.complete(PROMPT)
    _, reply = await decoder.complete(PROMPT, kv_transfer_params=await prefill(prefiller))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


async def test_a_prefill_is_taken_only_once(prefiller, decoder):
    params = await prefill(prefiller)
    statuses = [(await decoder.complete(PROMPT, kv_transfer_params=params))[0] for _ in range(2)]
    assert statuses == [200, 500]


async def test_a_lease_that_runs_out_frees_the_blocks_for_the_next_request(serve, decoder):
    config = {"kv_connector_extra_config": {"kv_lease_duration": 0.05}}
    prefiller = await serve(kv_transfer_config=config, num_gpu_blocks_override=8)
    params = await prefill(prefiller)
    assert (await prefiller.complete("more" * 100))[0] == 200
    assert (await decoder.complete(PROMPT, kv_transfer_params=params))[0] == 500


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"model": "another"}, 404), ({"max_tokens": 10**9}, 400), ({"prompt": "another"}, 400)],
)
async def test_a_refused_decode_frees_its_prefill(prefiller, decoder, fields, status):
    request = {"prompt": PROMPT, "kv_transfer_params": await prefill(prefiller)} | fields
    assert (await decoder.complete(**request))[0] == status
    assert prefiller.scheduler.pool.usage == 0


@pytest.mark.parametrize("key", ["remote_engine_id", "remote_request_id", "remote_host"])
async def test_any_engine_refuses_params_that_match_no_prefill(serve, prefiller, key):
    params = await prefill(prefiller) | {key: None}
    status, reply = await (await serve()).complete(PROMPT, kv_transfer_params=params)
    assert (status, reply["error"]["type"]) == (500, "InternalServerError")
    assert prefiller.scheduler.pool.usage > 0


@pytest.mark.parametrize("params", [None, {}, {"do_remote_decode": True}])
async def test_a_consumer_refuses_a_request_with_no_prefill(decoder, params):
    status, reply = await decoder.complete(PROMPT, kv_transfer_params=params)
    assert (status, reply["error"]["param"]) == (400, "kv_transfer_params")


async def test_a_consumer_computes_the_prompt_itself_when_told_to(decoder):
    params = {"do_remote_prefill": False, "do_remote_decode": False}
    status, reply = await decoder.complete("four", n=2, kv_transfer_params=params)
    assert (status, len(reply["choices"])) == (200, 2)
