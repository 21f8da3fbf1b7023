"""Frees the KV blocks of a prefill that no decode took. Only a decode engine can ask for that."""

import asyncio
import contextlib
from collections.abc import Iterable

from router.engines.client import EngineClient

LEASE = 30.0  # after which vLLM frees them by itself
RETRY_INTERVAL = 0.5


async def free_prefill(
    engines: Iterable[EngineClient], meant: EngineClient, params: object
) -> None:
    """`meant` is the decode engine that should have taken it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LEASE):
            while True:
                for engine in _decoders(engines, meant):
                    if await engine.refuse_prefill(params):
                        return
                await asyncio.sleep(RETRY_INTERVAL)


def _decoders(engines: Iterable[EngineClient], meant: EngineClient) -> list[EngineClient]:
    """Its peers come first, as it may just have failed."""
    able = [e for e in engines if _place(e) == _place(meant) and e.health.reachable]
    return sorted(able, key=lambda engine: (engine.health.lost, engine is meant))


def _place(engine: EngineClient) -> tuple[str, str, str]:
    return engine.backend.model, engine.backend.endpoint.group, engine.backend.endpoint.stage
