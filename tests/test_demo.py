"""The parts of `make demo` that need no Ray."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest

from examples import demo
from serving.config.file import read_app
from tests.e2e.harness import is_running, wait_for
from tests.router.rig import Rig, until

# It stands for `sluice serve`, and leaves behind a child that Ctrl-C does not reach.
SERVE = """#!/bin/sh
sleep 600 &
echo $! >"$HOME/pid" && mv "$HOME/pid" "$HOME/child"
trap exit INT
wait
"""


def start(folder, serve):
    (folder / "sluice").write_text(serve)
    (folder / "sluice").chmod(0o700)
    code = f"from examples import demo; demo.BIN = demo.Path({str(folder)!r}); demo.main()"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"HOME": str(folder), "TMPDIR": str(folder)},
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_it_has_its_own_port_and_state(tmp_path):
    app = read_app(demo.write_config(tmp_path))
    assert Path(app.config.state_dir).parent == tmp_path
    assert app.url != read_app(demo.CONFIG).url


@pytest.mark.slow
async def test_the_engine_makes_room_in_the_reasoning_flood_for_a_light_tenant():
    clients = {client.tenant: client for client in demo.CLIENTS}
    config = read_app(demo.CONFIG).config
    slots = config.models[0].roles[0].engine_args["max-num-seqs"]
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        engine = await rig.simulated(max_num_seqs=slots, speed=1)
        await rig.start(engine, **config.routing().models)
        for _ in range(2 * slots):
            request = asyncio.create_task(demo.send(rig.http, "", clients["reasoner"]))
            stack.callback(request.cancel)
        await until(lambda: len(engine.scheduler.running) == slots)
        await demo.send(rig.http, "", clients["search"])
        assert engine.scheduler.totals.preemptions
        assert await rig.metric("requests_total", tenant="search", outcome="completed") == 1


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    with start(tmp_path, SERVE) as running:
        wait_for(lambda: (tmp_path / "child").exists() or running.poll() is not None)
        child = psutil.Process(int((tmp_path / "child").read_text()))
        running.send_signal(signal.SIGINT)
        assert running.wait(timeout=120) == 0
    wait_for(lambda: not is_running(child))
    assert {path.name for path in tmp_path.iterdir()} == {"sluice", "child"}


@pytest.mark.slow
def test_a_server_that_ends_has_its_log_shown(tmp_path):
    with start(tmp_path, "#!/bin/sh\necho no room") as running:
        assert "no room" in running.communicate(timeout=120)[1]
    assert running.returncode == 1
