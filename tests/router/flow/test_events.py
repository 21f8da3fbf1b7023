"""A gateway's socket carries the core's own events and commands, so each must survive it."""

from array import array
from typing import get_args

import msgspec
import pytest

from router.flow import events
from router.flow.events import Allowance, Allowances, Endpoint, Outcome, Reservation, Rule

# As `router.control.wire` encodes.
encode = msgspec.msgpack.Encoder(enc_hook=list).encode
Carried = (
    events.Arrival
    | events.RecoveredRequest
    | events.AttemptEvent
    | events.Finished
    | events.Command
)
decode = msgspec.msgpack.Decoder(Carried).decode

ARRIVAL = events.Arrival(
    id=2**62,
    model="chat",
    tenant="é",
    priority=-1,
    ttft=0.5,
    ttl=float("inf"),
    waits_for_room=True,
    adapter="lora",
    input_tokens=10,
    max_output_tokens=20,
    sequences=2,
    body_bytes=40,
    streamed=False,
    resumable=True,
    sheds_on_miss=True,
    prefix_hashes=[-(2**63), 2**63 - 1],
    prefix_block_tokens=5,
    objective="batch",
    endpoint="a",
    max_wait=3.0,
)
DECODE = Endpoint("d@1", "d", "decode", "1", frozenset({"lora"}), 8, "v2")
PREFILL = Endpoint("p@1", "p", "prefill", "1")
ALLOWANCES = Allowances(Allowance(60, 59, 1.0), Allowance(1000, 0, 60.0))
MESSAGES = [
    ARRIVAL,
    events.RecoveredRequest(ARRIVAL),
    events.RecoveredRequest(ARRIVAL, 1.5, True, 11, 7, "v2", DECODE, PREFILL, True, 3),
    events.Prefilled(1),
    events.Progressed(1, 10, 20),
    events.AttemptFailed(1, "a"),
    events.Paused(1),
    events.PauseDeclined(1),
    events.Finished(1),
    events.Finished(1, (10, 20)),
    events.Dispatch(1, Reservation(2, "a")),
    events.Dispatch(1, Reservation(2, "d"), Reservation(3, "p"), ALLOWANCES),
    events.Reject(1, Outcome.SHED, rule=Rule("objective", "onMiss", "shed")),
    events.Reject(1, Outcome.RATE_LIMITED, 2.5, "why", ALLOWANCES, Rule("tenant", "key", 60.0)),
    events.Revoke(1, 2, pause=True),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_is_decoded_as_it_was_sent(message):
    assert repr(decode(encode(message))) == repr(message)


def test_every_request_event_and_command_has_a_sample():
    assert {type(message) for message in MESSAGES} == set(get_args(Carried))


def test_an_array_of_prefix_hashes_arrives_with_the_same_hashes():
    sent = events.Arrival(1, "chat", "t", prefix_hashes=array("q", [1, -2]))
    assert list(decode(encode(sent)).prefix_hashes) == [1, -2]
