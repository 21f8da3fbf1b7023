"""`python -m serving.simulated`: its flags, its imports and its signals."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager

import aiohttp
import pytest

from serving.simulated.options import Options, parser
from serving.simulated.scheduler import SchedulerLimits


def parse(line):
    return Options(**vars(parser().parse_args(line.split())))


def test_the_defaults_are_the_h100s():
    assert parse("").limits == SchedulerLimits(1024, 8192, 16, 29_205, prefix_caching=True)


def test_flags_set_the_schedulers_limits():
    options = parse(
        "--max-num-seqs 2 --max-num-batched-tokens 64 --block-size 8 "
        "--num-gpu-blocks-override 10 --no-enable-prefix-caching --max-loras 3"
    )
    assert options.limits == SchedulerLimits(2, 64, 8, 10, prefix_caching=False, max_loras=3)
    assert options.context_length == 80
    assert options.scheduler_plugin and not parse("--no-scheduler-plugin").scheduler_plugin


@pytest.mark.parametrize(
    "line",
    [
        "--speed 0",
        "--speed nan",
        "--max-num-seqs 1.5",
        "--startup-delay -1",
        "--kv-transfer-config {",
        '--kv-transfer-config {"kv_role":"both"}',
        "--max-model 10",
        "--dtype float32",
    ],
)
def test_a_bad_flag_is_named_in_the_error(line, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert line.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_nothing_slow_is_imported():
    code = "import sys, serving.simulated.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"ray", "vllm", "pydantic", "fastapi"}.isdisjoint(modules)


@contextmanager
def started(*flags):
    command = [sys.executable, "-m", "serving.simulated", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Simulated")
            yield process
        finally:
            process.kill()


def test_a_worker_runs_until_it_is_signalled():
    with started("--headless") as worker:
        assert worker.poll() is None
        worker.terminate()
        assert worker.wait(10) == 0


async def until_healthy(session):
    while True:
        try:
            async with session.get("/health", raise_for_status=True):
                return
        except aiohttp.ClientError:
            await asyncio.sleep(0.02)


@pytest.mark.slow
async def test_sigterm_does_not_wait_for_a_stream(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = {"prompt": "a", "max_tokens": 100_000, "stream": True}
    with started("--port", str(port), "--startup-delay", "0.1") as server:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            await asyncio.wait_for(until_healthy(session), 30)
            async with session.post("/v1/completions", json=request) as response:
                assert (await response.content.readline()).startswith(b"data: ")
                server.terminate()
                assert server.wait(10) == 0
                with pytest.raises(aiohttp.ClientPayloadError):
                    await response.read()
