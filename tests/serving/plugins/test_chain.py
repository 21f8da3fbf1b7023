"""The order, scope and errors of a chain of launch plugins."""

import hashlib
from collections import Counter
from typing import Literal

import pytest

from serving.fleet.hooks import PluginPass
from serving.plugins import LaunchPlugin
from serving.plugins.chain import PluginError
from tests.serving.plugins.launches import NODES, launches, placed

CALLS = Counter()
TWO_ROLES = [{"name": name, "engine": "simulated", "workerReplicas": 2} for name in "ab"]


class Counting(LaunchPlugin):
    def model_post_init(self, context):
        CALLS["built"] += 1

    def on_create(self, request):
        CALLS["entry" if request.is_entry else "worker"] += 1
        request.launch.command.append(request.name)
        request.launch.engine_args["nested"]["seen"].append(request.name)

    def on_ready(self, request):
        CALLS["ready"] += 1
        request.launch.labels["late"] = "not kept"


class Faulty(LaunchPlugin):
    fault: Literal["on_create", "on_ready", "nonsense"]

    def on_create(self, request):
        if self.fault == "on_create":
            raise KeyError("oops")
        if self.fault == "nonsense":
            request.launch.env["COUNT"] = 3

    def on_ready(self, request):
        raise KeyError("oops")


def tweak(scope=None, **config):
    return {"name": "replica-tweaks", "config": config, "scope": scope}


def test_a_pass_builds_the_chain_once_and_nothing_leaks_between_replicas():
    plugins = [tweak(engineArgs={"nested": {"seen": []}}), {"name": f"{__name__}:Counting"}]
    state = placed(replicas=3, roles=TWO_ROLES, plugins=plugins)
    CALLS.clear()
    one_pass = PluginPass(NODES)
    assert not CALLS

    for model, replica, process in state.all_processes():
        process.launch = one_pass.call("on_create", model, replica, process).run()
        one_pass.call("on_ready", model, replica, process).run()
        name = model.name_of(replica, process)
        assert process.launch.command == ["python", "-m", "serving.simulated", name]
        assert process.launch.engine_args["nested"] == {"seen": [name]}
        assert "late" not in process.launch.labels

    assert dict(CALLS) == {"built": 1, "entry": 6, "worker": 12, "ready": 18}


def test_plugins_run_in_list_order_over_the_roles_own_settings():
    role = {"env": {"A": "role", "B": "role", "C": "role", "GROUP_SIZE": "9"}}
    plugins = [tweak(env={"B": "first", "C": "first"}), tweak(env={"C": "second"})]
    (launch,) = launches(roles=[role], plugins=plugins).values()
    assert [launch.env[name] for name in ("A", "B", "C", "GROUP_SIZE")] == [
        "role",
        "first",
        "second",
        "1",
    ]


@pytest.mark.parametrize(
    ("scope", "reached"),
    [
        ({}, ["a-0-0", "a-0-1", "a-0-2", "b-0-0", "b-0-1", "b-0-2"]),
        ({"roles": ["b"]}, ["b-0-0", "b-0-1", "b-0-2"]),
        ({"target": "Entry"}, ["a-0-0", "b-0-0"]),
        ({"roles": ["a"], "target": "Worker"}, ["a-0-1", "a-0-2"]),
    ],
)
def test_a_plugin_reaches_only_its_scope(scope, reached):
    found = launches(roles=TWO_ROLES, plugins=[tweak(scope, labels={"hit": "yes"})])
    assert [name for name in found if "hit" in found[name].labels] == [
        f"chat-0-{n}" for n in reached
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("on_create", "on_create: KeyError"),
        ("on_ready", "on_ready: KeyError"),
        ("nonsense", "on_create: msgspec.ValidationError"),
    ],
)
def test_an_error_names_the_plugin_and_the_hook(fault, words):
    state = placed(plugins=[{"name": f"{__name__}:Faulty", "config": {"fault": fault}}])
    (where,) = state.all_processes()
    with pytest.raises(PluginError, match=f"Faulty' failed in {words}"):
        PluginPass(NODES).call("on_create", *where).run()
        PluginPass(NODES).call("on_ready", *where).run()


def test_replica_labels_are_those_of_a_leader_worker_set():
    found = launches(replicas=2, roles=TWO_ROLES, plugins=[{"name": "replica-labels"}])
    expected = {"name": "chat", "group-index": "1", "worker-index": "2"}
    expected["group-key"] = hashlib.sha1(b"chat-1").hexdigest()
    assert expected.items() <= found["chat-1-b-0-2"].labels.items()


def test_a_worker_takes_its_own_command_and_env():
    worker = {"command": ["helper"], "env": {"B": {"fromEnv": "SOURCE"}}}
    role = {"command": ["main"], "env": {"A": 1, "B": 2}, "workerReplicas": 1, "worker": worker}
    entry, worker = launches(roles=[role]).values()

    assert (entry.command, entry.env["B"]) == (["main"], "2")
    assert (worker.command, worker.env["A"], worker.env["B"]) == (
        ["helper"],
        "1",
        {"fromEnv": "SOURCE"},
    )
    assert worker.env["ENTRY_ADDRESS"] == "10.0.0.5"
