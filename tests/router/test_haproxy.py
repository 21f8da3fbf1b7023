"""Serve's HAProxy, with its own timeouts and options, in front of a router with no Ray."""

import asyncio
import dataclasses
import re
import socket
import subprocess
import sys

import aiohttp
import jinja2
import pytest
from ray.serve._private.haproxy import HAProxyConfig, get_haproxy_binary
from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE
from ray.serve.schema import HTTPOptionsSchema

from tests.e2e.harness import example
from tests.router.rig import until
from tests.router.scripted import DONE, after, chunk, stream
from tests.router.test_bounds import BODY, PATH, endless, streaming

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Serve's HAProxy is for Linux")

CLIENT_TIMEOUT = 1  # in place of Serve's hour


@pytest.fixture
def in_front(tmp_path):
    """A function that starts HAProxy in front of a URL, and returns HAProxy's own."""
    started = []

    def start(url, client_timeout=3600):
        env = example("shared.yaml")["controller_options"]["runtime_env"]["env_vars"]
        retry_on = env["RAY_SERVE_HAPROXY_RETRY_ON"]
        config = dataclasses.replace(
            HAProxyConfig(), timeout_client_s=client_timeout, retry_on=retry_on
        )
        defaults = re.search(r"(?sm)^defaults.*?balance .*?$", HAPROXY_CONFIG_TEMPLATE)[0]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            (file := tmp_path / "haproxy.cfg").write_text(
                f"global\n maxconn 100\n{jinja2.Template(defaults).render(config=config)}\n"
                f"listen front\n bind fd@{listener.fileno()}\n"
                f" server one {url.partition('//')[2]}\n"
            )
            command = [get_haproxy_binary(), "-db", "-f", file]
            started.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_serve_does_not_time_an_answer():
    assert HAProxyConfig().timeout_server_s is HTTPOptionsSchema().request_timeout_s is None


@pytest.mark.slow
async def test_a_silence_outlasts_the_client_timeout_before_and_after_the_first_event(
    rig, in_front
):
    engine, prefilled = await rig.scripted(), asyncio.Event()
    engine.next += [after(prefilled), stream(prefilled, chunk(), DONE)]
    engine.next.append(stream(chunk(), prefilled, chunk(), DONE))
    await rig.start(engine)

    async def ask(streamed):
        async with http.post(PATH, json=BODY | {"stream": streamed}) as response:
            return response.status, not streamed or (await response.read()).endswith(DONE)

    async with aiohttp.ClientSession(in_front(rig.url, CLIENT_TIMEOUT)) as http:
        requests = []
        for streamed in (False, True, True):
            requests.append(asyncio.create_task(ask(streamed)))
            await until(lambda: len(engine.requests) == len(requests))
        await asyncio.sleep(2.2 * CLIENT_TIMEOUT)
        prefilled.set()
        assert await asyncio.gather(*requests) == [(200, True)] * 3


async def test_a_stalled_reader_is_noticed_behind_haproxy(rig, in_front, caplog):
    caplog.set_level("CRITICAL", "uvicorn.error")  # as Serve does
    engine = await rig.scripted(endless(chunk("x" * 50_000)))
    await rig.start(engine, bounds={"sendTimeout": "100ms"})
    async with streaming(in_front(rig.url)):
        await until(lambda: engine.requests and engine.requests[0].aborted)
        assert await rig.at_rest()
