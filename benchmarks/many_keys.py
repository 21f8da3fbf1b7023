"""Measures what 10,000 keys cost beside one: for each request, and when a config is applied.

    python -m benchmarks.many_keys

The routers and the loads are those of `tenancy_cost`. Each has one tenant with limits, and the
ledger. Every key has a name and an expiry, and the requests come from all the keys in turn. The
second table has the same with limits on every key. The exit status is 1 if many keys add over 5% in
either, or if putting a table in force holds a Router or a gateway for over 100 ms of CPU.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import itertools
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.fixed_fleet import FixedFleet, running
from benchmarks.tenancy_cost import (
    ADMIN_TOKEN,
    GATE,
    LIMITS,
    Child,
    key_of,
    print_costs,
    run_engine,
    run_router,
    started,
)
from router.config.keys import hash_of
from router.table import Report
from serving.config.file import parse_args
from serving.config.root import Config

MAX_ADDED_SHARE = 0.05
MAX_STALL = 0.1  # seconds
SETTLING = 2.0  # seconds in which the Router reads the ledger for budgets that are new
KEY_LIMITS = {"concurrency": 100, "requestsPerMinute": "1M", "tokensPerDay": "1T"}


def config(keys: int, limited: bool, engine: str) -> Config:
    terms = {"expires": "2999-01-01"} | ({"limits": KEY_LIMITS} if limited else {})
    listed = [
        {"name": name, "hash": hash_of(key_of(name).encode())} | terms for name in names(keys)
    ]
    args: dict[str, Any] = {
        "models": [{"name": "chat", "endpoints": [engine]}],
        "tenants": [{"name": "team", "keys": listed, "limits": LIMITS}],
        "flowControl": {"saturationController": GATE},
    }
    return parse_args(args)


def names(keys: int) -> list[str]:
    return [f"person-{number}" for number in range(keys)]


async def compare(
    routers: dict[str, Child], counts: dict[str, int], options: argparse.Namespace
) -> float:
    """Print the table of costs, and return the most that the last router adds to a load."""
    callers = {
        name: itertools.cycle({"authorization": f"Bearer {key_of(n)}"} for n in names(count))
        for name, count in counts.items()
    }
    shares = await print_costs(routers, callers, options)
    *_, many = routers
    admin = {"authorization": f"Bearer {ADMIN_TOKEN}"}
    url = f"{routers[many].url}/admin/usage?by=key"
    async with aiohttp.request("GET", url, headers=admin) as reply:
        print(f"\nThe ledger has billed {len((await reply.json())['rows']):,} keys.")
    return max(shares[many])


async def longest_stalls(keys: int, engine: str, ledger: Path) -> dict[str, float]:
    """Return the most CPU that one turn of the event loop takes, for each kind of new table.

    The Router and its gateway share the loop here. The Fleet, which parses the config, is a
    process of its own, so is left out.
    """
    fleet = FixedFleet(config(1, True, engine), [engine], "chat")
    first = await fleet.sync(Report(""))
    assert first
    many, one_more = (config(count, True, engine).routing() for count in (keys, keys + 1))
    changes = {f"{keys:,} keys arrive": many, "One more key": one_more, "Only engines": one_more}
    sent = {
        name: pickle.dumps(dataclasses.replace(first, version=version, config=routing))
        for version, (name, routing) in enumerate(changes.items(), start=2)
    }
    stalls = {}
    async with running(fleet, ledger) as (router, _):
        gc.freeze()  # as the Router's deployment does once it has started
        for name, table in sent.items():
            turns = [time.thread_time()]
            router.apply(pickle.loads(table))
            settled = asyncio.gather(router.gateways.until_applied(), asyncio.sleep(SETTLING))
            while not settled.done():
                turns.append(time.thread_time())
                await asyncio.sleep(0)
            stalls[name] = max(end - start for start, end in itertools.pairwise(turns))
    return stalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--requests", type=int, default=320, help="requests in each round")
    parser.add_argument("--clients", type=int, default=16, help="above 16, requests queue")
    options = parser.parse_args()
    counts = {"1 key": 1, "1 key, again": 1, f"{options.keys:,} keys": options.keys}
    shares = []
    with started(run_engine) as engine:
        for limited in (False, True):
            print(f"\nWith{'' if limited else 'out'} limits on each key:\n")
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
                routers = {}
                for name, count in counts.items():
                    settings = config(count, limited, engine.url)
                    router = started(run_router, settings, engine.url, Path(folder, name))
                    routers[name] = stack.enter_context(router)
                shares.append(asyncio.run(compare(routers, counts, options)))
        with tempfile.TemporaryDirectory() as folder:
            stalls = asyncio.run(longest_stalls(options.keys, engine.url, Path(folder, "usage.db")))
    print("\n| New table | Longest stall, ms of CPU |\n|---|---:|")
    for name, seconds in stalls.items():
        print(f"| {name} | {seconds * 1000:.0f} |")
    print(f"\nMany keys add at most {max(shares):+.1%}; the target is {MAX_ADDED_SHARE:.0%}.")
    sys.exit(0 if max(shares) <= MAX_ADDED_SHARE and max(stalls.values()) <= MAX_STALL else 1)


if __name__ == "__main__":
    main()
