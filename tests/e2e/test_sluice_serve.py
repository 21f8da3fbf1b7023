"""`sluice serve`, on clusters of its own and on one that it joins."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks.processes import is_running
from tests.e2e.harness import (
    BIN,
    HELLO,
    ROOT,
    App,
    Server,
    ServeRun,
    example,
    free_port,
    run,
    wait_for,
)
from tests.e2e.listening import open_to_others

# Notes each HTTP request that Ray's dashboard makes with `requests`, and sends none.
SPY = """
import os, sys
if "dashboard.py" in " ".join(sys.orig_argv):
    import requests
    def note(session, method, url, *arguments, **options):
        with open(os.environ["ASKED"], "a") as file:
            print(url, file=file)
        raise requests.ConnectionError
    requests.Session.request = note
    open(os.environ["ASKED"], "a").close()
"""


class Served(Server):
    """A `sluice serve` process, whose file has no host and no `controller_options`."""

    def __init__(self, *options, name="sluice", prefix="/", port=None, env=None, top=(), **args):
        self.port = port or free_port()
        self.app = App(f"http://127.0.0.1:{self.port}{prefix.rstrip('/')}", name)
        role = {"engine": "simulated", "engineArgs": {"speed": 0.1}}  # some 15 tokens a second
        self.args = {"models": [{"name": "chat", "roles": [role]}], **args}
        app = {"name": name, "route_prefix": prefix, "import_path": "serving.app:build"}
        document = {
            "http_options": {"port": self.port},
            "applications": [app | {"args": self.args}],
            **dict(top),
        }
        self.file = Path.home() / f"{name}-{free_port()}.yaml"
        self.file.write_text(yaml.safe_dump(document))
        # The command must set these by itself.
        unset = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")
        env = {name: value for name, value in os.environ.items() if name not in unset} | (env or {})
        argv = [BIN / "sluice", "serve", self.file, *options]
        super().__init__(argv, self.file.with_suffix(".log"), env=env)

    def wait_until_ready(self):
        def ready():
            assert self.processes, self.output
            return "is listening" in self.output and self.app.request("GET", "/ready").status == 200

        wait_for(ready, 180, lambda: self.output)

    def stop_during_an_answer(self, number, tokens):
        """Signal the whole process group while an answer streams, which must still end whole."""
        stream = self.app.openai.chat.completions.create(
            model="chat",
            messages=HELLO,
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(stream)
        self.send(number)
        assert list(stream)[-1].usage.completion_tokens == tokens
        assert self.process.wait(120) == 0
        wait_for(lambda: not any(map(is_running, self.seen)), 30, lambda: str(self.seen))


def argument(processes, pattern):
    """Return the first match of a pattern in the command lines of these processes."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if found := re.search(pattern, " ".join(process.cmdline())):
                return found[1]
    raise LookupError(pattern)


def private_folder_of_haproxy(processes):
    """Check that every file of the running HAProxy is in a folder of mode 0700, and return that."""
    config = Path(argument(processes, r"haproxy .*-f (\S+)"))
    folder = config.parents[1]
    assert folder.stat().st_mode & 0o777 == 0o700
    named = re.findall(r"/tmp/\S+", config.read_text())
    assert named and all(Path(path).is_relative_to(folder) for path in named)
    return folder


@pytest.fixture
def bare_home(home):
    """The home, without the file by which the other tests keep Ray from asking the clouds."""
    aside = (home / "ray_bootstrap_config.yaml").rename(home / "aside")
    yield home
    aside.rename(home / "ray_bootstrap_config.yaml")


def test_its_own_cluster_is_private_asks_no_cloud_and_drains_on_sigterm(home, bare_home):
    (home / "sitecustomize.py").write_text(SPY)
    env = {"PYTHONPATH": f"{ROOT}:{home}", "ASKED": str(home / "asked")}
    with Served(env=env) as served:
        served.wait_until_ready()
        assert served.app.status()["dataPath"] == "own-port"
        assert not open_to_others(served)
        assert (home / "asked").read_text() == ""

        checked = run("sluice", "doctor", served.file, "--smoke")
        assert "chat answered on chat-0-server-0-0" in checked.stdout, checked

        served.stop_during_an_answer(signal.SIGTERM, tokens=60)


