import asyncio
import errno
import socket

import pytest
import uvicorn
import uvloop

from router import ray_compat
from router.ray_compat import Listener, accept_eagerly

REQUEST = b"GET / HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"


async def hello(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


def bound(kind=socket.socket):
    sock = kind()
    sock.bind(("127.0.0.1", 0))
    return sock


@pytest.mark.parametrize("run", [uvloop.run, asyncio.run])
def test_uvicorn_serves_a_burst_beyond_its_backlog_and_stops_listening_when_told(run):
    async def scenario():
        accept_eagerly()
        address = (sock := bound()).getsockname()
        server = uvicorn.Server(uvicorn.Config(hello, lifespan="off", log_config=None, backlog=2))
        serving = asyncio.create_task(server.serve([sock]))  # as Serve starts it
        while not server.started:
            await asyncio.sleep(0.01)
        # The loop stands still meanwhile, so uvicorn's own backlog would time these out.
        clients = [socket.create_connection(address, timeout=5) for _ in range(50)]
        for client in clients:
            client.sendall(REQUEST)
        for client in clients:
            with client:
                assert (await asyncio.to_thread(client.recv, 99)).startswith(b"HTTP/1.1 204")
        server.should_exit = True
        await serving
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)

    run(scenario())


async def test_the_kernels_queue_is_emptied_before_the_first_connection_is_opened():
    left_in_the_kernel = asyncio.Future()

    class Look(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()
            if not left_in_the_kernel.done():
                try:
                    left_in_the_kernel.set_result(sock.accept())
                except BlockingIOError:
                    left_in_the_kernel.set_result(None)

    with bound() as sock:
        server = Listener(Look, sock)
        for _ in range(50):
            socket.create_connection(sock.getsockname()).close()
        assert await left_in_the_kernel is None
        server.close()
        await server.wait_closed()


async def test_it_accepts_again_after_running_out_of_files(monkeypatch):
    monkeypatch.setattr(ray_compat, "OUT_OF_FILES_PAUSE", 0.01)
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

    with bound(Exhausted) as sock:
        server = Listener(Opened, sock)
        with socket.create_connection(sock.getsockname()):
            await opened.wait()
        server.close()
        await server.wait_closed()
    assert not errors
