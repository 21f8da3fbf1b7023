"""A user's launch plugin can fail only the start that it was called for."""

import sys
import threading

import msgspec
import pytest

from policies.registry import ALREADY_CHECKED
from serving.config.root import Config
from serving.fleet.hooks import HOOK_TIMEOUT, MAX_ABANDONED, HookRunner, PluginPass
from serving.fleet.publisher import FleetFaults
from serving.fleet.state import FleetState
from serving.plan.actions import Drain, Start, Stop
from serving.plugins import LaunchPlugin
from tests.serving.plugins.launches import NODES, placed

NAME = f"{__name__}:Unruly"
RELEASED = threading.Event()
WAYS = {
    "behaves": lambda launch: launch.env.update(A="b"),
    "hides a lock": lambda launch: setattr(launch, "mine", threading.Lock()),
    "hangs": lambda launch: RELEASED.wait(),
    "raises": lambda launch: {}["oops"],
    "exits": lambda launch: sys.exit(1),
    "unpicklable": lambda launch: launch.engine_args.update(lock=threading.Lock()),
    "circular": lambda launch: launch.engine_args.update(own=launch.engine_args),
    "number in env": lambda launch: launch.env.update(A=1),
    "bad secret": lambda launch: launch.env.update(A={"fromVault": "x"}),
    "bad name": lambda launch: launch.env.update({"A=B": "c"}),
    "nul": lambda launch: launch.command.append("a\0"),
    "no command": lambda launch: launch.command.clear(),
    "text for a size": lambda launch: launch.engine_args.update({"data-parallel-size": "2"}),
}


class Unruly(LaunchPlugin):
    """A plugin that acts in one of the `WAYS`, in one hook, for the first group only."""

    hook: str
    way: str

    def on_create(self, request):
        if self.hook == "on_create" and not request.group_index:
            WAYS[self.way](request.launch)

    def on_ready(self, request):
        if self.hook == "on_ready" and not request.group_index:
            WAYS[self.way](request.launch)


class Fleet:
    """Two replicas, whose engines are ready at once. The plugin misbehaves for the first."""

    def __init__(self, hook, way, max_abandoned=MAX_ABANDONED):
        self.state = placed(
            replicas=2, plugins=[{"name": NAME, "config": {"hook": hook, "way": way}}]
        )
        self.faults = FleetFaults()
        self._news = threading.Event()
        self.hooks = HookRunner(self.faults, self._news.set, max_abandoned)
        self.model_state = self.state.servings["chat"]
        self.replicas = sorted(
            self.model_state.role_replicas, key=lambda replica: replica.group_index
        )
        for replica in self.replicas:
            Start(self.model_state, replica, 0).apply(0)

    @property
    def first(self):
        return self.replicas[0].entry

    def until(self, *phases, now=0):
        """Advance the hooks until the two processes are in these phases."""
        while True:
            self._news.clear()
            for action in self.hooks.advance(self.state, PluginPass(NODES), now):
                action.apply(now)
            if tuple(replica.entry.phase for replica in self.replicas) == phases:
                return
            for _, _, process in self.state.all_processes():
                if process.launch:
                    self.hooks.engine_ready(process.id)
            self._news.wait(0.01)

    def until_it_hangs(self, hook):
        while self.first.message != f"waits for plugin {NAME!r} in {hook}":
            self.until("starting", "ready")

    def failures(self):
        return [(fault.policy, fault.method, fault.count) for fault in self.faults.of("chat")]


pytestmark = pytest.mark.timeout(30)


@pytest.fixture(autouse=True)
def release_what_hangs():
    RELEASED.clear()
    yield
    RELEASED.set()


@pytest.mark.parametrize("way", ["behaves", "hides a lock"])
def test_only_plain_data_is_kept_of_a_launch(way):
    fleet = Fleet("on_create", way)
    fleet.until("ready", "ready")
    assert not hasattr(fleet.first.launch, "mine")
    assert ("A" in fleet.first.launch.env) == (way == "behaves") and not fleet.failures()


@pytest.mark.parametrize(
    ("hook", "way"),
    [
        *(("on_create", way) for way in list(WAYS)[3:]),
        ("on_ready", "raises"),
        ("on_ready", "exits"),
    ],
)
def test_a_hook_that_fails_is_named_and_the_other_replica_starts(hook, way):
    fleet = Fleet(hook, way)
    fleet.until("failed", "ready")
    assert fleet.failures() == [(NAME, hook, 1)]
    assert f"plugin {NAME!r} failed in {hook}" in fleet.replicas[0].last_failure
    msgspec.json.decode(msgspec.json.encode(fleet.state), type=FleetState)


@pytest.mark.parametrize("hook", ["on_create", "on_ready"])
def test_a_hook_that_never_returns_holds_up_only_its_own_start(hook):
    fleet = Fleet(hook, "hangs")
    fleet.until_it_hangs(hook)
    fleet.until("failed", "ready", now=HOOK_TIMEOUT)
    assert fleet.failures() == [(NAME, hook, 1)] and "did not return" in fleet.first.message
    RELEASED.set()
    Start(fleet.model_state, fleet.replicas[0], 0).apply(HOOK_TIMEOUT)
    fleet.until("ready", "ready", now=HOOK_TIMEOUT)


def test_threads_that_never_return_do_not_pile_up():
    fleet = Fleet("on_create", "hangs", max_abandoned=1)
    fleet.until_it_hangs("on_create")
    for _ in range(2):
        fleet.until("failed", "ready", now=HOOK_TIMEOUT)
    Start(fleet.model_state, fleet.replicas[0], 0).apply(HOOK_TIMEOUT)
    fleet.until("failed", "ready", now=HOOK_TIMEOUT)
    assert "earlier calls have still not returned" in fleet.first.message


def test_a_replica_that_waits_on_a_hook_can_be_stopped():
    fleet = Fleet("on_create", "hangs")
    fleet.until_it_hangs("on_create")
    Drain(fleet.model_state, fleet.replicas[0], "removed").apply(0)
    Stop(fleet.model_state, fleet.replicas[0]).apply(0)
    fleet.until("stopped", "ready")


def test_a_plugin_that_has_been_uninstalled_fails_starts_but_not_a_new_fleet(monkeypatch):
    fleet = Fleet("on_create", "behaves")
    monkeypatch.delattr(sys.modules[__name__], "Unruly")
    args = fleet.state.args
    fleet.state.configure(args, Config.model_validate(args, context=ALREADY_CHECKED), now=0)
    fleet.until("failed", "failed")
    assert fleet.failures() == [(NAME, "load", 2)]
