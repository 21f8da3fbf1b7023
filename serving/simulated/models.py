"""The names that the engine answers to: its model, and the LoRA adapters loaded."""

import time

from aiohttp import web

from serving.simulated import bodies
from serving.simulated.errors import InvalidAdapter, NotFound
from serving.simulated.options import Options


class Models:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._adapters: dict[str, str] = {}

    def resolve(self, name: str | None) -> str:
        if name and name != self._options.name and name not in self._adapters:
            raise NotFound(f"The model `{name}` does not exist.", "model")
        return name or self._options.name

    async def list(self, _: web.Request) -> web.Response:
        base = self._options
        cards = [_card(base.name, base.model, None, base.context_length)]
        cards += [_card(name, path, base.name, None) for name, path in self._adapters.items()]
        return web.json_response({"object": "list", "data": cards})

    async def load_adapter(self, request: web.Request) -> web.Response:
        adapter = await bodies.read(request, bodies.AdapterBody)
        name = adapter.lora_name
        if not name or not adapter.lora_path:
            raise InvalidAdapter("An adapter needs a lora_name and a lora_path.")
        if name == self._options.name:
            raise InvalidAdapter(f"'{name}' is the base model's name.")
        if name in self._adapters and not adapter.load_inplace:
            raise InvalidAdapter(f"The adapter '{name}' has already been loaded.")
        self._adapters[name] = adapter.lora_path
        return web.Response(text=f"Success: loaded the adapter '{name}'.")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        name = (await bodies.read(request, bodies.AdapterBody)).lora_name
        if self._adapters.pop(name, None) is None:
            raise NotFound(f"The adapter '{name}' is not loaded.")
        return web.Response(text=f"Success: unloaded the adapter '{name}'.")


def _card(name: str, root: str, parent: str | None, max_length: int | None) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_length,
    }
