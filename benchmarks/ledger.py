"""Measures the usage ledger at scale: a month's bill, and how fast several Routers can write.

    python -m benchmarks.ledger bill     # needs 2 GB of disk
    python -m benchmarks.ledger writers

`bill` fills a ledger with a month of made-up requests by SQL, since billing each would take
minutes. A Router then answers `/admin/usage` while it relays streams. Its gateway is in the same
process, so a stream feels whatever holds the Router up, which in a real app it does not. The
baseline is to sum the rows themselves, and each bill must equal that sum.

`writers` has several processes bill into one file. Each keeps its main thread as busy as `--busy`
says, as a Router's event loop would, since the ledger's thread must share the GIL with it.

The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import uvicorn
import uvloop
from aiohttp import web

from benchmarks.fixed_fleet import FixedFleet, running
from benchmarks.tenancy_cost import Child, started
from router.config.routing import Retention
from router.flow.config import NANOS, Prices, Tariff, TokenWeights
from router.gateway import GatewayApp
from router.usage import database
from router.usage.billing import Selection, Totals, UsageRow
from router.usage.ledger import UsageLedger
from serving.config.root import Config

MAX_BILL_SECONDS = 2.0
MAX_ADDED_GAP = 0.1  # seconds; a longer pause between tokens is a stall that a reader sees
ADMIN_TOKEN = "benchmark"
MONTH, DAYS = "2024-03", 31
TENANTS = 50
BILLS = ("tenant", "month,tenant,model", "month,tenant,key")
STREAMS = 8
TOKEN_INTERVAL = 0.02
TICK = 0.01


# A month's bill


def fill(path: Path, rows: int, keys: int) -> None:
    """Write a month in which each key uses two models on every day."""
    start = datetime.strptime(MONTH, "%Y-%m").replace(tzinfo=UTC).timestamp()
    sums = ", ".join(f"sum({column})" for column in Totals.__struct_fields__)
    with contextlib.closing(database.open_for_writing(path, 1, {})) as db:
        db.executescript(
            f"""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000;
            WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT {rows})
            INSERT INTO requests (ended, tenant, key, model, objective, outcome, request_id,
                input_tokens, cached_tokens, output_tokens, weighted_tokens, cost_nanos)
            SELECT {start} + n * {DAYS * database.SECONDS_PER_DAY / rows},
                'team-' || (n % {keys} % {TENANTS}), 'key-' || (n % {keys}),
                'model-' || (n / {keys} % 2), '', 'completed', hex(randomblob(16)),
                n % 3001, 0, n % 499, n % 3001 + n % 499, 150 * (n % 3001) + 600 * (n % 499)
            FROM numbers;
            INSERT INTO key_days
            SELECT '{MONTH}', date(CAST(ended AS INTEGER), 'unixepoch') AS day, tenant, model, '',
                key, count(*), count(*), 0, 0, 0, 0, sum(input_tokens), 0, sum(output_tokens), 0,
                sum(weighted_tokens), sum(cost_nanos)
            FROM requests GROUP BY tenant, key, model, day;
            INSERT INTO days SELECT day, tenant, model, '', {sums} FROM key_days GROUP BY 1, 2, 3;
            INSERT INTO listed SELECT DISTINCT tenant FROM days;
            INSERT INTO gpu_days SELECT DISTINCT day, model, 8 * 86400.0, 0.0 FROM days;
            PRAGMA journal_mode = WAL;
            """
        )


def run_engine(listener: socket.socket) -> None:
    """Serve an engine whose answers go on, at a steady pace, until their clients leave."""

    async def complete(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n')
                await asyncio.sleep(TOKEN_INTERVAL)
        return response

    async def healthy(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "chat"}]})

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/{any:.*}", healthy)])
    web.run_app(app, sock=listener, print=None, access_log=None)


def run_router(listener: socket.socket, engine: str, path: Path) -> None:
    async def serve() -> None:
        models = [{"name": "chat", "endpoints": [engine]}]
        keep_all = {"keepDays": "none", "maxRows": "none"}
        config = Config.model_validate({"models": models, "usage": keep_all})
        async with running(FixedFleet(config, [engine], "chat"), path, ADMIN_TOKEN) as (_, gateway):
            settings = uvicorn.Config(GatewayApp(gateway), lifespan="off", log_level="error")
            await uvicorn.Server(settings).serve([listener])

    uvloop.run(serve())


async def measure_bills(router: Child, costs: dict[str, int]) -> bool:
    """Print each bill's time and the longest gap in the streams beside it."""
    gaps: list[float] = []

    async def read_stream(http: aiohttp.ClientSession) -> None:
        body = {"model": "chat", "prompt": "Hello", "stream": True}
        async with http.post("/v1/completions", json=body) as reply:
            last = time.monotonic()
            async for _ in reply.content.iter_any():
                gaps.append(time.monotonic() - last)
                last = time.monotonic()

    async def longest_gap() -> float:
        await asyncio.sleep(0.5)
        longest = max(gaps)
        gaps.clear()
        return longest

    admin = {"authorization": f"Bearer {ADMIN_TOKEN}"}
    async with aiohttp.ClientSession(router.url, raise_for_status=True) as http:
        streams = [asyncio.create_task(read_stream(http)) for _ in range(STREAMS)]
        while len(gaps) < 50 * STREAMS:
            for failed in (await asyncio.wait(streams, timeout=0.1))[0]:
                raise RuntimeError("A stream has ended.") from failed.exception()
        await longest_gap()
        await asyncio.sleep(2)
        usual = await longest_gap()
        print(f"| No bill | | | | {usual * 1000:.0f} |")
        met = True
        for by in BILLS:
            began, cpu_before = time.monotonic(), router.cpu_seconds()
            query = {"on": MONTH, "by": by}
            async with http.get("/admin/usage", params=query, headers=admin) as reply:
                await reply.read()
            took, cpu = time.monotonic() - began, router.cpu_seconds() - cpu_before
            gap = await longest_gap()
            rows = (await reply.json())["rows"]
            billed = dict.fromkeys(costs, 0)
            for row in rows:
                billed[row["tenant"]] += round(row["cost"] * NANOS)
            if billed != costs:
                raise RuntimeError(f"The bill by {by} is not the sum of the rows.")
            print(f"| By {by} | {len(rows):,} | {took:.2f} | {cpu:.2f} | {gap * 1000:.0f} |")
            await longest_gap()  # reading that JSON held this process up
            met &= took < MAX_BILL_SECONDS and gap < usual + MAX_ADDED_GAP
        for stream in streams:
            stream.cancel()
    return met