@pytest.mark.long
def test_no_app_can_join_one_that_has_the_port_to_itself():
    with Served(name="alone", prefix="/alone") as alone:
        alone.wait_until_ready()
        joining = "--address", argument(alone.processes, r"--gcs-address=(\S+)")
        with Served(*joining, name="b", prefix="/b") as refused:
            assert refused.process.wait(120) == 1
            assert "proxy_location: HeadOnly" in refused.output
        assert alone.app.chat().status == 200


@pytest.mark.long
def test_it_joins_a_cluster_and_leaves_the_other_apps_alone():
    with Served(name="first", prefix="/first", top={"proxy_location": "HeadOnly"}) as first:
        first.wait_until_ready()
        assert first.app.status()["dataPath"] == "haproxy"
        assert not open_to_others(first)
        folder = private_folder_of_haproxy(first.processes)
        engine = first.app.replicas()["chat-0-server-0-0"]["pid"]
        joining = "--address", argument(first.processes, r"--gcs-address=(\S+)")
        for name, prefix, words in ("first", "/b", "--replace"), ("b", "/first", "choose another"):
            with Served(*joining, name=name, prefix=prefix) as refused:
                assert refused.process.wait(120) == 1
                assert words in refused.output

        with Served(*joining, name="second", prefix="/second", port=first.port) as second:
            second.wait_until_ready()
            assert first.app.chat().status == 200
            second.stop_during_an_answer(signal.SIGINT, tokens=60)
        assert second.app.chat().status == 404
        assert first.app.chat().status == 200
        assert first.app.replicas()["chat-0-server-0-0"]["pid"] == engine

        dashboard = re.search(r"dashboard at .*?(127\.0\.0\.1:\d+)", first.output)[1]
        assert "first" in run("serve", "status", "--address", f"http://{dashboard}").stdout

        first.stop_during_an_answer(signal.SIGTERM, tokens=60)
        assert not folder.exists()


@pytest.mark.long
def test_a_drain_may_outlast_serves_30_seconds_and_live_changes_outlast_the_cluster():
    with Served(name="kept", shutdownTimeout="3m") as served:
        served.wait_until_ready()
        served.app.configure(served.args | {"tenants": [{"name": "Zoë", "weight": 3}]})
        served.stop_during_an_answer(signal.SIGINT, tokens=750)

    with Served(name="kept", shutdownTimeout="3m") as again:
        again.wait_until_ready()
        assert again.app.admin("GET", "config").json["tenants"] == [{"name": "Zoë", "weight": 3}]
        assert "tenants.Zoë: added" in again.output

        again.app.openai.completions.create(model="chat", prompt="a", max_tokens=2000, stream=True)
        again.send(signal.SIGINT)
        wait_for(lambda: "Stopping" in again.output)
        started = again.processes
        again.send(signal.SIGINT)
        assert again.process.wait(30) == 128 + signal.SIGKILL
        wait_for(lambda: not any(map(is_running, started)), 30)


@pytest.mark.long
def test_haproxys_folder_is_private_under_rays_own_command_too(home, monkeypatch):
    monkeypatch.setenv("USER", home.name)
    document = example("shared.yaml")
    document["applications"][0]["args"]["models"] = [{"name": "chat", "model": "m", "replicas": 0}]
    with ServeRun(document) as served:
        served.wait_until_ready("/health")
        assert private_folder_of_haproxy(served.processes) == Path(f"/tmp/sluice-{home.name}")
    shutil.rmtree(f"/tmp/sluice-{home.name}")


@pytest.mark.long
def test_an_app_that_cannot_start_ends_the_command_with_its_reason(home):
    document = example("simulated.yaml") | {"http_options": {"port": free_port()}}
    document["applications"].append(
        {"name": "b", "route_prefix": None, "import_path": "nowhere:app"}
    )
    (home / "broken.yaml").write_text(yaml.safe_dump(document))
    done = run("sluice", "serve", home / "broken.yaml")
    assert done.returncode == 1
    assert "nowhere" in done.stderr.rpartition("error: ")[2], done.stderr
