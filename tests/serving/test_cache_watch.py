"""What a `CacheWatch` reports of a cache, and what that costs."""

from router.engine_protocol import MAX_WATCHED_PROMPTS, UNRANKED
from serving.cache_watch import LOOK_INTERVAL, MARKS, REPEAT_SECONDS, CacheWatch

BLOCK = 16


class Cache(set):
    """The hashes of the cached blocks. It counts its look-ups."""

    looks = 0

    def has(self, block):
        self.looks += 1
        return block in self


def watching(blocks, *requests):
    cache = Cache(range(blocks))
    watch = CacheWatch(cache.has, BLOCK)
    for request in requests:
        watch.ended(request, blocks * BLOCK, range(blocks))
    return cache, watch


def test_an_eviction_is_repeated_for_a_while_and_never_overstates_what_is_left():
    cache, watch = watching(5000, 7, UNRANKED.request)
    assert watch.evictions(0, is_idle=True) == {}
    cache -= set(range(2000, 5000))
    [(request, share)] = watch.evictions(0, is_idle=True).items()
    assert request == 7
    assert 0.4 - 1 / MARKS <= share <= 0.4
    assert watch.evictions(REPEAT_SECONDS / 2, is_idle=True) == {7: share}
    assert watch.evictions(REPEAT_SECONDS, is_idle=True) == {}
    cache.clear()
    assert watch.evictions(REPEAT_SECONDS, is_idle=True) == {7: 0.0}


def test_a_request_that_comes_back_is_not_reported_while_it_runs():
    cache, watch = watching(50, 7)
    cache.clear()
    assert watch.evictions(0, is_idle=True)
    watch.started(7)
    assert watch.evictions(0, is_idle=True) == {}


def test_a_busy_engine_seldom_looks_and_then_at_one_block_of_each_prompt():
    cache, watch = watching(5000, *range(3 * MAX_WATCHED_PROMPTS))
    for step in range(100):
        watch.evictions(step * LOOK_INTERVAL / 100, is_idle=False)
    assert cache.looks == MAX_WATCHED_PROMPTS
