"""`TRANSITIONS` is the whole truth about a request's life: no move is missing, and none is dead."""

import ast
import random
from pathlib import Path
from typing import get_args

import pytest

from router.flow import events, state_machine
from router.flow.config import TenantLimits
from router.flow.core import FlowCore
from router.flow.state_machine import TRANSITIONS
from router.flow.ticket import State, Ticket
from tests.router.flow.harness import MODEL, Rig, endpoint

LEGAL = {(before, after) for before, afters in TRANSITIONS.items() for after in afters}
RATE = {"requestsPerMinute": 1}
CONCURRENCY = {"concurrency": 5}


class RecordedTickets(dict):
    """Stands in for `StateMachine.tickets`, and records every move of each ticket put in it.

    Some states last only part of one event, so snapshots between events would miss them.
    """

    def __init__(self):
        super().__init__()
        self.moves = moves = set()

        class RecordedTicket(Ticket):
            def __setattr__(self, name, value):
                if name == "state":
                    moves.add((self.state, value))
                super().__setattr__(name, value)

        self._recorded = RecordedTicket

    def __setitem__(self, request, ticket):
        ticket.__class__ = self._recorded
        super().__setitem__(request, ticket)


def recording_rig(**limits):
    """Return a rig with one slot and these limits on tenant "t", and the set of its moves."""
    machine = state_machine.StateMachine()
    machine.tickets = RecordedTickets()
    rig = Rig(machine=machine)
    set_limits(rig, **limits)
    return rig, machine.tickets.moves


def set_limits(rig, **limits):
    rig.event(events.LimitsChanged({"t": TenantLimits.model_validate(limits)}))


def run_and_finish(rig):
    rig.finish(rig.send())


def cancel_while_waiting(rig):
    rig.send()
    rig.finish(rig.send())


def arrive_at_the_concurrency_limit(rig):
    set_limits(rig, concurrency=1)
    cancel_while_waiting(rig)


def wait_for_the_rate(rig):
    rig.send(waits_for_room=True)
    rig.finish(rig.send(waits_for_room=True))


def lower_the_concurrency(rig):
    rig.send_many(2)
    set_limits(rig, concurrency=1)
    set_limits(rig, concurrency=2)


def recover_while_waiting_for_room(rig):
    rig.event(events.RecoveredRequest(events.Arrival(9, MODEL, "t", waits_for_room=True)))


def wait_for_an_adapter(rig):
    rig.finish(rig.send(adapter="lora"))
    rig.send(adapter="lora")
    rig.set_replicas(endpoint("b", adapters=frozenset({"lora"})))


def fail(rig):
    rig.set_replicas("a", "b")
    rig.requeue(rig.send())


def preempted(rig):
    request = rig.send(priority=-1)
    rig.send("urgent")
    return request


def pause(rig):
    preempted(rig)
    rig.pause()


def decline_to_pause(rig):
    rig.event(events.PauseDeclined(preempted(rig)))


def finish_while_pausing(rig):
    rig.finish(preempted(rig))


# Each short history, with the limits of its tenant and the moves that it is here to show.
HISTORIES = [
    (run_and_finish, {}, "NEW QUEUED, QUEUED RUNNING, RUNNING ENDED"),
    (cancel_while_waiting, {}, "QUEUED ENDED"),
    (arrive_at_the_concurrency_limit, {}, "NEW CONCURRENCY_THROTTLED, CONCURRENCY_THROTTLED ENDED"),
    (wait_for_the_rate, RATE, "NEW RATE_THROTTLED, RATE_THROTTLED QUEUED, RATE_THROTTLED ENDED"),
    (wait_for_the_rate, RATE | CONCURRENCY, "RATE_THROTTLED CONCURRENCY_THROTTLED"),
    (lower_the_concurrency, {}, "QUEUED CONCURRENCY_THROTTLED, CONCURRENCY_THROTTLED QUEUED"),
    (lower_the_concurrency, {}, "CONCURRENCY_THROTTLED CONCURRENCY_THROTTLED"),
    (recover_while_waiting_for_room, RATE, "QUEUED RATE_THROTTLED"),
    (wait_for_an_adapter, {}, "QUEUED PARKED, PARKED ENDED, PARKED QUEUED"),
    (wait_for_an_adapter, CONCURRENCY, "PARKED CONCURRENCY_THROTTLED"),
    (fail, {}, "RUNNING QUEUED"),
    (fail, CONCURRENCY, "RUNNING CONCURRENCY_THROTTLED"),
    (pause, {}, "RUNNING PAUSING, PAUSING QUEUED"),
    (pause, CONCURRENCY, "PAUSING CONCURRENCY_THROTTLED"),
    (decline_to_pause, {}, "PAUSING RUNNING"),
    (finish_while_pausing, {}, "PAUSING ENDED"),
]


