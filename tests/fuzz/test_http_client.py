"""Checks the HTTP client for engines against h11, on split, cut and garbled responses."""

import asyncio
import contextlib

import h11

from router.engines.connection import Connection, HttpError, Session
from tests.fuzz.budget import draws
from tests.fuzz.mutations import ODD_BYTES, garbled, pieces

ODD = (
    *ODD_BYTES,
    *(
        b"0\r\n\r\n",
        b"content-length: 3\r\n",
        b"transfer-encoding: chunked\r\n",
        b"HTTP/1.1 101 \r\n",
    ),
    *(b"connection: upgrade\r\nupgrade: x\r\n", b"HTTP/1.1 204 \r\n\r\n"),
)


class Transport:
    """Stands in for a socket."""

    def __init__(self):
        self.closing = False
        self.writelines = self.pause_reading = self.resume_reading = lambda *_: None
        self.is_closing, self.get_write_buffer_size = lambda: self.closing, lambda: 0

    def abort(self):
        self.closing = True


async def ours(parts):
    """Return the status, content type and body that our client reads, or None for an error.

    The server sends `parts` one by one, and then hangs up.
    """
    session, transport = Session(), Transport()
    connection = Connection(session, "http://engine")
    connection.connection_made(transport)
    session.add_idle(connection)

    async def get():
        with contextlib.suppress(HttpError):
            with await session.request("GET", "http://engine", "/", {}) as response:
                body = await response.read()
            return response.status, response.content_type, body

    getting = asyncio.create_task(get())
    for part in filter(None, parts):
        await asyncio.sleep(0)
        if not transport.closing:
            connection.data_received(part)
    await asyncio.sleep(0)
    transport.abort()
    connection.connection_lost(None)
    return await asyncio.wait_for(getting, 10)


def theirs(data):
    """Return the status and body that h11 reads, or None for an error."""
    client, body = h11.Connection(h11.CLIENT), b""
    client.send(h11.Request(method="GET", target="/", headers=[("host", "engine")]))
    client.receive_data(data)
    client.receive_data(b"")
    with contextlib.suppress(h11.RemoteProtocolError):
        while not isinstance(event := client.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
            if isinstance(event, h11.Response):
                status = event.status_code
            body += getattr(event, "data", b"")
        return (status, body) if isinstance(event, h11.EndOfMessage) else None


def answer(draw):
    """Return a random response as h11 writes it, its body, and whether its length is stated."""
    framing, body = draw.choice(["sized", "chunked", "closing"]), draw.randbytes(draw.randrange(40))
    server = h11.Connection(h11.SERVER)
    server.receive_data(b"GET / HTTP/1.%d\r\nhost: a\r\n\r\n" % (framing != "closing"))
    server.next_event()
    headers = [("Content-Type", "a/b")]
    if framing == "sized":
        headers.append(("Content-Length", str(len(body))))
    trailers = [("content-type", "late")] if framing == "chunked" and draw.random() < 0.3 else []
    events = [
        *[h11.InformationalResponse(status_code=103, headers=[("a", "b")])] * draw.randrange(2),
        h11.Response(status_code=200, headers=headers),
        *(h11.Data(part) for part in pieces(body, draw) if part),
        h11.EndOfMessage(headers=trailers),
    ]
    return b"".join(map(server.send, events)), body, framing != "closing"


async def test_an_answer_is_the_same_in_any_pieces_and_an_error_if_cut():
    for draw in draws(300):
        data, body, sized = answer(draw)
        assert await ours(pieces(data, draw)) == (200, "a/b", body), data
        if sized:
            assert await ours(pieces(data[: draw.randrange(len(data))], draw)) is None, data


async def test_a_garbled_answer_is_an_error_or_what_h11_reads():
    for draw in draws(1000):
        data = garbled(answer(draw)[0], draw, ODD)
        got, expected = await ours([data]), theirs(data)
        assert await ours(pieces(data, draw)) == got, data
        assert not got or 200 <= got[0] < 600, data
        assert not (got and expected) or (got[0], got[2]) == expected, data
