import asyncio
import contextlib

import pytest

from router.engines.connection import (
    MAX_UNREAD_BYTES,
    Connection,
    HttpError,
    NoConnection,
    Session,
)
from tests.router.rig import until

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"content-length: 5\r\n\r\nhello"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"
LAST_CHUNK = b"0\r\n\r\n"


class Server:
    """Answers every request with `reply`, and then hangs up if told to."""

    def __init__(self):
        self.reply = SIZED
        self.hangs_up = False
        self.requests = []
        self.writers = []  # one for each connection that there has been
        self.open = 0  # connections
        self.session = Session()

    async def serve(self, reader, writer):
        self.writers.append(writer)
        self.open += 1
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                self.requests.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(self.reply)
                if self.hangs_up:
                    break
        self.open -= 1

    def request(self, prefix="", **headers):
        return self.session.request("GET", self.url + prefix, "/x", headers)

    async def get(self, prefix="", **headers):
        with await self.request(prefix, **headers) as response:
            return response.status, await response.read()


@pytest.fixture
async def server():
    server = Server()
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listener:
        server.listener = listener
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield server
        await server.session.close()
        await until(lambda: not server.open)


@pytest.mark.parametrize(
    ("reply", "hangs_up", "connections"),
    [
        (SIZED, False, 1),
        (CHUNKED + LAST_CHUNK, False, 1),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED, False, 1),
        (OK + b"connection: close\r\ncontent-length: 5\r\n\r\nhello", False, 3),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True, 3),
        (SIZED + SIZED, False, 3),
    ],
    ids=["sized", "chunked", "announced", "closing", "ends with its connection", "said twice"],
)
async def test_each_framing_is_read_and_a_sound_connection_used_again(
    server, reply, hangs_up, connections
):
    server.reply, server.hangs_up = reply, hangs_up
    assert [await server.get() for _ in range(3)] == [(200, b"hello")] * 3
    assert len(server.writers) == connections


@pytest.mark.parametrize(
    "reply",
    [b"", b"nonsense\r\n\r\n", OK, SIZED[:-1], CHUNKED, OK + b"a: b\r\n" * 50_000],
    ids=["nothing", "not http", "no headers", "short", "no last chunk", "endless headers"],
)
async def test_a_cut_or_garbled_answer_is_an_error(server, reply):
    server.reply, server.hangs_up = reply, True
    with pytest.raises(HttpError):
        await server.get()


async def test_a_status_that_could_not_be_passed_on_is_an_error(server):
    server.reply = SIZED.replace(b"200", b"999")
    with pytest.raises(HttpError):
        await server.get()


async def test_a_trailer_is_not_taken_for_a_header(server):
    server.reply = CHUNKED + b"0\r\ncontent-type: late\r\n\r\n"
    with await server.request() as response:
        assert (await response.read(), response.content_type) == (b"hello", "")


async def test_a_closed_port_is_told_from_a_dropped_connection(server):
    server.listener.close()
    with pytest.raises(NoConnection, match="cannot connect"):
        await server.get()


async def test_an_https_address_is_never_spoken_to_in_the_clear(server):
    server.session = Session(connect_timeout=0.1)
    server.url = server.url.replace("http", "https")
    with pytest.raises(NoConnection):
        await server.get()
    assert server.writers and not server.requests


async def test_the_path_keeps_its_prefix_and_a_header_stays_one_line(server):
    await server.get("/behind/proxy")
    assert server.requests[0].startswith(b"GET /behind/proxy/x HTTP/1.1\r\nhost: 127.0.0.1:")
    with pytest.raises(HttpError, match="control character"):
        await server.get(authorization="a\r\nx-priority: 1")


async def test_leaving_early_hangs_up_unless_the_answer_is_whole(server):
    server.reply = CHUNKED
    with await server.request():
        pass
    await until(lambda: not server.open)
    with await server.request() as response:
        response.skip_rest()
    server.reply = SIZED
    server.writers[-1].write(LAST_CHUNK)
    await until(lambda: response.complete)
    assert (await server.get(), len(server.writers)) == ((200, b"hello"), 2)


async def test_an_idle_connection_is_closed(server):
    server.session = Session(keep_alive=0.01)
    await server.get()
    await until(lambda: not server.open)
    assert (await server.get(), len(server.writers)) == ((200, b"hello"), 2)


async def test_a_reader_that_stops_holds_the_engine_back(server):
    size = 2**25
    server.reply = OK + b"content-length: %d\r\n\r\n" % size + bytes(size)
    with await server.request() as response:
        await until(lambda: response.unread > MAX_UNREAD_BYTES)
        for _ in range(200):
            await asyncio.sleep(0)
        assert response.unread < 2**20
        assert len(await response.read()) == size


@contextlib.asynccontextmanager
async def stream_with_callback(server, monkeypatch):
    """Give a response whose reader waits, the pieces that its callback took, and its socket."""
    connections, pieces = [], []
    made = Connection.connection_made
    server.reply = OK + b"transfer-encoding: chunked\r\n\r\n"
    with monkeypatch.context() as patch:
        patch.setattr(
            Connection, "connection_made", lambda *call: (connections.append(call[0]), made(*call))
        )
        response = await server.request()
    with response:
        response.on_piece = lambda piece: not pieces.append(piece)
        response.more()
        yield response, pieces, connections[0]


async def test_what_comes_in_one_turn_is_one_piece(server, monkeypatch):
    async with stream_with_callback(server, monkeypatch) as (_, pieces, connection):
        connection.data_received(b"1\r\na\r\n")
        connection.data_received(b"1\r\nb\r\n")
        await asyncio.sleep(0)
        assert pieces == [b"ab"]


async def test_a_piece_that_waits_for_its_callback_goes_to_the_reader_if_the_stream_ends(
    server, monkeypatch
):
    async with stream_with_callback(server, monkeypatch) as (response, pieces, connection):
        connection.data_received(b"1\r\na\r\n")
        connection.data_received(b"1\r\nb\r\n" + LAST_CHUNK)
        await asyncio.sleep(0)
        assert (pieces, await response.read()) == ([], b"ab")


async def test_a_flood_of_pieces_lets_the_loop_turn(server, monkeypatch):
    monkeypatch.setattr("router.engines.connection.PIECES_IN_A_TURN", 1)
    async with (
        stream_with_callback(server, monkeypatch) as (_, firsts, first),
        stream_with_callback(server, monkeypatch) as (_, seconds, second),
    ):
        first.data_received(b"1\r\na\r\n")
        second.data_received(b"1\r\nb\r\n")
        await asyncio.sleep(0)
        assert (firsts, seconds) == ([b"a"], [])
        await asyncio.sleep(0)
        assert seconds == [b"b"]
