"""A gateway's own HTTP server, and the socket that it shares, spoken to in raw HTTP."""

import asyncio
import contextlib
import errno
import json
import shutil
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from router.acceptor import Acceptor
from router.api.listener import Listener, Mount
from router.api.shared_socket import SharedSocket, keep_spare
from router.config.bounds import Bounds
from tests.router.rig import until

GET = b"GET /a HTTP/1.1\r\nhost: x\r\n\r\n"


def post(body, headers=b"", path=b"/a"):
    head = b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n" % (path, len(body))
    return head + headers + b"\r\n" + body


async def reply(send, body, status=200):
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    await reply(send, body or f"{scope['root_path']} {scope['path']}".encode())


async def begin_stream(send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"first", "more_body": True})


class Client:
    """One connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def ask(self, request):
        self.writer.write(request)
        return await self.response()

    async def response(self):
        """Return the status, the headers, and the body if it has a length."""
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        headers = dict(line.split(": ", 1) for line in lines)
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        return int(first.split()[1]), headers, body


class Site:
    """A listening socket, on which a test starts listeners and opens connections."""

    def __init__(self, stack):
        self._stack = stack
        self.socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def serve(self, app=echo, bounds=None, **mount):
        sock = self._stack.enter_context(self.socket.dup())
        bounds = Bounds(**bounds or {})
        listener = Listener(app, sock, lambda: bounds, Mount(**mount), sweep_interval=0.01)
        self._stack.push_async_callback(listener.close)
        return listener

    async def connect(self, **options):
        client = Client(*await asyncio.open_connection(*self.socket.getsockname(), **options))
        self._stack.callback(client.writer.transport.abort)
        return client


@pytest.fixture
async def site():
    async with contextlib.AsyncExitStack() as stack:
        yield Site(stack)


# Reading requests


async def test_one_connection_carries_pipelined_chunked_and_large_requests_in_order(site):
    site.serve()
    client = await site.connect()
    chunked = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\nb\r\n1\r\nc\r\n0\r\n\r\n"
    large = bytes(range(256)) * 8000
    client.writer.write(post(b"a") + chunked + post(large) + post(b"d"))
    assert [(await client.response())[2] for _ in range(4)] == [b"a", b"bc", large, b"d"]


async def test_a_request_that_closes_its_connection_is_answered_whatever_follows_it(site):
    site.serve()
    client = await site.connect()
    assert (await client.ask(post(b"a", b"connection: close\r\n") + GET))[::2] == (200, b"a")
    assert await client.reader.read() == b""


async def test_a_client_that_asks_is_told_to_continue(site):
    site.serve()
    client = await site.connect()
    assert (await client.ask(post(b"abc", b"expect: 100-continue\r\n")[:-3]))[0] == 100
    assert (await client.ask(b"abc"))[2] == b"abc"


async def test_an_offer_of_http_2_as_from_javas_client_is_ignored(site):
    site.serve()
    client = await site.connect()
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAE\r\n"
    for body in (b"one", b"two"):
        assert (await client.ask(post(body, offer)))[2] == body


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (post(b"a", b"content-length: 2\r\n"), 400),
        (post(b"a", b"transfer-encoding: chunked\r\n"), 400),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nendless: " + b"x" * 2**20, 431),
        (post(b"a", b"a: b\r\n" * 2000), 431),
    ],
    ids=range(6),
)
async def test_what_is_not_http_or_has_too_large_a_head_gets_an_error_and_a_close(
    site, request_bytes, status
):
    site.serve()
    client = await site.connect()
    got, _, body = await client.ask(request_bytes)
    assert got == status and json.loads(body)["error"]["message"]
    assert await client.reader.read() == b""


@pytest.mark.parametrize("headers", [b"", b"connection: close\r\n"])
async def test_a_client_that_sends_all_of_a_refused_body_can_still_read_why(site, headers):
    site.serve(lambda scope, receive, send: reply(send, b"too large", 413))
    client = await site.connect()
    client.writer.write(post(b"x" * 2**23, headers))
    await client.writer.drain()
    assert (await client.response())[::2] == (413, b"too large")


@pytest.mark.parametrize("headers", [b"", b"connection: close\r\n"])
async def test_a_refused_body_may_take_long_to_send_but_may_not_trickle(site, headers, monkeypatch):
    seconds = 0
    monkeypatch.setattr("router.api.connection.now", lambda: seconds)
    listener = site.serve(lambda scope, receive, send: reply(send, b"", 413), keep_alive_timeout=90)
    client = await site.connect()
    head = b"POST / HTTP/1.1\r\ncontent-length: 999999999\r\n%b\r\n" % headers
    assert (await client.ask(head))[0] == 413
    (connection,) = listener.connections

    def send_for_200_seconds(piece):
        nonlocal seconds
        for _ in range(20):
            seconds += 10
            connection.data_received(piece)
            connection.close_if_idle(90)

    send_for_200_seconds(b"x" * 2**20)
    assert not connection.transport.is_closing()
    send_for_200_seconds(b"x")
    assert connection.transport.is_closing()


async def test_a_body_is_read_no_faster_than_the_app_takes_it(site):
    sizes = []

    async def app(scope, receive, send):
        while (message := await receive())["more_body"]:
            sizes.append(len(message["body"]))
            for _ in range(10):
                await asyncio.sleep(0)
        await reply(send, b"")

    site.serve(app)
    await (await site.connect()).ask(post(b"x" * 2**23))
    assert max(sizes) < 2**19


# Writing responses


async def test_every_response_has_the_requests_id(site):
    site.serve()
    client = await site.connect()
    assert (await client.ask(post(b"a", b"X-Request-Id: mine\r\n")))[1]["x-request-id"] == "mine"
    assert len({(await client.ask(GET))[1]["x-request-id"] for _ in range(2)}) == 2


async def test_a_head_request_gets_no_body_and_http_1_0_no_chunks(site):
    async def app(scope, receive, send):
        await begin_stream(send)
        await send({"type": "http.response.body", "body": b" last"})

    site.serve(app)
    client = await site.connect()
    assert (await client.ask(b"HEAD / HTTP/1.1\r\n\r\n"))[0] == 200
    assert (await client.ask(b"GET / HTTP/1.0\r\n\r\n"))[1]["connection"] == "close"
    assert await client.reader.read() == b"first last"


async def test_an_app_that_fails_gives_a_500_or_a_stream_with_no_end(site):
    async def app(scope, receive, send):
        if scope["path"] == "/stream":
            await begin_stream(send)
        if scope["path"] == "/split":
            await send({"type": "http.response.start", "status": 200, "headers": [(b"a", b"\n")]})
            await send({"type": "http.response.body"})
        raise RuntimeError

    site.serve(app)
    client = await site.connect()
    paths = (b"/", b"/split", b"/stream")
    assert [(await client.ask(post(b"", path=path)))[0] for path in paths] == [500, 500, 200]
    assert await client.reader.read() == b"5\r\nfirst\r\n"


async def test_a_connection_is_closed_if_it_never_ends_a_head_or_never_reads_its_answer(site):
    bounds = {"sendTimeout": 0.05}
    listener = site.serve(
        lambda *call: reply(call[2], b"x" * 2**24), bounds, keep_alive_timeout=0.2
    )
    slow, deaf = await site.connect(), await site.connect()
    deaf.writer.write(GET + GET)
    slow.writer.write(GET[:-2])
    with contextlib.suppress(ConnectionError):
        assert await slow.reader.read() == b""
    await until(lambda: not listener.connections)


async def test_a_connection_past_the_limit_is_refused_until_another_closes(site):
    listener = site.serve()
    listener.max_connections = 1
    first = await site.connect()
    await first.ask(GET)
    second = await site.connect()
    assert (await second.ask(GET))[0] == 503
    first.writer.close()
    second.writer.close()
    await until(lambda: not listener.connections)
    assert (await (await site.connect()).ask(GET))[0] == 200


# Serve's settings


async def test_the_app_is_served_under_its_current_prefix_beside_the_proxys_own_routes(site):
    prefixes = ["/llm"]
    site.serve(route_prefix=lambda: prefixes[-1], root_path="/outer")
    client = await site.connect()

    async def get(path):
        return (await client.ask(post(b"", path=path)))[::2]

    assert await get(b"/llm/a%20b?c") == (200, b"/outer/llm /outer/llm/a b")
    assert [(await get(path))[0] for path in (b"/llm", b"/llms", b"/a")] == [200, 404, 404]
    assert await get(b"/-/healthz") == (200, b"success")
    prefixes.append("/")
    assert await get(b"/a") == (200, b"/outer /outer/a")
    assert await get(b"/-/routes") == (200, b'{"/":"sluice"}')


@pytest.mark.parametrize(
    ("setting", "headers"), [(0.01, b""), (None, b"x-request-timeout-seconds: 0.01\r\n")]
)
async def test_serves_request_timeout_applies(site, setting, headers):
    site.serve(lambda *_: asyncio.Event().wait(), request_timeout=setting)
    assert (await (await site.connect()).ask(post(b"", headers)))[0] == 408


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
async def test_tls_is_served_even_beside_a_handshake_that_never_ends(site, tmp_path):
    pem = tmp_path / "both.pem"
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    site.serve(tls=context)
    await site.connect()
    trusting = ssl.create_default_context(cafile=pem)
    client = await site.connect(ssl=trusting, server_hostname="localhost")
    assert (await client.ask(post(b"secret")))[2] == b"secret"


# Handing over


async def test_a_retiring_listener_finishes_its_stream_and_takes_one_more_request_on_each_link(
    site,
):
    finish = asyncio.Event()

    async def old_app(scope, receive, send):
        if scope["method"] == "POST":
            await reply(send, b"old")
            return
        await begin_stream(send)
        await finish.wait()
        await send({"type": "http.response.body"})

    old = site.serve(old_app)
    streaming, idle = await site.connect(), await site.connect()
    await streaming.ask(GET)
    await idle.ask(post(b""))
    retiring = asyncio.create_task(old.retire(grace=60))
    await until(lambda: old.retiring)

    newcomer = await site.connect()  # it waits in the socket's queue
    newcomer.writer.write(post(b"new"))
    site.serve()
    assert (await newcomer.response())[2] == b"new"

    finish.set()
    await streaming.reader.readuntil(b"0\r\n\r\n")
    assert not retiring.done()
    for client in (idle, streaming):
        _, headers, body = await client.ask(post(b""))
        assert (body, headers["connection"]) == (b"old", "close")
    await retiring


async def test_a_listener_that_gives_up_waits_for_no_idle_connection(site):
    listener = site.serve()
    client = await site.connect()
    await client.ask(GET)
    await listener.retire(grace=600, give_up=lambda: True)
    assert await client.reader.read() == b""


# Accepting


async def test_the_kernels_queue_is_emptied_before_the_first_connection_is_opened(site):
    left_in_the_kernel, opened = [], []

    class Look(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()
            opened.append(self)
            with contextlib.suppress(BlockingIOError):
                left_in_the_kernel.append(site.socket.accept())

    acceptor = Acceptor(Look, site.socket)
    for _ in range(100):
        socket.create_connection(site.socket.getsockname()).close()
    await until(lambda: opened)
    acceptor.close()
    await acceptor.wait_closed()
    assert (len(opened), left_in_the_kernel) == (100, [])


async def test_connections_are_accepted_again_after_running_out_of_files():
    errors, opened = [OSError(errno.EMFILE, "Too many open files")], asyncio.Event()

    class Exhausted(socket.socket):
        def accept(self):
            if errors:
                raise errors.pop()
            return super().accept()

    class Opened(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()
            opened.set()

    with Exhausted() as sock:
        sock.bind(("127.0.0.1", 0))
        acceptor = Acceptor(Opened, sock, out_of_files_pause=0.01)
        with socket.create_connection(sock.getsockname()):
            await opened.wait()
        acceptor.close()
        await acceptor.wait_closed()
    assert not errors


# Sharing the socket


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # pytest's is too long for a socket
        yield Path(short, "port")


async def test_a_connection_outlasts_the_gateway_that_opened_the_port_while_there_is_a_spare(
    folder,
):
    first = await SharedSocket.open(folder, "127.0.0.1", 0)
    address = first.socket.getsockname()
    spare = asyncio.create_task(keep_spare(folder, interval=0.01))
    await until(lambda: len(list(folder.iterdir())) == 2)
    first.close()
    (folder / "gdead").touch()  # as a gateway that is killed leaves its file
    with socket.create_connection(address) as client:
        second = await SharedSocket.open(folder, *address)
        accepted, peer = await asyncio.get_running_loop().sock_accept(second.socket)
        assert peer == client.getsockname()
    accepted.close()
    second.close()
    spare.cancel()
    await asyncio.wait([spare])


async def test_the_spare_is_dropped_if_no_gateway_comes_back(folder):
    gateway = await SharedSocket.open(folder, "127.0.0.1", 0)
    address = gateway.socket.getsockname()
    spare = asyncio.create_task(keep_spare(folder, interval=0.01, lifetime=0))
    await until(lambda: len(list(folder.iterdir())) == 2)
    gateway.close()
    await until(lambda: not list(folder.iterdir()))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    spare.cancel()
    await asyncio.wait([spare])


async def test_another_apps_port_is_not_shared(folder):
    ours = await SharedSocket.open(folder, "127.0.0.1", 0)
    with pytest.raises(OSError, match=r"already in use.*proxy_location: HeadOnly"):
        await SharedSocket.open(folder.with_name("other"), *ours.socket.getsockname(), timeout=0)
    ours.close()


async def test_a_folder_that_others_can_enter_is_refused(folder):
    folder.mkdir()
    folder.chmod(0o755)
    with pytest.raises(PermissionError):
        await SharedSocket.open(folder, "127.0.0.1", 0)
