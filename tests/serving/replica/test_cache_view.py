"""What the plugin reports of the prefix cache of vLLM's real scheduler."""

import random

import msgspec
import pytest

from router.engine_protocol import Rank

pytestmark = pytest.mark.vllm

PROMPT_TOKENS = 640


@pytest.fixture(scope="module")
def vllm():
    from tests.serving.replica import stand_in  # only now, as vLLM is slow to import

    return stand_in


def prompt(number):
    return random.Random(number).choices(range(251), k=PROMPT_TOKENS)


def serve(engine, number, name=None):
    """Run one prompt to its end, and return how many of its tokens were cached."""
    request = engine.add(name or str(number), prompt(number), 4, Rank(number))
    _, cached, _ = engine.scheduler.kv_cache_manager.get_computed_blocks(request)
    while engine.is_busy:
        engine.step()
    return cached


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_report_says_what_is_left_of_a_prompt(vllm, is_async):
    engine = vllm.Engine(vllm.Setup(blocks=96, is_async=is_async))
    serve(engine, 1)
    serve(engine, 2)
    assert engine.reports[-1].evicted == {}
    serve(engine, 3)
    [(request, share)] = engine.reports[-1].evicted.items()
    assert request == 1
    assert 0 <= serve(engine, 1, "again") - share * PROMPT_TOKENS <= 2 * vllm.BLOCK
    assert 0 < share < 0.5
    assert len(msgspec.json.encode(engine.reports[-1])) < 300  # so it holds no tokens or hashes


@pytest.mark.parametrize("second_group", ["window", "mamba"])
def test_a_hybrid_model_is_watched_by_its_full_attention(vllm, second_group):
    engine = vllm.Engine(vllm.Setup(blocks=128, second_group=second_group))
    serve(engine, 1)
    assert engine.reports[-1].evicted == {}
    assert engine.scheduler.reset_prefix_cache()
    serve(engine, 2)
    assert engine.reports[-1].evicted == {1: 0.0}


def test_an_engine_with_no_prefix_cache_keeps_nothing(vllm):
    engine = vllm.Engine(vllm.Setup(prefix_caching=False))
    serve(engine, 1)
    assert engine.reports[-1].evicted == {1: 0.0}


def test_a_fault_in_watching_stops_only_the_watching(vllm, monkeypatch, caplog):
    engine = vllm.Engine(vllm.Setup())
    serve(engine, 1)
    monkeypatch.setattr("serving.cache_watch.CacheWatch._look", lambda *_: 1 / 0)
    serve(engine, 2)
    assert engine.outputs["2"] == vllm.answer(prompt(2), 4)
    assert (engine.plugin.fault, engine.reports[-1].evicted) == (None, None)
    assert engine.reports[-1].kv_capacity
    assert caplog.text.count("cannot watch") == 1


def test_a_cache_in_cpu_memory_is_reported_in_tokens(vllm):
    [report] = vllm.Engine(vllm.Setup(blocks=99, cpu_blocks=512)).reports
    assert report.offload_tokens == pytest.approx(512 * vllm.BLOCK, rel=0.02)
    assert report.evicted is None
