"""What the index believes of a replica's cache, by its own guess and by the engine's reports."""

import random
import tracemalloc
from types import SimpleNamespace

from router.engine_protocol import EngineReport, Rank
from router.flow.prefix_index import REPORTED_SLACK, PrefixIndex
from serving.arbiter import Arbiter
from serving.simulated.scheduler import Scheduler, SchedulerLimits, Sequence

BLOCK = 64


def prompt(request, *parts):
    """Return a request whose prompt has, for each pair in `parts`, so many blocks of that text."""
    hashes = [hash((name, block)) for name, count in parts for block in range(count)]
    tokens = len(hashes) * BLOCK + 1
    return SimpleNamespace(
        id=request, prefix_hashes=hashes, prefix_block_tokens=BLOCK, input_tokens=tokens
    )


def index_of(blocks, **report):
    index = PrefixIndex()
    index.capacity = blocks * BLOCK
    index.take_report(EngineReport(**report))
    return index


def cached(index, *prompts):
    return [index.cached_tokens(each) // BLOCK for each in prompts]


def test_with_no_word_of_evictions_the_oldest_tail_goes_first():
    index, first, second = index_of(15), prompt(1, ("a", 10)), prompt(2, ("b", 10))
    index.add(first)
    index.add(second)
    assert cached(index, first, second) == [5, 10]


def test_an_engine_that_reports_is_believed_over_the_guess():
    index, first, second = index_of(15, evicted={}), prompt(1, ("a", 10)), prompt(2, ("b", 10))
    index.add(first)
    index.add(second)
    assert cached(index, first, second) == [10, 10]
    index.take_report(EngineReport(evicted={2: 0.3, 99: 0.0}))
    assert cached(index, first, second) == [10, 3]
    index.take_report(EngineReport(evicted={2: 0.0}))
    assert cached(index, first, second) == [10, 0]


def test_an_eviction_leaves_the_blocks_that_a_later_prompt_uses():
    index = index_of(100, evicted={})
    first, second = prompt(1, ("system", 4), ("a", 6)), prompt(2, ("system", 4), ("b", 6))
    index.add(first)
    index.add(second)
    index.take_report(EngineReport(evicted={1: 0.7}))
    assert cached(index, first, second) == [7, 10]
    index.take_report(EngineReport(evicted={1: 0.0}))
    assert cached(index, first, second) == [4, 10]


def test_a_repeated_eviction_does_not_count_against_a_requests_next_attempt():
    index, request = index_of(100, evicted={}), prompt(1, ("a", 10))
    for _ in range(2):
        index.add(request)
        index.take_report(EngineReport(evicted={1: 0.0}))
    assert cached(index, request) == [10]


def test_the_index_is_bounded_though_every_eviction_is_missed():
    index, prompts = index_of(20, evicted={}), [prompt(n, (n, 10)) for n in range(50)]
    for each in prompts:
        index.add(each)
    assert sum(cached(index, *prompts)) == 20 * REPORTED_SLACK
    index.take_report(None)
    index.add(prompts[-1])
    assert sum(cached(index, *prompts)) == 20


def test_the_turns_of_a_session_take_no_more_memory_than_its_last():
    index = index_of(10_000, evicted={})
    tracemalloc.start()
    for turn in range(100):
        index.add(prompt(turn, ("a", 1000 + turn)))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 500_000


def test_a_cache_in_cpu_memory_counts():
    index, prompts = index_of(10, offload_tokens=30 * BLOCK), [prompt(n, (n, 10)) for n in range(4)]
    for each in prompts:
        index.add(each)
    assert cached(index, *prompts) == [0, 10, 10, 10]


def test_reports_put_right_what_the_guess_gets_wrong():
    """Answers take up the engine's cache too, which the guess does not count."""
    engine = Scheduler(SchedulerLimits(block_size=BLOCK, num_blocks=120), Arbiter())
    told, guessing = index_of(120, evicted={}), index_of(120)
    errors = {told: 0, guessing: 0}
    draw, now = random.Random(0), 0.0
    for number in range(60):
        request = prompt(number, ("system", 4), (draw.randrange(6), 16))
        believed = {index: index.cached_tokens(request) for index in errors}
        sequence = Sequence(request.input_tokens, 400, request.prefix_hashes, rank=Rank(number))
        engine.add(sequence, now)
        while step := engine.begin_step(now):
            now += step.ms / 1000
            engine.end_step(step)
        for index in errors:
            errors[index] += abs(believed[index] - sequence.cached_tokens)
            index.add(request)
        told.take_report(engine.report(now))
    assert errors[guessing] > 10_000
    assert errors[told] < errors[guessing] / 10


def test_it_agrees_with_a_cache_that_keeps_each_block_by_itself():
    draw = random.Random(0)
    index, blocks, sent = index_of(40), {}, []  # `blocks` has the least recently used first
    for number in range(500):
        start = draw.choice(sent[-12:]).prefix_hashes[: draw.randrange(12)] if sent else []
        request = prompt(number, (number, draw.randrange(not start, 6)))
        request.prefix_hashes[:0] = start
        request.input_tokens += len(start) * BLOCK
        sent.append(request)
        index.add(request)
        for block in reversed(request.prefix_hashes):
            blocks[block] = blocks.pop(block, None)
        blocks = dict.fromkeys(list(blocks)[-40:])
        expected = [len(blocks.keys() & each.prefix_hashes) for each in sent[-20:]]
        assert cached(index, *sent[-20:]) == expected
