"""What reads a real GPU through `nvidia-smi`. In place of vLLM, PyTorch takes and frees memory."""

import asyncio
import contextlib
import shutil

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from serving.doctor.gpus import check_gpus
from serving.replica.nvidia_smi import list_gpus
from serving.replica.sleep import Sleeper, SwapError, used_shares

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")

SHARE = 0.6  # of the GPU, so that two do not fit


@pytest.fixture
def memory():
    """Give a function that makes this process hold a share of the first GPU, which must be idle."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or used_shares(["0"])[0] > 0.1:
        pytest.skip("PyTorch has no idle GPU")
    held = []

    def hold(share):
        held.clear()
        torch.cuda.empty_cache()
        size = int(share * torch.cuda.get_device_properties(0).total_memory)
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda:0"))

    yield hold
    hold(0)


@contextlib.asynccontextmanager
async def engine(hold, kept):
    """Give a session with an engine that has `SHARE` of the GPU, and `kept` while it sleeps."""
    asleep = False

    async def answer(request):
        nonlocal asleep
        if request.method == "POST":
            asleep = request.path == "/sleep"
            hold(kept if asleep else SHARE)
        return web.json_response({"is_sleeping": asleep})

    app = web.Application()
    app.router.add_route("*", "/{path}", answer)
    hold(SHARE)
    async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("/")) as session:
        yield session


def sleeper():
    return Sleeper(lambda: used_shares(["0"]), room_timeout=1)


def test_the_doctor_tells_an_idle_gpu_from_one_in_use(memory):
    def first_finding():
        return next(check_gpus(list_gpus(), None, idle=True))

    assert list_gpus()[0].capability
    assert first_finding().level == "ok"
    memory(SHARE)
    assert first_finding().level == "warning"


def test_an_engine_sleeps_and_wakes_only_when_there_is_room(memory):
    async def swap(subject):
        async with engine(memory, kept=0.05) as session:
            await subject.sleep(session)
            assert subject.gpu_kept == pytest.approx(0.05, abs=0.02)
            memory(SHARE)  # a neighbour's
            with pytest.raises(SwapError, match="another process holds"):
                await subject.wake(session)
            memory(0.05)
            await subject.wake(session)
            assert used_shares(["0"]) == pytest.approx([SHARE], abs=0.05)

    asyncio.run(swap(sleeper()))


def test_an_engine_that_keeps_its_memory_has_not_slept(memory):
    async def swap(subject):
        async with engine(memory, kept=SHARE) as session:
            with pytest.raises(SwapError, match="it kept"):
                await subject.sleep(session)

    asyncio.run(swap(sleeper()))
