import random

from router.flow import pool
from tests.router.flow.harness import budget_rig


def placements():
    """Light load and then overload, on replicas of uneven memory, with shared prefixes."""
    rig, draw, places = budget_rig("abcdefghijkl", kv=6000), random.Random(0), []
    for step in range(400):
        prefix = (draw.randrange(8),)
        size = draw.randrange(100, 1500)
        rig.send(input_tokens=size, prefix_hashes=prefix, prefix_block_tokens=64)
        rig.wait(0.01)
        for request in draw.sample(list(rig.running), min(2, len(rig.running))):
            rig.progress(request, rig.arrivals[request].input_tokens, 1)
        if rig.running and draw.random() < (0.9 if step < 200 else 0.4):
            places.append((done := draw.choice(list(rig.running)), rig.where(done)))
            rig.finish(done)
    return places


def test_a_shortlist_spares_the_gate_and_changes_no_choice(monkeypatch):
    asked, with_room = [], pool.Pool.with_room

    def counted(self, ticket, able, *more):
        asked.append(len(able))
        return with_room(self, ticket, able, *more)

    monkeypatch.setattr(pool.Pool, "with_room", counted)
    quick = placements()
    assert asked[:50] == [3] * 50 and 12 in asked
    monkeypatch.setattr(pool, "SMALL_POOL", 100)
    assert placements() == quick
