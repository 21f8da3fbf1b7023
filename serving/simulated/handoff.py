"""Split prefill and decode, after vLLM's NixlConnector.

The prefill engine keeps a prompt's blocks under a lease, and replies with `kv_transfer_params` that
say where they are. They are freed when a decode engine takes them or the lease runs out.

Three things differ from vLLM. The blocks are taken over HTTP, not a side channel. They are taken
when the decode arrives, not when it is scheduled, so no lease needs renewing. And a decode with no
matching prefill is refused, so that a router's mistake shows.
"""

import asyncio
import uuid
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from serving.simulated import text
from serving.simulated.bodies import KvTransferParams
from serving.simulated.engine import RealTimeEngine
from serving.simulated.errors import NotFound, VllmError
from serving.simulated.options import KvTransferConfig
from serving.simulated.sequence import Sequence

TAKE_PATH = "/kv/take"
TAKE_TIMEOUT = aiohttp.ClientTimeout(total=10)


@dataclass(frozen=True)
class Lease:
    sequence: Sequence
    prompt_checksum: int
    expiry: asyncio.TimerHandle


class Leases:
    """The prefill engine's side."""

    def __init__(self, engine: RealTimeEngine, config: KvTransferConfig) -> None:
        self._engine = engine
        self._engine_id = config.engine_id or str(uuid.uuid4())
        self._seconds = config.kv_connector_extra_config.kv_lease_duration
        self._held: dict[str, Lease] = {}

    def grant(self, sequence: Sequence, prompt: bytes, host: str, port: int) -> dict[str, object]:
        """Hold a finished sequence's blocks, and give the params that a decode takes them with."""
        lease_id = uuid.uuid4().hex
        expiry = asyncio.get_running_loop().call_later(self._seconds, self._end, lease_id)
        self._held[lease_id] = Lease(sequence, text.checksum(prompt), expiry)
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
    """The decode engine's side. Gives the checksum of the prompt that was prefilled."""
    query = {"engine": params.remote_engine_id or "", "lease": params.remote_request_id or ""}
    try:
        origin = URL.build(scheme="http", host=params.remote_host or "", port=params.remote_port)
        async with aiohttp.request(
            "POST", origin.with_path(TAKE_PATH), params=query, timeout=TAKE_TIMEOUT
        ) as reply:
            reply.raise_for_status()
            return int(await reply.text())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise VllmError("These params match no held prefill.", "kv_transfer_params") from error
