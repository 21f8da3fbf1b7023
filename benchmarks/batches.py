"""Runs a job of 100,000 lines and one of 1,000,000 through a live app, beside a tenant's streams.

    python -m benchmarks.batches [--lines 100000 1000000] [--line-bytes 500]

The engine is a stand-in that answers a line at once, so the figures are Sluice's own costs. Each
job goes through `sluice batch run`: upload, validation, every line, and the download.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.processes import Server, free_port, prepare_to_run_servers, started
from benchmarks.relay.systems import sluice

TIME_TARGET = 1.1  # times the ratio of the lines
MEMORY_TARGET = 100  # MB over idle
STALL = 0.25  # seconds between two tokens, which come every `TOKEN_INTERVAL`
TOKEN_INTERVAL = 0.02
STREAMS = 4
IDLE_SECONDS = 5

_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
_CHOICE = {"index": 0, "text": "word " * 20, "finish_reason": "stop"}
_ANSWER = json.dumps({"model": "chat", "choices": [_CHOICE], "usage": _USAGE}).encode()
# The processes that a job passes through, by a part of their command lines.
_PROCESSES = {
    ":Batches": "Batches",
    "router.batches.plan": "Batches",
    ":Gateway": "gateway",
    ":Router": "Router",
    "haproxy -": "HAProxy",
}


@dataclass
class Measured:
    """What was seen during one job, or while there was none."""

    seconds: float = 0.0
    peak: Counter[str] = field(default_factory=Counter)  # MB, by process and in "all"
    longest_gap: float = 0.0  # between two tokens of a stream
    longest_ttft: float = 0.0


async def _complete(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    if not body.get("stream"):
        return web.Response(body=_ANSWER, content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for left in reversed(range(body["max_tokens"])):
        choice = {"index": 0, "text": "a", "finish_reason": None if left else "length"}
        await response.write(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode())
        await asyncio.sleep(TOKEN_INTERVAL)
    await response.write(b"data: [DONE]\n\n")
    return response


async def _healthy(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "chat"}]})


def _serve_engine(port: int) -> None:
    app = web.Application()
    app.router.add_post("/v1/completions", _complete)
    app.router.add_get("/{path:health|v1/models}", _healthy)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())


def _write_input(file: Path, lines: int, line_bytes: int) -> None:
    with file.open("w") as out:
        for n in range(lines):
            prompt = f"Task {n % 50}. ".ljust(line_bytes - 130, "x") + str(n)
            body = {"model": "chat", "prompt": prompt, "max_tokens": 20}
            line = {"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=out)


def _check_output(file: Path, lines: int) -> None:
    with file.open() as results:
        ids = sorted(int(json.loads(line)["custom_id"]) for line in results)
    if ids != list(range(lines)):
        sys.exit(
            f"Of {lines:,} lines, {len(set(ids)):,} have results, of which there are {len(ids):,}."
        )


async def _stream(http: aiohttp.ClientSession, seen: Measured) -> None:
    body = {"model": "chat", "prompt": "Hello", "stream": True, "max_tokens": 100}
    while True:
        sent = time.monotonic()
        async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
            await response.content.readany()
            last = time.monotonic()
            seen.longest_ttft = max(seen.longest_ttft, last - sent)
            async for _ in response.content.iter_any():
                seen.longest_gap = max(seen.longest_gap, time.monotonic() - last)
                last = time.monotonic()


def _megabytes(server: Server) -> Counter[str]:
    used = Counter[str]()
    for process in server.process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if name := next((v for k, v in _PROCESSES.items() if k in command), None):
                used[name] += process.memory_info().rss // 10**6
    return used + Counter(all=used.total())


async def _measure(server: Server, argv: list[object]) -> Measured:
    """Run a command, with another tenant's streams beside it."""
    seen = Measured()
    headers = {"x-sluice-tenant": "chat"}
    async with aiohttp.ClientSession(server.url, headers=headers) as http:
        streams = [asyncio.create_task(_stream(http, seen)) for _ in range(STREAMS)]
        start = time.monotonic()
        running = asyncio.create_task(
            asyncio.to_thread(subprocess.run, list(map(str, argv)), env=server.env, check=True)
        )
        while not (await asyncio.wait([running], timeout=0.5))[0]:
            seen.peak |= await asyncio.to_thread(_megabytes, server)
        seen.seconds = time.monotonic() - start
        running.result()
        for stream in streams:
            if not stream.cancel():
                stream.result()
    return seen


def _report(idle: Measured, jobs: dict[int, Measured]) -> bool:
    """Print the figures beside their targets, and return whether all are met."""
    print("| Lines | Seconds | Lines a second | MB over idle | Longest gap | Longest TTFT |")
    print("|---:|---:|---:|---|---:|---:|")
    print(f"| none | | | | {idle.longest_gap:.2f} s | {idle.longest_ttft:.2f} s |")
    for lines, job in jobs.items():
        each = ", ".join(f"{k} {v - idle.peak[k]}" for k, v in job.peak.items() if k != "all")
        print(
            f"| {lines:,} | {job.seconds:.1f} | {lines / job.seconds:,.0f} |"
            f" {job.peak['all'] - idle.peak['all']} ({each}) |"
            f" {job.longest_gap:.2f} s | {job.longest_ttft:.2f} s |"
        )
    few, many = min(jobs), max(jobs)
    figures = {
        "Time, times the smallest job's": (
            jobs[many].seconds / jobs[few].seconds,
            TIME_TARGET * many / few,
        ),
        "MB over idle": (
            max(j.peak["all"] for j in jobs.values()) - idle.peak["all"],
            MEMORY_TARGET,
        ),
        "Longest gap in a stream, s": (max(j.longest_gap for j in jobs.values()), STALL),
    }
    print()
    for name, (value, target) in figures.items():
        print(
            f"{name}: {value:.3g}; at most {target:.3g}: {'met' if value <= target else 'MISSED'}"
        )
    return all(value <= target for value, target in figures.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches")
    parser.add_argument("--lines", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--line-bytes", type=int, default=500)
    parser.add_argument("--engine", type=int, metavar="PORT", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine:
        return _serve_engine(options.engine)
    prepare_to_run_servers()
    port = free_port()
    with contextlib.ExitStack() as stack:
        argv = [sys.executable, "-m", "benchmarks.batches", "--engine", port]
        engine = stack.enter_context(started(argv, port))
        engine.wait_for("/health")
        server = stack.enter_context(sluice(engine))
        server.wait_for("/v1/batches")
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "in.jsonl")
        idle = asyncio.run(_measure(server, ["sleep", IDLE_SECONDS]))
        command = [sys.executable, "-c", "from serving.cli.main import app; app()"]
        jobs = {}
        for lines in options.lines:
            _write_input(file, lines, options.line_bytes)
            run: list[object] = [*command, "batch", "run", file, "--url", server.url]
            jobs[lines] = asyncio.run(_measure(server, run))
            _check_output(file.with_suffix(".results.jsonl"), lines)
    sys.exit(not _report(idle, jobs))


if __name__ == "__main__":
    main()