def parse(moves):
    return {tuple(State[name] for name in move.split()) for move in moves.split(",")}


@pytest.mark.parametrize(("history", "limits", "shown"), HISTORIES)
def test_a_history_makes_its_moves_and_only_legal_ones(history, limits, shown):
    rig, moves = recording_rig(**limits)
    history(rig)
    assert parse(shown) <= moves <= LEGAL


def test_every_move_in_the_table_has_a_history():
    assert {move for *_, shown in HISTORIES for move in parse(shown)} == LEGAL
    assert TRANSITIONS.keys() == set(State)


@pytest.mark.parametrize("seed", range(5))
def test_random_histories_make_no_other_move(seed):
    draw = random.Random(seed)
    rig, moves = recording_rig()
    fleets = [[], ["a"], ["a", endpoint("b", adapters=frozenset({"lora"}))]]
    limits = [{}, {"concurrency": 1}, {"concurrency": 2, "requestsPerMinute": 20}]
    kinds = [{}, {"priority": -1}, {"adapter": "lora"}, {"waits_for_room": True}]
    # Any event may come for a request in any state, since it may have crossed a command.
    news = [events.Finished, events.Paused, events.PauseDeclined, events.Prefilled]
    steps = [
        *[lambda: rig.send(draw.choice("tu"), **draw.choice(kinds))] * 2,
        *[lambda: rig.event(draw.choice(news)(draw.choice(rig.open_requests() or [0])))] * 4,
        lambda: rig.event(events.AttemptFailed(draw.choice(rig.open_requests() or [0]), "a")),
        lambda: rig.set_replicas(*draw.choice(fleets)),
        lambda: set_limits(rig, **draw.choice(limits)),
        lambda: rig.configure(slots=draw.choice([1, 2])),
        lambda: rig.wait(draw.choice([1, 20])),
    ]
    for _ in range(500):
        draw.choice(steps)()
    assert len(moves) > len(LEGAL) / 2 and moves <= LEGAL


def test_an_illegal_move_is_caught():
    rig = Rig()
    _, waiting = rig.send_many(2)
    with pytest.raises(AssertionError, match="queued cannot become pausing"):
        rig.machine.preempt(rig.model, rig.machine.tickets[waiting])
    assert rig.snapshots.request(waiting).state is State.QUEUED


def test_a_state_is_assigned_in_one_place():
    assignments = [
        path.name
        for path in Path(state_machine.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "state"
        if isinstance(node.ctx, ast.Store)
    ]
    assert assignments == ["state_machine.py"]


SAMPLE_EVENTS = [
    events.Arrival(1, MODEL, "t"),
    events.RecoveredRequest(events.Arrival(1, MODEL, "t")),
    events.Prefilled(1),
    events.Progressed(1, 1, 1),
    events.AttemptFailed(1, "a"),
    events.Paused(1),
    events.PauseDeclined(1),
    events.Finished(1),
    events.Configured({}, {}),
    events.LimitsChanged({}),
    events.DateSeen(0.0),
    events.SpendingSeen("day", []),
    events.UsedElsewhere("other", []),
    events.HistorySeen([], 60.0),
    events.ReplicasChanged(MODEL, []),
    events.OutlookChanged(MODEL, events.Outlook()),
    events.ReplicaLost(MODEL, "a"),
    events.MetricsSeen(MODEL, "a", None),
    events.EngineReported(MODEL, "a", None),
    events.LoadUnknown(),
    events.LoadKnown(),
    events.TimerDue(),
]


def test_every_type_of_event_has_a_handler():
    assert {type(event) for event in SAMPLE_EVENTS} == set(get_args(events.Event))
    for event in SAMPLE_EVENTS:
        assert isinstance(FlowCore().handle(event, 0.0), list)