def bill(path: Path, options: argparse.Namespace) -> bool:
    fill(path, options.rows, options.keys)
    began = time.monotonic()
    with database.reading(path) as db:
        costs = dict(db.execute("SELECT tenant, sum(cost_nanos) FROM requests GROUP BY tenant"))
    baseline = time.monotonic() - began
    print(f"{options.rows:,} requests of {options.keys:,} keys, {path.stat().st_size / 1e9:.1f} GB")
    print("| Bill | Lines | Seconds | CPU seconds | Longest gap between tokens, ms |")
    print("|---|---:|---:|---:|---:|")
    print(f"| Target | | < {MAX_BILL_SECONDS:g} | | < {MAX_ADDED_GAP * 1000:.0f} more |")
    print(f"| Baseline: the rows summed by tenant | {len(costs)} | {baseline:.2f} | | |")
    with started(run_engine) as engine, started(run_router, engine.url, path) as router:
        return asyncio.run(measure_bills(router, costs))


# Several writers


def open_ledger(path: Path) -> UsageLedger:
    ledger = UsageLedger(path)
    tariff = Tariff.of(TokenWeights(), Prices(input=0.15, output=0.6))
    ledger.configure(Retention(), [f"team-{n}" for n in range(TENANTS)], {"chat": tariff})
    return ledger


def write(path: Path, options: argparse.Namespace) -> tuple[int, int, float]:
    """Bill one Router's share of the rate. Return the rows billed and stored, and the CPU taken."""
    ledger = open_ledger(path)
    ledger.start()
    ids = itertools.count(random.getrandbits(62))
    began = time.monotonic()
    while (elapsed := time.monotonic() - began) < options.seconds:
        while (
            ledger.recorded < elapsed * options.rate / options.writers
            and not ledger.status()["lostRequests"]
        ):
            key, number = random.randrange(options.keys), next(ids)
            row = UsageRow(
                time.time(), f"team-{key % TENANTS}", "chat", id=number, key=f"key-{key}"
            )
            row.input_tokens, row.output_tokens, row.request_id = 900, 200, f"{number:032x}"
            ledger.record(row)
        while time.monotonic() < began + elapsed + TICK * options.busy:
            pass
        time.sleep(max(began + elapsed + TICK - time.monotonic(), 0))
    figures = ledger.recorded, on_disk(ledger), time.process_time() - time.thread_time()
    ledger.close()
    return figures


def on_disk(ledger: UsageLedger) -> int:
    return ledger.recorded - int(ledger.status()["unwritten"])


def writers(path: Path, options: argparse.Namespace) -> bool:
    with multiprocessing.get_context("spawn").Pool(options.writers) as pool:
        each = pool.starmap(write, [(path, options)] * options.writers, chunksize=1)
    billed, stored, cpu = map(sum, zip(*each, strict=True))
    print(f"{options.writers} writers were given {billed / options.seconds:,.0f} rows a second.")
    print(
        f"They stored {stored / options.seconds:,.0f}, at {cpu / stored * 1e6:.0f} µs of CPU each."
    )
    behind = (billed - stored) / options.rate
    print(f"At the end they were {behind:.1f} s behind; the target is under 1 s.")
    began = time.monotonic()
    with contextlib.closing(open_ledger(path)) as ledger:
        recent = ledger.extract(Selection(), with_recent=True).recent
    print(f"A new Router read {len(recent):,} recent rows in {time.monotonic() - began:.2f} s.")
    return bool(behind < 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["bill", "writers"])
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=10_000_000, help="in the month")
    parser.add_argument("--writers", type=int, default=6)
    parser.add_argument("--rate", type=int, default=20_000, help="rows a second, over all writers")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument(
        "--busy", type=float, default=0.1, help="a share of each main thread's time"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure = bill if options.what == "bill" else writers
        met = measure(Path(folder, database.FILE_NAME), options)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
