"""Runs the built-in plugins, then a model's own in list order, each within its scope."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from serving.plugins.engine_flags import EngineFlags
from serving.plugins.identity import Identity
from serving.plugins.interface import HookRequest, Launch, LaunchPlugin
from serving.plugins.kv_connector import KvConnector
from serving.plugins.ref import PluginRef, Scope

_HEAD: list[tuple[str, Scope, LaunchPlugin]] = [
    ("identity", Scope(), Identity()),
    ("engine-flags", Scope(), EngineFlags()),
    ("kv-connector", Scope(roles=["prefill", "decode"]), KvConnector()),
]


class PluginError(Exception):
    """Names the plugin and the hook."""


class Chain:
    def __init__(self, refs: Iterable[PluginRef]) -> None:
        self._links = list(_HEAD)
        for ref in refs:
            with _blamed_on(ref.name, "its constructor"):
                self._links.append((ref.name, ref.scope, ref.build()))

    def run(self, hook: Literal["on_create", "on_ready"], request: HookRequest) -> None:
        for name, scope, plugin in self._links:
            if scope.covers(request.role, request.is_entry):
                with _blamed_on(name, hook):
                    getattr(plugin, hook)(request)
                    _check(request.launch)


def _check(launch: Launch) -> None:
    """It is stored as JSON, so a wrong type is caught here, where its author is known."""
    msgspec.json.decode(msgspec.json.encode(launch), type=Launch)


@contextlib.contextmanager
def _blamed_on(plugin: str, hook: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"plugin {plugin!r} failed in {hook}: {cause}") from error
