"""How an engine's adapters are fetched, named, replaced and unloaded."""

import asyncio
import gc
import os
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from serving.plugins import Launch
from serving.replica.adapter_copy import AdapterCopy
from serving.replica.adapters import OLD_VERSION_LIFETIME, RETRY_INTERVAL, Adapters, Wanted
from tests.serving.replica.test_actor import SIMULATED, until

pytestmark = pytest.mark.usefixtures("copies")

WEIGHTS = "adapter_model.safetensors"
# A hub whose download lasts until something is written to the pipe that `HF_HOME` names.
SLOW_HUB = """
import os, pathlib
def snapshot_download(name, **_):
    return pathlib.Path(os.environ["HF_HOME"]).read_text()
"""


def write(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / WEIGHTS).write_text(weights)
    (folder / "optimizer.pt").write_text("of no use to an engine")
    return str(folder)


class Engine:
    """vLLM's routes for adapters, and the `Adapters` that drives them on a clock of the test's."""

    def __init__(self):
        self.paths = {}  # of what is loaded, by name
        self.running = ""
        self.now = 0
        self.launch = Launch(reads_adapters=True)
        self.adapters = Adapters(lambda: self.now)
        self.app = web.Application()
        self.app.router.add_post("/v1/{verb}_lora_adapter", self._change)
        self.app.router.add_get("/metrics", self._metrics)

    async def settle(self, **wanted):
        """Ask for these adapters, and wait until each has loaded or failed."""
        self.adapters.wanted = {
            name: each if isinstance(each, Wanted) else Wanted(each)
            for name, each in wanted.items()
        }
        await self.until(lambda: not self.adapters.pending)

    async def until(self, condition):
        async with asyncio.timeout(60):
            await self.wait(0)
            while not condition():
                await asyncio.sleep(0.01)
                await self.wait(0)

    async def wait(self, seconds):
        self.now += seconds
        await self.adapters.converge(self.launch, self.session)

    def weights(self):
        """Return what the engine would read for each version, the newest first."""
        assert self.paths.keys() == {name for _, name in self.adapters.versions}
        return [Path(self.paths[name], WEIGHTS).read_text() for _, name in self.adapters.versions]

    async def _change(self, request):
        body = await request.json()
        name = body["lora_name"]
        if request.match_info["verb"] == "unload":
            return web.Response(status=200 if self.paths.pop(name, None) else 404)
        if name in self.paths or Path(body["lora_path"], WEIGHTS).read_text() == "bad":
            return web.Response(status=400, text="refused")
        self.paths[name] = body["lora_path"]
        return web.Response()

    async def _metrics(self, request):
        earlier = f'vllm:lora_requests_info{{running_lora_adapters="{",".join(self.paths)}"}} 1\n'
        latest = f'vllm:lora_requests_info{{waiting_lora_adapters="{self.running}"}} 2\n'
        return web.Response(text=latest + earlier)


@pytest.fixture
async def engine():
    engine = Engine()
    async with (
        TestServer(engine.app) as server,
        aiohttp.ClientSession(server.make_url("")) as engine.session,
    ):
        yield engine
    engine.adapters.close()


async def test_an_old_version_stays_for_paused_streams_and_running_answers(engine, tmp_path):
    await engine.settle(a=write(tmp_path / "1", "one"))
    [(_, engine.running)] = engine.adapters.versions
    await engine.settle(a=write(tmp_path / "2", "two"))
    await engine.settle(a=write(tmp_path / "3", "three"))
    await engine.wait(OLD_VERSION_LIFETIME - 1)
    assert engine.weights() == ["three", "two", "one"]
    await engine.wait(1)
    assert engine.weights() == ["three", "one"]
    engine.running = ""
    await engine.wait(RETRY_INTERVAL)
    assert engine.weights() == ["three"]

    await engine.settle()
    assert engine.adapters.loaded == {}
    await engine.wait(OLD_VERSION_LIFETIME)
    assert engine.weights() == []


async def test_a_folder_that_is_overwritten_changes_nothing_that_is_loaded(engine, tmp_path):
    await engine.settle(a=write(tmp_path / "a", "one"))
    write(tmp_path / "a", "two")
    assert engine.weights() == ["one"]
    await engine.settle()
    await engine.settle(a=str(tmp_path / "a"))
    assert engine.weights() == ["two", "one"]


