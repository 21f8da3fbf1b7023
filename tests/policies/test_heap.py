"""The priority queue whose items can be moved or removed."""

from random import Random

from policies.contracts import footprint
from policies.heap import Heap


def test_the_heap_agrees_with_a_plain_minimum_and_breaks_ties_by_age():
    rng, heap, keys = Random(0), Heap(), {}
    for step in range(3000):
        item = rng.randrange(30)
        if rng.random() < 0.6:
            keys[item] = (rng.randrange(5), step)
            heap.put(item, keys[item][0])
        else:
            keys.pop(item, None)
            heap.discard(item)
        assert (len(heap), item in heap) == (len(keys), item in keys)
        if keys:
            first = min(keys, key=keys.get)
            assert (heap.first(), heap.first_key()) == (first, keys[first][0])


def test_outdated_entries_do_not_pile_up():
    heap = Heap()
    heap.put("stays", 0)
    for key in range(1, 5000):
        heap.put("moves", key)
    assert footprint(heap) < 100
