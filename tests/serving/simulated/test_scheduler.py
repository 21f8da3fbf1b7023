"""The step model: batching, the prefix cache and preemption."""

import random
from collections import Counter

import pytest

from serving.simulated.scheduler import Scheduler, SchedulerLimits, Sequence


def scheduler_with(*sequences, **limits):
    scheduler = Scheduler(SchedulerLimits(**{"block_size": 4} | limits))
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def drain(scheduler):
    """Run until idle, and return the tokens that each step computed."""
    sizes = []
    while step := scheduler.begin_step():
        scheduler.end_step(step)
        sizes.append(step.tokens)
    return sizes


def cached_tokens(scheduler, prompt_tokens, hashes):
    sequence = Sequence(prompt_tokens, 1, hashes)
    scheduler.add(sequence)
    drain(scheduler)
    return sequence.cached_tokens


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_decode():
    scheduler = scheduler_with(Sequence(2, 4), Sequence(20, 1), max_num_batched_tokens=10)
    assert drain(scheduler) == [2 + 8, 1 + 9, 1 + 3, 1]


def test_a_step_takes_the_time_of_its_tokens_context_and_attention():
    scheduler = scheduler_with(Sequence(1000, 2), Sequence(3000, 1), max_num_batched_tokens=2000)
    scheduler.end_step(scheduler.begin_step())
    expected = 7.0 + 0.021 * 2000 + 4.0e-5 * 1001 + 1.0e-6 * 1999 * (1000 + 1999 / 2)
    assert scheduler.begin_step().ms == pytest.approx(expected)


def test_admission_stops_at_the_first_prompt_that_does_not_fit():
    first, large, small = Sequence(8, 2), Sequence(12, 1), Sequence(1, 1)
    scheduler = scheduler_with(first, large, small, num_blocks=4)
    scheduler.begin_step()
    assert (scheduler.running, list(scheduler.waiting)) == ([first], [large, small])


def test_a_hit_covers_full_blocks_and_never_the_last_token():
    scheduler = scheduler_with()
    assert cached_tokens(scheduler, 12, "abc") == 0
    assert cached_tokens(scheduler, 12, "abc") == 8
    assert cached_tokens(scheduler, 14, "abc") == 12
    assert cached_tokens(scheduler, 14, "axy") == 4


def test_nothing_is_hit_with_prefix_caching_off():
    scheduler = scheduler_with(prefix_caching=False)
    assert [cached_tokens(scheduler, 14, "abc") for _ in range(2)] == [0, 0]


def test_running_sequences_share_the_blocks_of_their_prefix():
    scheduler = scheduler_with(Sequence(9, 2, "ab"), Sequence(9, 2, "ab"), num_blocks=4)
    scheduler.begin_step()
    assert (len(scheduler.running), scheduler.pool.free) == (2, 0)


@pytest.mark.parametrize(("hashes", "still_cached"), [("ab", 4), ("cd", 8)])
def test_eviction_takes_the_least_recent_prompt_and_its_tail_first(hashes, still_cached):
    scheduler = scheduler_with(num_blocks=5)
    for each in ["ab", "cd", "ef"]:
        cached_tokens(scheduler, 8, each)
    assert cached_tokens(scheduler, 9, hashes) == still_cached


def test_the_newest_is_preempted_and_recomputes_only_what_was_evicted():
    old, new = Sequence(8, 3), Sequence(8, 3)
    scheduler = scheduler_with(old, new, num_blocks=4)
    assert drain(scheduler) == [16, 1, 1, 9 - 4, 1]
    assert (scheduler.totals.preemptions, old.generated, new.generated) == (1, 3, 3)


def test_a_sequence_aborted_during_a_step_emits_nothing():
    sequence = Sequence(8, 1)
    scheduler = scheduler_with(sequence)
    step = scheduler.begin_step()
    scheduler.abort(sequence)
    assert (scheduler.end_step(step), scheduler.pool.usage) == ([], 0)


def test_a_prefilled_sequence_computes_only_its_last_token():
    assert drain(scheduler_with(Sequence(5000, 2, prefilled=True))) == [1, 1]


def test_kept_blocks_hold_up_the_queue_until_they_are_freed():
    kept = Sequence(12, 1, keep_blocks=True)
    scheduler = scheduler_with(kept, Sequence(8, 1), num_blocks=4)
    assert drain(scheduler) == [12]
    scheduler.abort(kept)
    assert drain(scheduler) == [8]


def test_a_sequence_that_could_never_run_is_refused():
    with pytest.raises(ValueError, match="fit"):
        scheduler_with(Sequence(16, 1), num_blocks=4)


def random_sequence(rng):
    prompt_tokens, family = rng.randint(1, 60), rng.randrange(4)
    hashes = [(family, block) for block in range(rng.randint(0, prompt_tokens // 4))]
    flags = {"prefilled": rng.random() < 0.1, "keep_blocks": rng.random() < 0.1}
    return Sequence(prompt_tokens, rng.randint(1, 40), hashes, **flags)


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_the_block_counts_stay_right_under_preemption_and_aborts(seed, prefix_caching):
    rng = random.Random(seed)
    limits = {"num_blocks": 40, "max_num_seqs": 6, "max_num_batched_tokens": rng.choice([4, 32])}
    live = [random_sequence(rng) for _ in range(100)]
    scheduler = scheduler_with(*live, prefix_caching=prefix_caching, **limits)
    emitted = Counter()
    while live:
        step = scheduler.begin_step()
        if step is None or rng.random() < 0.02:
            kept = [sequence for sequence in live if sequence.ended]
            assert step or kept, "stuck, with no blocks kept"
            victim = rng.choice(kept or live)
            scheduler.abort(victim)
            live.remove(victim)
        if step:
            assert step.tokens <= limits["max_num_batched_tokens"]
            assert len(scheduler.running) <= limits["max_num_seqs"]
            for sequence in scheduler.end_step(step):
                emitted[sequence] += 1
                assert emitted[sequence] == sequence.generated
                assert sequence.ended == (sequence.length == sequence.max_length)
        scheduler.pool.check_integrity(live)
        live = [sequence for sequence in live if sequence.blocks or not sequence.ended]
    assert scheduler.totals.preemptions > 0
    assert scheduler.pool.usage == 0
