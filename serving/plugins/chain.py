"""Runs the built-in plugins, then a model's own in list order, each within its scope."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from policies.faults import Nonsense, summarise
from router.config.secrets import SecretRef
from serving.engine_args import PARALLEL_SIZES, as_flags
from serving.plugins.builtin import EngineFlags, Identity, KvConnector
from serving.plugins.interface import HookRequest, Launch, LaunchPlugin
from serving.plugins.ref import PLUGINS, PluginRef, Scope

Hook = Literal["on_create", "on_ready"]

_HEAD: list[tuple[str, Scope, LaunchPlugin]] = [
    ("identity", Scope(), Identity()),
    ("engine-flags", Scope(), EngineFlags()),
    ("kv-connector", Scope(roles=["prefill", "decode"]), KvConnector()),
]


class PluginError(Exception):
    def __init__(self, plugin: str, hook: str, cause: BaseException) -> None:
        super().__init__(f"plugin {plugin!r} failed in {hook}: {summarise(cause)}")
        self.plugin, self.hook, self.cause = plugin, hook, cause


class Chain:
    """Each plugin is built once, by the first call that reaches it."""

    def __init__(self, refs: Iterable[PluginRef]) -> None:
        self.refs = list(refs)
        self.is_built_in = all(ref.name in PLUGINS.built_in for ref in self.refs)
        self._built: dict[int, LaunchPlugin] = {}
        self._building = threading.Lock()

    def plugin(self, index: int) -> LaunchPlugin:
        with self._building:
            if index not in self._built:
                self._built[index] = self.refs[index].build()
            return self._built[index]


class HookCall:
    """One hook of a whole chain, for one entry or worker."""

    def __init__(self, chain: Chain, hook: Hook, request: HookRequest) -> None:
        self.chain, self.hook, self.request = chain, hook, request
        self.at: tuple[str, str] = _HEAD[0][0], hook  # the plugin that is running, and in what

    def run(self) -> Launch:
        for name, scope, plugin in _HEAD:
            if self._is_within(scope):
                with self._blamed_on(name, self.hook):
                    getattr(plugin, self.hook)(self.request)
        for index, ref in enumerate(self.chain.refs):
            if self._is_within(ref.scope):
                with self._blamed_on(ref.name, "load"):
                    plugin = self.chain.plugin(index)
                self._pass_through(ref.name, plugin)
        return self.request.launch

    def _is_within(self, scope: Scope) -> bool:
        return scope.covers(self.request.role, self.request.is_entry)

    def _pass_through(self, name: str, plugin: LaunchPlugin) -> None:
        with self._blamed_on(name, self.hook):
            getattr(plugin, self.hook)(self.request)
            if self.hook == "on_create":
                launch = _as_stored(self.request.launch)
                _check(launch)
                self.request = dataclasses.replace(self.request, launch=launch)

    @contextlib.contextmanager
    def _blamed_on(self, plugin: str, hook: str) -> Iterator[None]:
        self.at = plugin, hook
        try:
            yield
        except BaseException as error:  # such as `sys.exit`
            raise PluginError(plugin, hook, error) from error


def _as_stored(launch: Launch) -> Launch:
    """A copy through JSON: a wrong type fails here, and nothing of the plugin's own is kept."""
    return msgspec.json.decode(msgspec.json.encode(launch), type=Launch)


def _check(launch: Launch) -> None:
    """What would otherwise fail later, where its author is no longer known."""
    if not launch.command:
        raise Nonsense("it left the command empty")
    for name in PARALLEL_SIZES:
        if not (type(size := launch.engine_args.get(name, 1)) is int and size > 0):
            raise Nonsense(f"it left {name} at {size!r}, which is not a whole number above 0")
    words = [*launch.command, *as_flags(launch.engine_args), *launch.env]
    for name, value in launch.env.items():
        if not name or "=" in name:
            raise Nonsense(f"it left {name!r} as the name of a variable")
        if isinstance(value, str):
            words.append(value)
        else:
            SecretRef.model_validate(value)
    if any("\0" in word for word in words):
        raise Nonsense("it left a NUL character in the command line or the environment")
