"""CPU time and peak memory at a usual size and at ten times that: `python -m benchmarks.growth`.

Each case runs the product's own code in this process, with no network.
"""

import asyncio
import gc
import json
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import yaml

from router.api.inference import read_body
from router.config.bounds import DEFAULT_BOUNDS
from router.relay.rewriter import Rewriter
from router.request.body import Body, Route
from router.request.caller import from_headers
from serving.config.file import ConfigError, parse_args, parse_documents

Work = Callable[[], object]

ROUNDS = 5
PACKET = 2**14
CODE = 'if (a["b"]) { c(d, "e\\n"); }\n'  # quotes and brackets are what the measuring looks at


def request(route: Route = Route.CHAT, **fields: Any) -> Work:
    """From the packets that arrive to the bytes for the engine."""
    data = json.dumps({"model": "m"} | fields).encode()

    async def take_in() -> None:
        starts = iter(range(0, len(data), PACKET))

        async def receive() -> dict[str, Any]:
            end = (start := next(starts)) + PACKET
            return {"type": "http.request", "body": data[start:end], "more_body": end < len(data)}

        body = Body(route, await read_body({"headers": []}, receive, DEFAULT_BOUNDS))
        assert not body.media_urls
        body.for_engine("m")

    return lambda: _LOOP.run_until_complete(take_in())


def saying(content: object) -> list[object]:
    return [{"role": "user", "content": content}]


def nested(depth: int) -> Work:
    content: object = ["text"] * 20_000
    for _ in range(depth):
        content = {"content": content}
    return request(messages=saying(content))


def headers(count: int) -> Work:
    raw = [(b"x-%d" % number, b"value") for number in range(count)]
    return lambda: from_headers(raw)


def answer(data: bytes, stream: bool) -> Work:
    body = Body(Route.COMPLETIONS, b'{"model": "m", "prompt": ""}')

    def relay() -> None:
        rewriter = Rewriter(body)
        if not stream:
            assert rewriter.whole(data)
        for start in range(0, len(data) * stream, PACKET):
            rewriter.feed(data[start : start + PACKET])

    return relay


def choice(characters: int) -> bytes:
    return b'{"model":"m","choices":[{"index":0,"text":"%b"}]}' % (b"x" * characters)


def config(tenants: int, shared: bool = False, wrong: bool = False) -> Work:
    """A model for every ten tenants."""
    models = [{"name": f"model-{n}", "endpoints": ["http://a"]} for n in range(tenants // 10)]
    limits = {"concurrency": 8, "tokensPerMinute": "1M"}
    listed = [
        {"name": f"t{n}", "models": [f"model-{n // 10}{'x' * wrong}"], "limits": limits}
        | ({} if shared else {"limits": dict(limits)})
        for n in range(tenants)
    ]
    data = yaml.dump({"models": models, "tenants": listed}, Dumper=yaml.CSafeDumper).encode()

    def check() -> None:
        try:
            parse_args(parse_documents(data, "file")[0]).routing()
        except ConfigError:
            assert wrong

    return check


PICTURE = {"image_url": {"url": "data:image/png;base64," + "A" * 4 * 2**20}}
CASES: dict[str, tuple[int, Callable[[int], Work]]] = {
    "Tokens of prose": (100_000, lambda n: request(messages=saying("one " * n))),
    "Tokens of code": (100_000, lambda n: request(messages=saying(CODE * (4 * n // len(CODE))))),
    "Token ids": (100_000, lambda n: request(Route.COMPLETIONS, prompt=[50_000] * n)),
    "Pictures of 4 MiB": (1, lambda n: request(messages=saying([PICTURE] * n))),
    "Messages": (2_000, lambda n: request(messages=saying("one " * 50) * n)),
    "Prompts in a list": (2_000, lambda n: request(Route.EMBEDDINGS, input=["one " * 50] * n)),
    "Levels around 20,000 parts": (10, nested),
    "Headers": (100, headers),
    "Events in a stream": (2_000, lambda n: answer(b"data: %b\n\n" % choice(4) * n, True)),
    "Bytes in one event": (10**6, lambda n: answer(b"data: %b\n\n" % choice(n), True)),
    "Lines in one event": (10**5, lambda n: answer(b"data: 123\n" * n + b"\n", True)),
    "Bytes in a whole answer": (10**6, lambda n: answer(choice(n), False)),
    "Tenants in a config": (200, config),
    "The same, with aliases": (200, lambda n: config(n, shared=True)),
    "The same, each with a wrong name": (200, lambda n: config(n, wrong=True)),
}
_LOOP = asyncio.new_event_loop()


def cost(work: Work) -> tuple[float, float]:
    """The best time in ms, and the peak in MB. Tracing is slow, so it has a run of its own."""
    times = []
    for _ in range(ROUNDS):
        gc.collect()
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1000 * min(times), peak / 1e6


def main() -> None:
    print("| Size | Usual | ms | ms at 10 times | MB | MB at 10 times |\n|---|" + "--:|" * 5)
    for name, (usual, make) in CASES.items():
        (ms, mb), (more_ms, more_mb) = cost(make(usual)), cost(make(10 * usual))
        figures = (f"{each:,.{1 + (each < 1)}f}" for each in (ms, more_ms, mb, more_mb))
        print(f"| {name} | {usual:,} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