async def test_a_change_that_is_undone_returns_to_the_version_that_is_loaded(engine, tmp_path):
    for weights in ("one", "two", "one"):
        await engine.settle(a=write(tmp_path / weights, weights))
    await engine.wait(OLD_VERSION_LIFETIME)
    assert engine.weights() == ["one"]


@pytest.mark.parametrize(("weights", "why"), [("bad", "400 refused"), (None, "there is no")])
async def test_the_last_version_serves_until_a_faulty_one_is_mended(engine, tmp_path, weights, why):
    await engine.settle(a=write(tmp_path / "1", "one"))
    source = write(tmp_path / "2", weights) if weights else str(tmp_path / "2")
    await engine.settle(a=source)
    assert why in engine.adapters.errors[source]
    assert engine.weights() == ["one"]
    write(tmp_path / "2", "two")
    await engine.wait(RETRY_INTERVAL)
    await engine.until(lambda: not engine.adapters.errors)
    assert engine.weights() == ["two", "one"]


@pytest.mark.slow
async def test_a_hubs_name_is_found_with_the_engines_environment(engine, tmp_path):
    repository = tmp_path / "hub/models--org--a"
    for revision, commit in (("main", "1" * 40), ("v2", "2" * 40)):
        write(repository / "snapshots" / commit, revision)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
    engine.launch.env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    await engine.settle(a="org/a", b="org/a@v2", c="org/absent")
    assert sorted(engine.weights()) == ["main", "v2"]
    assert "the download failed: LocalEntryNotFound" in engine.adapters.errors["org/absent"]


async def test_a_download_holds_up_neither_the_engine_nor_other_adapters(engine, tmp_path):
    (tmp_path / "huggingface_hub.py").write_text(SLOW_HUB)
    os.mkfifo(pipe := tmp_path / "pipe")
    engine.launch.env = {"PYTHONPATH": str(tmp_path), "HF_HOME": str(pipe)}
    local = write(tmp_path / "b", "local")
    engine.adapters.wanted = {"a": Wanted("org/a"), "b": Wanted(local)}
    await engine.until(lambda: engine.adapters.pending == ["a"])
    assert engine.weights() == ["local"]
    await asyncio.to_thread(pipe.write_text, write(tmp_path / "a", "downloaded"))
    await engine.until(lambda: not engine.adapters.pending)
    assert engine.weights() == ["local", "downloaded"]


async def test_an_entry_loads_an_adapter_only_once_its_workers_have_the_same(start, tmp_path):
    source = write(tmp_path / "a", "one")
    worker = await start(["sleep", "600"], False, {"a": source}, reads_adapters=True)
    path = (await until(worker, adapters={"a": source}))["adapter_paths"][source]

    entry = await start(SIMULATED, adapters={"a": [source, path, ""]}, reads_adapters=True)
    await entry.set_adapters({"a": [source, path, "/another"], "b": [source + "/", path, path]})
    seen = await until(entry, phase="ready")
    assert list(seen["adapters"]) == ["b"]
    assert "a worker has: /another" in seen["adapter_errors"][source]


async def test_an_entry_waits_for_a_worker_that_is_still_fetching(engine, tmp_path):
    source = write(tmp_path / "a", "one")
    engine.adapters.wanted = {"a": Wanted(source, ("",)), "b": Wanted(source)}
    await engine.until(lambda: "b" in engine.adapters.loaded)
    await engine.wait(RETRY_INTERVAL)
    assert engine.adapters.pending == ["a"]
    await engine.settle(a=Wanted(source, (engine.adapters.paths[source],)))
    assert engine.adapters.loaded == {"a": source}


def test_a_copy_is_shared_and_is_removed_once_nobody_holds_it(copies, tmp_path):
    def copy(folder, weights):
        return AdapterCopy(Path(write(tmp_path / folder, weights)))

    def on_disk():
        return sorted(path.read_text() for path in copies.glob(f"*/{WEIGHTS}"))

    first, second = copy("a", "one"), copy("b", "one")
    assert first.path == second.path
    assert not (first.path / "optimizer.pt").exists()
    del first
    copy("c", "two")
    assert on_disk() == ["one", "two"]
    del second
    gc.collect()
    copy("d", "three")
    assert on_disk() == ["three"]
