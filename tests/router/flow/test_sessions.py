"""Which requests are taken for the turns of a session."""

import tracemalloc

import pytest

from router.flow import sessions
from tests.router.flow.agents import Agent, blocks, turn_of
from tests.router.flow.harness import Rig


@pytest.fixture
def rig():
    return Rig(slots=100)


def ask(rig, hashes, tenant="t", **fields):
    """Send a prompt, answer it, and return its turn as policies saw it."""
    request = rig.send(
        tenant,
        input_tokens=64 * len(hashes),
        prefix_hashes=hashes,
        prefix_block_tokens=64,
        **fields,
    )
    turn = turn_of(rig, request)
    rig.progress(request, 64 * len(hashes))
    rig.finish(request)
    return turn


def test_a_prompt_that_extends_an_earlier_one_is_its_next_turn(rig):
    assert ask(rig, blocks("a", 100)) is None
    turn = ask(rig, blocks("a", 110))
    assert (turn.session, turn.number, turn.context_tokens, turn.replica) == (0, 2, 6401, "a")


def test_the_end_of_the_earlier_prompt_may_have_been_rewritten(rig):
    ask(rig, blocks("a", 97) + blocks("reminder", 3))
    assert ask(rig, blocks("a", 110)).number == 2


@pytest.mark.parametrize("question", [0, 1, 4, 50])
def test_requests_that_only_share_a_system_prompt_hold_nothing(rig, question):
    for number, extra in enumerate([1, 2, 0, 1, 2, 3, 4, 5, 6, 2, 9]):
        turn = ask(rig, blocks("system", 200) + blocks(number, question and question + extra))
        assert turn is None or number == 1
        assert rig.snapshots.sessions("chat", rig.now).resident == 0


def test_another_tenant_continues_no_session_by_its_prompt_or_its_name(rig):
    ask(rig, blocks("a", 100), session=7)
    assert ask(rig, blocks("a", 110), "other", session=7).number == 1
    assert ask(rig, blocks("a", 110), session=7).number == 2


def test_a_name_ties_together_prompts_that_extend_nothing(rig):
    ask(rig, blocks("a", 100), session=7)
    turn = ask(rig, blocks("summary", 20), session=7)
    assert (turn.session, turn.number, turn.context_tokens) == (0, 2, 0)


def test_a_side_request_under_the_same_name_does_not_lose_the_context(rig):
    ask(rig, blocks("a", 100), session=7)
    ask(rig, blocks("title", 2), session=7)
    assert ask(rig, blocks("a", 110), session=7).context_tokens == 6401


def test_a_turn_that_got_no_answer_may_be_sent_again(rig):
    agent = Agent(rig, "a")
    agent.turn()
    rig.finish(agent.send())
    agent.sent -= 1
    assert turn_of(rig, agent.send()).session == 0


def test_a_tenant_that_invents_sessions_pushes_out_only_its_own(rig, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 20)
    ask(rig, blocks("a", 100))
    for name in range(100):
        ask(rig, blocks(name, 70), "inventor", session=name)
    assert ask(rig, blocks("a", 110)).number == 2
    assert ask(rig, blocks(0, 71), "inventor") is None


@pytest.mark.slow
@pytest.mark.parametrize("tenants", [1, 100])
def test_what_is_kept_is_bounded(rig, monkeypatch, tenants):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 20)

    def kept_after(names):
        for name in names:
            ask(rig, blocks(name, 10), f"t{name % tenants}", session=name)
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, sessions.__file__)]
        )
        return sum(trace.size for trace in traces.traces)

    tracemalloc.start()
    try:
        assert kept_after(range(300)) * 1.5 > kept_after(range(300, 900))
    finally:
        tracemalloc.stop()
