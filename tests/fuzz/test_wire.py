"""The framing between a gateway and the Router."""

import contextlib

import msgspec

from router.control.wire import Wire
from tests.fuzz.budget import draws
from tests.fuzz.mutations import garbled, pieces

PASSWORD = b"0123456789abcdef"


def connected():
    heard, transport = [], Transport()
    wire = Wire(PASSWORD, msgspec.msgpack.decode, heard.append)
    wire.connection_made(transport)
    return wire, transport, heard


class Transport:
    """A transport that keeps what is written to it."""

    def __init__(self):
        self.written, self.aborted = b"", False

    def write(self, data):
        self.written += data

    def abort(self):
        self.aborted = True

    def is_closing(self):
        return self.aborted


def conversation(draw):
    """Return the bytes that one side writes for a few random messages, and those messages."""
    wire, transport, _ = connected()
    wire.data_received(PASSWORD)
    wire.send_password(PASSWORD)
    said = [[index, draw.randbytes(draw.choice([0, 3, 300]))] for index in range(6)]
    for message in said:
        wire.send_later(message)
        for _ in range(draw.randrange(3)):
            wire.heartbeat()
    wire.heartbeat()
    return transport.written, said


def hear(parts):
    """Feed bytes to a new wire, and return the messages that it delivers."""
    wire, transport, heard = connected()
    with contextlib.suppress(msgspec.DecodeError):  # at which asyncio closes the connection
        for part in parts:
            if not transport.aborted:
                wire.data_received(part)
    return heard


async def test_messages_come_whole_and_in_order_however_the_bytes_are_split_or_cut():
    for draw in draws(200):
        data, said = conversation(draw)
        assert hear(pieces(data, draw)) == said
        heard = hear(pieces(data[: draw.randrange(len(data))], draw))
        assert heard == said[: len(heard)]


async def test_garbage_at_most_ends_the_connection_and_is_not_heard_without_the_password():
    for draw in draws(500):
        data = garbled(conversation(draw)[0], draw)
        assert not hear(pieces(data, draw)) or data.startswith(PASSWORD)
