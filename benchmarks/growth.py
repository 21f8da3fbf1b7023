"""Measures how CPU time and peak memory grow when an input is ten times its usual size.

    python -m benchmarks.growth

Each case runs Sluice's own code on a request, an answer or a config, in this process and with no
network.
"""

import gc
import json
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import yaml

from router.relay.rewriter import Rewriter
from router.request.body import Body, Route
from router.request.caller import from_headers
from serving.config.file import ConfigError, parse_args, parse_documents

Work = Callable[[], object]  # what is timed

ROUNDS = 5
PACKET_BYTES = 2**14
CODE = 'if (a["b"]) { c(d, "e\\n"); }\n'  # full of quotes and brackets, which cost most to scan


def request_work(route: Route = Route.CHAT, **fields: Any) -> Work:
    """Return the work of parsing a request, and rewriting it for the engine."""
    data = json.dumps({"model": "m"} | fields).encode()
    return lambda: Body(route, data).for_engine("m")


def user_message(content: object) -> list[object]:
    return [{"role": "user", "content": content}]


def nested_request_work(depth: int) -> Work:
    content: object = ["text"] * 20_000
    for _ in range(depth):
        content = {"content": content}
    return request_work(messages=user_message(content))


def headers_work(count: int) -> Work:
    raw = [(b"x-%d" % number, b"value") for number in range(count)]
    return lambda: from_headers(raw)


def answer_work(data: bytes, stream: bool) -> Work:
    """Return the work of relaying an engine's answer, streamed or whole."""
    body = Body(Route.COMPLETIONS, b'{"model": "m", "prompt": ""}')

    def relay() -> None:
        rewriter = Rewriter(body)
        if stream:
            for start in range(0, len(data), PACKET_BYTES):
                rewriter.feed(data[start : start + PACKET_BYTES])
        else:
            assert rewriter.rewrite_whole(data)

    return relay


def completion(characters: int) -> bytes:
    return b'{"model":"m","choices":[{"index":0,"text":"%b"}]}' % (b"x" * characters)


def config_work(tenants: int, shared: bool = False, wrong: bool = False) -> Work:
    """Return the work of checking a config that has a model for every ten tenants.

    With `shared`, the tenants share their limits through a YAML alias. With `wrong`, each names a
    model that does not exist.
    """
    models = [{"name": f"model-{n}", "endpoints": ["http://a"]} for n in range(tenants // 10)]
    limits = {"concurrency": 8, "tokensPerMinute": "1M"}
    typo = "x" if wrong else ""
    listed = [
        {"name": f"t{n}", "models": [f"model-{n // 10}{typo}"], "limits": limits}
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
# Each case's usual size, and the function that makes its work for a given size.
CASES: dict[str, tuple[int, Callable[[int], Work]]] = {
    "Tokens of prose": (100_000, lambda n: request_work(messages=user_message("one " * n))),
    "Tokens of code": (
        100_000,
        lambda n: request_work(messages=user_message(CODE * (4 * n // len(CODE)))),
    ),
    "Token ids": (100_000, lambda n: request_work(Route.COMPLETIONS, prompt=[50_000] * n)),
    "Pictures of 4 MiB": (1, lambda n: request_work(messages=user_message([PICTURE] * n))),
    "Messages": (2_000, lambda n: request_work(messages=user_message("one " * 50) * n)),
    "Prompts in a list": (2_000, lambda n: request_work(Route.EMBEDDINGS, input=["one " * 50] * n)),
    "Levels around 20,000 parts": (10, nested_request_work),
    "Headers": (100, headers_work),
    "Events in a stream": (2_000, lambda n: answer_work(b"data: %b\n\n" % completion(4) * n, True)),
    "Bytes in one event": (10**6, lambda n: answer_work(b"data: %b\n\n" % completion(n), True)),
    "Lines in one event": (10**5, lambda n: answer_work(b"data: 123\n" * n + b"\n", True)),
    "Bytes in a whole answer": (10**6, lambda n: answer_work(completion(n), False)),
    "Tenants in a config": (200, config_work),
    "The same, with aliases": (200, lambda n: config_work(n, shared=True)),
    "The same, each with a wrong name": (200, lambda n: config_work(n, wrong=True)),
}


def cost(work: Work) -> tuple[float, float]:
    """Return the work's best time in ms, and its peak memory in MB.

    Tracing memory is slow, so that has a run of its own.
    """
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
        ms, mb = cost(make(usual))
        more_ms, more_mb = cost(make(10 * usual))
        figures = (f"{each:,.{2 if each < 1 else 1}f}" for each in (ms, more_ms, mb, more_mb))
        print(f"| {name} | {usual:,} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
