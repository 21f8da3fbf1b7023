"""Runs the step model in real time, and hands a prefill's KV blocks to another engine.

Split prefill and decode follow vLLM's NixlConnector. The prefill engine keeps a prompt's blocks
under a lease, and replies with `kv_transfer_params` that say where they are. They are freed when a
decode engine takes them, or when the lease runs out. Three things differ from vLLM:

- The blocks are taken over HTTP, not over a side channel.
- They are taken when the decode arrives, not when it is scheduled, so no lease needs renewing.
- A decode with no matching prefill is rejected, so that a router's mistake shows.
"""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from router.engine_protocol import EngineReport
from serving.arbiter import Arbiter
from serving.simulated import protocol
from serving.simulated.options import KvTransferConfig
from serving.simulated.protocol import KvTransferParams, NotFound, TransferFailed
from serving.simulated.scheduler import FRONT_END_MS, Scheduler, SchedulerLimits, Sequence

# Timers fire late, so the following steps make up for it; but a long stall must not end in a burst.
MAX_CATCH_UP_SECONDS = 0.05

TAKE_PATH = "/kv/take"  # where a decode engine takes a prefill's blocks
TAKE_TIMEOUT = aiohttp.ClientTimeout(total=10)


class RealTimeEngine:
    """Runs the step model on the event loop, sleeping for as long as each step takes."""

    def __init__(self, limits: SchedulerLimits, speed: float, plugin: bool = True) -> None:
        self.scheduler = Scheduler(limits, Arbiter() if plugin else None)
        self._seconds_per_ms = 0.001 / speed
        self._listeners: dict[Sequence, Callable[[], None]] = {}
        self._changed = asyncio.Event()
        self._report = EngineReport()  # the latest
        self._report_readers: set[asyncio.Event] = set()  # each is set while it has one to read

    async def run(self) -> None:
        """Run steps whenever there is work, until this task is cancelled."""
        while True:
            await self._changed.wait()
            await self._run_until_idle()
            self._changed.clear()

    async def generate(self, sequences: list[Sequence]) -> AsyncGenerator[int, None]:
        """Run the sequences, and yield for each token the index of its sequence.

        Closing the generator early aborts them all.
        """
        await asyncio.sleep(FRONT_END_MS * self._seconds_per_ms)
        tokens: asyncio.Queue[int] = asyncio.Queue()
        for index, sequence in enumerate(sequences):
            self.scheduler.add(sequence, asyncio.get_running_loop().time())
            self._listeners[sequence] = partial(tokens.put_nowait, index)
        self._changed.set()
        output_tokens = sum(each.max_length - each.prompt_tokens for each in sequences)
        try:
            for _ in range(output_tokens):
                yield await tokens.get()
        except BaseException:
            for sequence in sequences:
                self.abort(sequence)
            raise
        finally:
            for sequence in sequences:
                del self._listeners[sequence]

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.abort(sequence)
        self._publish_report()
        self._changed.set()

    async def reports(self) -> AsyncGenerator[EngineReport, None]:
        """Yield the plugin's reports, the first at once. A slow reader gets only the latest."""
        unread = asyncio.Event()
        self._report_readers.add(unread)
        self._publish_report(force=True)
        try:
            while await unread.wait():
                unread.clear()
                yield self._report
        finally:
            self._report_readers.remove(unread)

    def _publish_report(self, force: bool = False) -> None:
        if report := self.scheduler.report(asyncio.get_running_loop().time(), force):
            self._report = report
            for unread in self._report_readers:
                unread.set()

    async def _run_until_idle(self) -> None:
        now = asyncio.get_running_loop().time
        due = now()
        while step := self.scheduler.begin_step(now()):
            due = max(due, now() - MAX_CATCH_UP_SECONDS) + step.ms * self._seconds_per_ms
            await asyncio.sleep(due - now())
            for sequence in self.scheduler.end_step(step):
                self._listeners[sequence]()
            self._publish_report()


@dataclass(frozen=True)
class Lease:
    """A finished prefill whose blocks are held for a decode engine."""

    sequence: Sequence
    prompt_checksum: int
    expiry: asyncio.TimerHandle


class Leases:
    """The prefills that this engine holds until a decode engine takes them."""

    def __init__(self, engine: RealTimeEngine, config: KvTransferConfig) -> None:
        self._engine = engine
        self._engine_id = config.engine_id or str(uuid.uuid4())
        self._seconds = config.kv_connector_extra_config.kv_lease_duration
        self._held: dict[str, Lease] = {}

    def grant(self, sequence: Sequence, prompt: bytes, host: str, port: int) -> dict[str, object]:
        """Hold a finished sequence's blocks, and return the params that a decode takes them by."""
        lease_id = uuid.uuid4().hex
        expiry = asyncio.get_running_loop().call_later(self._seconds, self._end, lease_id)
        self._held[lease_id] = Lease(sequence, protocol.checksum(prompt), expiry)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(sequence.blocks))],
            "remote_engine_id": self._engine_id,
            "remote_request_id": lease_id,
            "remote_host": host,
            "remote_port": port,
            "tp_size": 1,
            "remote_num_tokens": sequence.computed,
            "remote_prefill_cached_tokens": sequence.cached_tokens,
            "transfer_mode": "pull",
        }

    async def hand_over(self, request: web.Request) -> web.Response:
        """Serve `TAKE_PATH`: free a lease's blocks, and answer with its prompt's checksum."""
        lease_id = request.query.get("lease", "")
        if request.query.get("engine") != self._engine_id or lease_id not in self._held:
            raise NotFound("This engine holds no such prefill.")
        return web.json_response(self._end(lease_id).prompt_checksum)

    def _end(self, lease_id: str) -> Lease:
        lease = self._held.pop(lease_id)
        lease.expiry.cancel()
        self._engine.abort(lease.sequence)
        return lease


async def take_prefill(params: KvTransferParams) -> int:
    """Take a prefill from the engine that holds it, and return the checksum of its prompt."""
    query = {"engine": params.remote_engine_id or "", "lease": params.remote_request_id or ""}
    try:
        origin = URL.build(scheme="http", host=params.remote_host or "", port=params.remote_port)
        async with aiohttp.request(
            "POST", origin.with_path(TAKE_PATH), params=query, timeout=TAKE_TIMEOUT
        ) as reply:
            reply.raise_for_status()
            return int(await reply.text())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise TransferFailed("Internal server error") from error
