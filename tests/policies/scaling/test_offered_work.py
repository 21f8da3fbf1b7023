from policies.scaling import OfferedWork
from policies.views import Load, Tokens


def test_a_queue_that_never_clears_adds_a_replica_though_no_more_is_offered_than_served():
    policy, work = OfferedWork(), Tokens(100, 10)
    state = policy.new_state()
    full = {"current": 1, "ready": 1, "fullness": 1, "cold_start": 60}
    load = Load(0.5, arrivals=1, offered=work, served=work, queued=1, backlog=work, **full)
    wishes = [policy.desired(state, load, step / 2) for step in range(30)]
    assert wishes[0] == 1 < wishes[-1] < 2
