"""`make demo`: runs Sluice on simulated engines, floods it, and opens the live page.

Two tenants send a little all the time, and three others flood in turn: one with long reasoning,
and two with many short requests. The page shows that the light tenants are still served quickly.
"""

import asyncio
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import yaml

from router.config.admin_token import TOKEN_VARIABLE
from serving.cli.client import AdminClient
from serving.cli.main import page_link
from serving.config.file import read_app

CONFIG = Path(__file__).parents[1] / "configs/demo.yaml"
BIN = Path(sys.executable).parent
START_TIMEOUT, STOP_TIMEOUT = 300, 60
MOST_OPEN = 50  # requests for each client, so that a slow machine is not swamped
CYCLE = 120  # seconds, after which the traffic repeats


@dataclass(frozen=True)
class Client:
    """One tenant's traffic, which is sent from `start` to `end` seconds into each cycle."""

    tenant: str
    rate: float  # requests a second
    start: float = 0
    end: float = CYCLE
    objective: str | None = None
    reasons: bool = False  # whether its answers are long enough to hold a slot for half a minute


CLIENTS = (
    Client("support", 0.5, objective="interactive"),
    Client("search", 0.5),
    Client("reasoner", 1.5, start=4, end=18, reasons=True),
    Client("crawler", 6, start=55, end=105),
    Client("reports", 3, start=70, end=100),
)


async def send(http: aiohttp.ClientSession, url: str, client: Client) -> None:
    """Send one streamed completion and read its answer. A failure is ignored."""
    headers = {"x-sluice-tenant": client.tenant}
    if client.objective:
        headers["x-sluice-objective"] = client.objective
    prompt = " ".join(str(random.randrange(1000)) for _ in range(30))
    body = {"model": "chat", "prompt": prompt, "max_tokens": random.randint(15, 35), "stream": True}
    if client.reasons:
        # The Router cannot resume a stream that has a penalty, so the engine must make the room.
        body |= {"max_tokens": random.randint(200, 350), "presence_penalty": 1.5}
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.post(f"{url}/v1/completions", json=body, headers=headers) as response:
            await response.read()


async def flood(url: str) -> None:
    """Send every client's traffic until cancelled."""
    began = time.monotonic()

    async def keep_sending(client: Client) -> None:
        open_slots = asyncio.Semaphore(MOST_OPEN)
        while True:
            await asyncio.sleep(random.expovariate(client.rate))
            if client.start <= (time.monotonic() - began) % CYCLE < client.end:
                await open_slots.acquire()
                request = tasks.create_task(send(http, url, client))
                request.add_done_callback(lambda _: open_slots.release())

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as http, asyncio.TaskGroup() as tasks:
        for client in CLIENTS:
            tasks.create_task(keep_sending(client))


def write_config(folder: Path) -> Path:
    """Write the demo's config with its own port and state, so it can run beside a real app."""
    document = yaml.safe_load(CONFIG.read_text())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        document["http_options"]["port"] = probe.getsockname()[1]
    document["applications"][0]["args"]["stateDir"] = str(folder / "state")
    file = folder / "app.yaml"
    file.write_text(yaml.safe_dump(document))
    return file


@contextlib.contextmanager
def serving(file: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run `sluice serve` for as long as the block lasts.

    It has a session of its own, so that it gets just one Ctrl-C, from here, and has time to clean
    up.
    """
    with log.open("w") as output:
        server = subprocess.Popen(
            [BIN / "sluice", "serve", file],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield server
    finally:
        server.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # the terminal may be gone
            print("\nStopping...", flush=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(STOP_TIMEOUT)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)


async def until_ready(url: str) -> None:
    async with asyncio.timeout(START_TIMEOUT), aiohttp.ClientSession() as http:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(f"{url}/ready") as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.25)


async def show(file: Path) -> None:
    """Wait for Sluice to be ready, then open the live page and start the traffic."""
    admin = AdminClient.find(read_app(file), None, None)
    await until_ready(admin.url)
    link = page_link(admin)
    print(f"The page:      {link}")
    print(f"In a terminal: {BIN / 'sluice'} status --watch --config {file}")
    print("reasoner fills every slot with long answers. Later, crawler and reports flood.")
    print("Watch search and support. Ctrl-C stops.", flush=True)
    await asyncio.gather(asyncio.to_thread(webbrowser.open, link), flood(admin.url))


async def run(file: Path, keep_going: Callable[[], bool]) -> None:
    """Run the demo for as long as `keep_going()` is true."""
    showing = asyncio.create_task(show(file))
    while keep_going():
        done, _ = await asyncio.wait([showing], timeout=0.2)
        if done:
            showing.result()  # raises if it has failed


def main() -> None:
    os.environ.pop(
        TOKEN_VARIABLE, None
    )  # the link is printed, so it must not hold a real app's token
    # A signal is only noted, so that it cannot cut the start or the clean-up short.
    stops: list[int] = []
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: stops.append(number))
    with tempfile.TemporaryDirectory(prefix="sluice-demo-") as folder:
        file, log = write_config(Path(folder)), Path(folder, "serve.log")
        print(f"Starting Ray and a simulated engine. The log is {log}", flush=True)
        with serving(file, log) as server, contextlib.suppress(TimeoutError):
            asyncio.run(run(file, lambda: not stops and server.poll() is None))
        if not stops:
            sys.exit(f"{log.read_text(errors='replace')[-4000:]}\nSluice is not running.")


if __name__ == "__main__":
    main()
