"""Loads and unloads a running engine's LoRA adapters, by vLLM's routes."""

import time

import aiohttp

RETRY_AFTER = 30.0
LOAD_TIMEOUT = aiohttp.ClientTimeout(total=600)  # it may have to be downloaded


class Adapters:
    def __init__(self) -> None:
        self.wanted: dict[str, str] = {}  # name: source
        self.loaded: dict[str, str] = {}
        self._tried: set[str] = set()  # the engine may have these, even after an error
        self._failed: dict[tuple[str, str], tuple[float, str]] = {}  # when, and why

    @property
    def errors(self) -> dict[str, str]:
        return {source: why for (_, source), (_, why) in self._failed.items()}

    async def converge(self, engine: aiohttp.ClientSession) -> None:
        for name in self.loaded.keys() - self.wanted.keys():
            del self.loaded[name]
            if not await _post(engine, "unload", {"lora_name": name}):
                self._tried.discard(name)
        self._failed = {key: why for key, why in self._failed.items() if key in self.wanted.items()}
        for name, source in list(self.wanted.items()):
            failed = self._failed.get((name, source))
            due = not failed or time.time() > failed[0] + RETRY_AFTER
            if due and self.loaded.get(name) != source:
                await self._load(engine, name, source)

    async def _load(self, engine: aiohttp.ClientSession, name: str, source: str) -> None:
        # In place, a name whose source changes is never missing. But see `mends.py` for its cost.
        body = {"lora_name": name, "lora_path": source, "load_inplace": name in self._tried}
        self._tried.add(name)
        if error := await _post(engine, "load", body):
            self._failed[name, source] = time.time(), error
        else:
            self._failed.pop((name, source), None)
            self.loaded[name] = source


async def _post(engine: aiohttp.ClientSession, verb: str, body: object) -> str | None:
    try:
        async with engine.post(
            f"/v1/{verb}_lora_adapter", json=body, timeout=LOAD_TIMEOUT
        ) as reply:
            return None if reply.ok else f"{reply.status} {(await reply.text())[:500]}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"  # its repr would show the engine's key
