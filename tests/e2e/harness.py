"""Runs Sluice as a user does, and talks to it from outside."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import yaml

from benchmarks.processes import is_running
from serving.replica.process import PortBlock

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HELLO = [{"role": "user", "content": "Say hello."}]

_RESERVED_PORTS = []


def free_port():
    """Return a port that stays reserved for the whole run, as a server may be slow to bind it."""
    _RESERVED_PORTS.append(PortBlock())
    return _RESERVED_PORTS[-1].base


def wait_for(condition, timeout=120, explain=lambda: ""):
    """Poll until the condition is true, and return its value. `explain` adds to a timeout."""
    deadline = time.monotonic() + timeout
    pause = 0.05
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s\n{explain()}"
        pause = min(1.3 * pause, 0.5)  # a look at the status costs CPU too
        time.sleep(pause)
    return value


def example(name):
    """Return the parsed YAML of a file in `configs/`."""
    return yaml.safe_load((ROOT / "configs" / name).read_text())


def engine_processes():
    """Return every live process of every engine on this test's cluster."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            if "SLUICE_REPLICA" in env and env.get("HOME") == os.environ["HOME"]:
                found += [process, *process.children(recursive=True)]
    return [process for process in set(found) if is_running(process)]


def run(*argv, **options):
    """Run a program of this Python environment to its end, and capture its output."""
    options = {"cwd": ROOT, "timeout": 240, "capture_output": True, "text": True} | options
    return subprocess.run([BIN / argv[0], *map(str, argv[1:])], start_new_session=True, **options)


@dataclass
class Reply:
    """An HTTP response. Its status is 0 if the connection failed."""

    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class App:
    """A client for one Sluice application, with its admin routes and its CLI."""

    def __init__(self, url, name="sluice"):
        self.url = url
        self.name = name
        self.token_file = Path.home() / ".local/state/sluice" / name / "admin-token"
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, timeout=240)

    def request(self, method, path, body=None, headers=None, timeout=120):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            with urllib.request.urlopen(request, timeout=timeout) as response:
                return Reply(response.status, response.headers, response.read().decode())
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.headers, error.read().decode())
        except OSError as error:
            return Reply(0, {}, str(error))

    def admin(self, method, path, body=None, headers=None):
        token = self.token_file.read_text().strip() if self.token_file.exists() else ""
        headers = {"authorization": f"Bearer {token}", **(headers or {})}
        return self.request(method, f"/admin/{path}", body, headers)

    def chat(self, model="chat", headers=None, **fields):
        body = {"model": model, "messages": HELLO, "max_tokens": 4, **fields}
        return self.request("POST", "/v1/chat/completions", body, headers)

    def status(self):
        """Return the app's status, once both the Router and the Fleet answer."""

        def answered():
            reply = self.admin("GET", "status")
            return reply.status == 200 and "fleet" not in reply.json and reply.json

        return wait_for(answered)

    def model(self, name="chat"):
        return self.status()["models"][name]

    def replicas(self, name="chat"):
        return {replica["name"]: replica for replica in self.model(name)["replicas"]}

    def until(self, condition, name="chat", timeout=120):
        """Waits until the model's status meets the condition, and returns that status."""

        def met():
            model = self.status()["models"].get(name)
            return model and condition(model) and model

        return wait_for(met, timeout, lambda: json.dumps(self.status(), indent=1))

    def settled(self, name="chat", timeout=120):
        """Wait until the model's rollout is complete and all is ready, and return its replicas."""

        def all_ready(model):
            states = {replica["state"] for replica in model["replicas"]}
            return model["rollout"]["state"] == "complete" and states <= {"ready"}

        self.until(all_ready, name, timeout)
        return self.replicas(name)

    def configure(self, args):
        reply = self.admin("PUT", "config", args)
        assert reply.status == 200, reply.text
        return reply.json

    def cli(self, *argv):
        return run("sluice", *argv, "--url", self.url, "--app", self.name)


class Server:
    """A command in a session of its own. Leaving the block kills every process seen under it."""

    def __init__(self, argv, log, cwd=ROOT, env=None):
        self._log = log
        self.seen = set()
        with log.open("w") as output:
            self.process = psutil.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A background shell job passes on an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for process in {*self.seen, *self.processes}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # psutil refuses a process id that has been reused
        print(self.output[-20_000:])

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def processes(self):
        """The command's process and all its descendants, or none once it has ended."""
        if self.process.poll() is not None:
            return []
        found = [self.process, *self.process.children(recursive=True)]
        self.seen.update(found)
        return found

    def send(self, number):
        """Signal the whole process group, as a terminal does."""
        assert self.processes, self.output
        os.killpg(self.process.pid, number)


class ServeRun(Server):
    """A `serve run` process, on a Ray cluster that it starts for itself."""

    def __init__(self, document, programs=BIN, cwd=ROOT):
        document["http_options"]["port"] = port = free_port()
        self.document = document
        self.app = App(f"http://127.0.0.1:{port}")
        self.file = Path.home() / "app.yaml"
        self.file.write_text(yaml.safe_dump(document))
        argv = [programs / "serve", "run", "--address", "local", self.file]
        super().__init__(argv, Path.home() / "serve-run.log", cwd)

    def __exit__(self, *failure):
        try:
            self.interrupt()
        finally:
            super().__exit__(*failure)

    @property
    def ray_address(self):
        words = (word for child in self.process.children() for word in child.cmdline())
        return next(word for word in words if word.startswith("--gcs-address=")).split("=")[1]

    @property
    def dashboard(self):
        return "http://" + re.search(r"dashboard at .*?(127\.0\.0\.1:\d+)", self.output)[1]

    def wait_until_ready(self, path="/ready", timeout=180):
        def ready():
            assert self.process.poll() is None and "exited with" not in self.output, self.output
            return self.app.request("GET", path).status == 200

        wait_for(ready, timeout, lambda: self.output)

    def interrupt(self):
        """Send Ctrl-C, and wait for the exit."""
        if self.process.poll() is None:
            self.send(signal.SIGINT)
            self.process.wait(timeout=120)

    def run_driver(self, script):
        """Runs one of `callers/` as a Ray driver, and returns the JSON that it prints last."""
        folder = ROOT / "tests/e2e/callers"
        done = run("python", folder / script, self.ray_address, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
