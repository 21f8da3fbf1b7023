"""Runs launch plugins: three built-in ones, then a model's own in order, each within its scope."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from policies.faults import UnusableAnswer, summarise
from router.config.secrets import SecretRef
from serving.engine_args import PARALLEL_SIZES, as_flags
from serving.plugins.builtin import EngineFlags, Identity, KvConnector
from serving.plugins.interface import HookRequest, Launch, LaunchPlugin
from serving.plugins.ref import PLUGINS, PluginRef, Scope

Hook = Literal["on_create", "on_ready"]

_ALWAYS_FIRST: list[tuple[str, Scope, LaunchPlugin]] = [
    ("identity", Scope(), Identity()),
    ("engine-flags", Scope(), EngineFlags()),
    ("kv-connector", Scope(roles=["prefill", "decode"]), KvConnector()),
]


class PluginError(Exception):
    """A plugin has failed. The message names the plugin and the hook."""

    def __init__(self, plugin: str, hook: str, cause: BaseException) -> None:
        super().__init__(f"plugin {plugin!r} failed in {hook}: {summarise(cause)}")
        self.plugin = plugin
        self.hook = hook
        self.cause = cause


class Chain:
    """The plugins that a model lists. Each is built once, by the first call that reaches it."""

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
    """A call of one hook through a whole chain, for one engine process."""

    def __init__(self, chain: Chain, hook: Hook, request: HookRequest) -> None:
        self.chain = chain
        self.hook = hook
        self.request = request
        # The plugin that is running, and its hook or `load`. It takes the blame for a timeout.
        self.at: tuple[str, str] = _ALWAYS_FIRST[0][0], hook

    def run(self) -> Launch:
        """Call the hook of each plugin in scope, and return the launch. Raises `PluginError`."""
        for name, scope, plugin in _ALWAYS_FIRST:
            if self._in_scope(scope):
                with self._blamed_on(name, self.hook):
                    getattr(plugin, self.hook)(self.request)
        for index, ref in enumerate(self.chain.refs):
            if self._in_scope(ref.scope):
                with self._blamed_on(ref.name, "load"):
                    plugin = self.chain.plugin(index)
                self._run_listed_plugin(ref.name, plugin)
        return self.request.launch

    def _in_scope(self, scope: Scope) -> bool:
        return scope.covers(self.request.role, self.request.is_entry)

    def _run_listed_plugin(self, name: str, plugin: LaunchPlugin) -> None:
        """Call a plugin that the model lists, and check the launch that it leaves."""
        with self._blamed_on(name, self.hook):
            getattr(plugin, self.hook)(self.request)
            if self.hook == "on_create":
                launch = _copy_through_json(self.request.launch)
                _check_launch(launch)
                self.request = dataclasses.replace(self.request, launch=launch)

    @contextlib.contextmanager
    def _blamed_on(self, plugin: str, hook: str) -> Iterator[None]:
        """Turn whatever the block raises into a `PluginError` that names this plugin."""
        self.at = plugin, hook
        try:
            yield
        except BaseException as error:  # such as `sys.exit`
            raise PluginError(plugin, hook, error) from error


def _copy_through_json(launch: Launch) -> Launch:
    """Return a copy of a launch that shares nothing with the plugin. A wrong type raises here."""
    return msgspec.json.decode(msgspec.json.encode(launch), type=Launch)


def _check_launch(launch: Launch) -> None:
    """Raise if a launch could not be started. Later, the plugin at fault would not be known."""
    if not launch.command:
        raise UnusableAnswer("it left the command empty")
    for name in PARALLEL_SIZES:
        size = launch.engine_args.get(name, 1)
        if type(size) is not int or size <= 0:
            raise UnusableAnswer(f"it left {name} at {size!r}, which is not a whole number above 0")
    words = [*launch.command, *as_flags(launch.engine_args), *launch.env]
    for name, value in launch.env.items():
        if not name or "=" in name:
            raise UnusableAnswer(f"it left {name!r} as the name of a variable")
        if isinstance(value, str):
            words.append(value)
        else:
            SecretRef.model_validate(value)
    if any("\0" in word for word in words):
        raise UnusableAnswer("it left a NUL character in the command line or the environment")
