"""The checks of the fault run and the soak do find what they look for."""

import socket

import pytest

from benchmarks.endurance import audit, faults
from benchmarks.endurance.audit import Episode
from benchmarks.endurance.load import Result
from benchmarks.endurance.soak import Sample, check_no_growth
from benchmarks.endurance.verdicts import (
    DONE,
    Ending,
    Request,
    events_of,
    judge_stream,
    judge_whole,
)
from benchmarks.endurance.witness import Attempt, Witness, read_attempts

REQUEST = Request("search", 1, "chat", "standard", "Hello", tokens=3, route="completions")
A, B, C = ({"choices": [{"text": REQUEST.answer[at : at + 4]}]} for at in (0, 4, 8))
ERROR = {"error": {"code": "engine-error"}}
FAULTS = {fault.name: fault for fault in faults.FAULTS}


@pytest.mark.parametrize(
    ("events", "ending"),
    [
        ([A, B, C, DONE], Ending.WHOLE),
        ([A, B, ERROR], Ending.ERROR),
        ([A, B], Ending.CUT_SILENTLY),
        ([A, B, DONE], Ending.CUT_SILENTLY),
        ([A, B, B, C, DONE], Ending.WRONG),
        ([A, C, ERROR], Ending.WRONG),
        ([A, B, ERROR, DONE], Ending.WRONG),
        ([A, B, C, DONE, DONE], Ending.WRONG),
    ],
)
def test_a_stream_is_judged_by_its_text_and_its_one_end(events, ending):
    assert judge_stream(REQUEST, events)[0] is ending


def test_an_unstreamed_answer_must_be_the_whole_text():
    assert judge_whole(REQUEST, {"choices": [{"text": REQUEST.answer}]})[0] is Ending.WHOLE
    assert judge_whole(REQUEST, A)[0] is Ending.WRONG


def test_events_are_read_from_data_lines():
    assert events_of(b'event: x\ndata: {"a": 1}\n\ndata: [DONE]\n\n') == [{"a": 1}, DONE]


@pytest.mark.parametrize(
    ("fault", "ending", "at", "excused"),
    [
        ("kill an engine", Ending.ERROR, 15, True),
        ("kill an engine", Ending.ERROR, 25, False),
        ("kill an engine", Ending.BROKEN, 15, False),
        ("kill a gateway", Ending.BROKEN, 15, True),
        ("kill a gateway", Ending.CUT_SILENTLY, 15, False),
        ("kill a gateway", Ending.HUNG, 15, False),
        ("kill the Router", Ending.ERROR, 15, False),
        ("deploy again", Ending.ERROR, 15, False),
        ("deploy again", Ending.BROKEN, 15, False),
        ("apply a rollout", Ending.ERROR, 15, False),
    ],
)
def test_a_failure_needs_a_fault_that_explains_it(fault, ending, at, excused):
    episode = Episode(FAULTS[fault], start=10, recovery=1, end=20)
    problems = list(audit.check_endings([Result("a.1", 0, at, ending)], [episode]))
    assert (not problems) == excused


@pytest.mark.parametrize(
    ("ending", "spans", "problem"),
    [
        (Ending.WHOLE, [(1, 2, False), (2, 3, True)], None),
        (Ending.WHOLE, [(1, 2, True), (6, 6, False)], None),
        (Ending.WHOLE, [(1, 2, True), (6, 6, True)], "ran again after it had ended"),
        (Ending.WHOLE, [(1, 2, False)], "no engine finished it"),
        (Ending.WHOLE, [(1, 3, False), (2, 4, True)], "ran twice at once"),
        (Ending.REFUSED, [(1, 2, True)], "was refused, but ran"),
        (Ending.ERROR, [(6, 7, False)], "ran again after it had ended"),
    ],
)
def test_a_request_is_compared_with_its_attempts(ending, spans, problem):
    attempts = [Attempt("engine", "a.1", *span) for span in spans]
    found = list(audit.check_attempts([Result("a.1", 0, 5, ending)], attempts))
    assert [problem in each for each in found] == [True] * bool(problem)


def test_work_that_no_client_saw_end_is_a_problem():
    assert list(audit.check_attempts([], [Attempt("engine", "a.1", 0, 1)]))


def test_a_limit_counts_what_runs_at_once():
    attempts = [Attempt("code-0", f"a.{n}", n, n + 2.5) for n in range(5)]
    peaks = audit.peaks(attempts, lambda attempt: attempt.engine)
    assert peaks == {"code-0": 3}
    assert not list(audit.check_limit(peaks, "code", 3))
    assert list(audit.check_limit(peaks, "code", 2))


def test_a_rate_limit_holds_over_every_stretch_of_the_run():
    burst = [(0, 0)] * 10
    assert not list(audit.check_rate([*burst, (6, 6), (7, 12)], 10))
    assert list(audit.check_rate([*burst, (6, 6), (7, 11)], 10))
    assert list(audit.check_rate([(-600, -600), *burst, (1, 1)], 10))


@pytest.mark.parametrize(
    ("ending", "billed", "right"),
    [
        (Ending.WHOLE, ["a.1"], True),
        (Ending.WHOLE, [], False),
        (Ending.BROKEN, [], True),
        (Ending.BROKEN, ["a.1", "a.1"], False),
        (Ending.WHOLE, ["a.1", "a.2"], False),
    ],
)
def test_an_answered_request_has_one_row_and_no_request_has_two(ending, billed, right):
    assert (not list(audit.check_bills([Result("a.1", 0, 5, ending)], billed, []))) == right


def test_an_attempt_whose_connection_has_closed_does_not_overlap_the_next(tmp_path):
    witness = Witness(tmp_path / "engine")
    (first, first_peer), (second, second_peer) = socket.socketpair(), socket.socketpair()
    with first, second, second_peer:
        witness.begin(first.fileno(), "a.1")
        witness.look()
        first_peer.close()
        witness.begin(second.fileno(), "a.2")
        witness.look()
        witness.end(second.fileno(), finished=True)
    left, finished = read_attempts(tmp_path)
    assert left.start < left.end < finished.start < finished.end
    assert (left.finished, finished.finished) == (False, True)


def test_the_soak_tells_a_cache_that_fills_from_a_leak():
    assert not list(check_no_growth([Sample(100 + min(n, 30), 50, 20) for n in range(60)]))
    (problem,) = check_no_growth([Sample(100, 50 + 2 * n, 20) for n in range(60)])
    assert problem.startswith("descriptors")
