"""The paced engine, a fake vLLM that streams tokens on a clock, as an HTTP server.

    python -m benchmarks.relay.engine PORT

It shares the machine with the system under test, so it uses no web framework, to save CPU. As in
vLLM, each event is a write of its own, and `/metrics` is about 100 KB.
"""

import asyncio
import gc
import sys
from typing import cast

import httptools
import msgspec
import uvloop

from benchmarks.relay.answers import Pacer, decode_request

_STREAM = (
    b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_MODELS = b'{"object":"list","data":[{"id":"chat","object":"model","max_model_len":131072}]}'
# The cache is never full, so that no router has reason to hold a request back.
_GAUGES = b"""vllm:num_requests_running{engine="0",model_name="chat"} %d.0
vllm:num_requests_waiting{engine="0",model_name="chat"} 0.0
vllm:kv_cache_usage_perc{engine="0",model_name="chat"} 0.0
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100000000"} 1.0
"""
# These only pad `/metrics` to the size of vLLM's.
_HISTOGRAMS = b"".join(
    b'vllm:request_phase_%d_seconds_bucket{engine="0",le="%d.0",model_name="chat"} 0.0\n' % (n, le)
    for n in range(50)
    for le in range(24)
)


class EngineConnection(asyncio.Protocol):
    """One connection to the engine. It parses requests, and is the `Sink` for their answers."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._pacer.abort(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        path = self._path
        body = b"".join(self._body)
        self._path = b""
        self._body = []
        match path:
            case b"/v1/chat/completions":
                self._chat(body)
            case b"/metrics":
                self._reply(b"200 OK", _GAUGES % self._pacer.running + _HISTOGRAMS)
            case b"/v1/models":
                self._reply(b"200 OK", _MODELS)
            case _:
                self._reply(b"200 OK" if path == b"/health" else b"404 Not Found", b"")

    def send(self, event: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(event), event))

    def end(self) -> None:
        self._write(b"0\r\n\r\n")

    def _chat(self, body: bytes) -> None:
        try:
            request = decode_request(body)
        except msgspec.DecodeError as error:
            self._reply(b"400 Bad Request", str(error).encode())
        else:
            self._write(_STREAM)
            self._pacer.start(request, self)

    def _reply(self, status: bytes, body: bytes) -> None:
        self._write(b"HTTP/1.1 %b\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


async def listen(port: int) -> asyncio.Server:
    pacer = Pacer()
    loop = asyncio.get_running_loop()
    return await loop.create_server(
        lambda: EngineConnection(pacer), "127.0.0.1", port, backlog=4096
    )


async def _serve(port: int) -> None:
    await (await listen(port)).serve_forever()


if __name__ == "__main__":
    gc.freeze()
    uvloop.run(_serve(int(sys.argv[1])))
