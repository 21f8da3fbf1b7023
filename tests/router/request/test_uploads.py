"""The budget for uploads in progress, with 100 bytes as one body's worth."""

import asyncio

import pytest

from router.errors import ApiError
from router.request.uploads import UploadBudget


class Sender:
    """One upload, which a test feeds piece by piece."""

    def __init__(self, budget, tenant, *pieces):
        self.read = 0
        self._pieces = asyncio.Queue()
        self.task = asyncio.create_task(self._upload(budget, tenant))
        self.send(*pieces)

    def send(self, *pieces):
        for piece in pieces:
            self._pieces.put_nowait(piece)

    async def _upload(self, budget, tenant):
        async with budget.open(tenant, 100) as upload:
            while piece := await self._pieces.get():
                budget.count(upload, piece)
                self.read += piece
                await budget.wait_for_room(upload)


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def budget():
    budget = UploadBudget(least_body_bytes=1)
    before = asyncio.all_tasks()
    yield budget
    for task in asyncio.all_tasks() - before - {asyncio.current_task()}:
        task.cancel()
    await settle()
    assert budget.size == 0


async def test_past_its_share_a_tenants_uploads_go_on_one_at_a_time(budget):
    senders = [Sender(budget, "a", *[10] * 9) for _ in range(5)]
    await settle()
    assert [each.read for each in senders] == [90, 90, 10, 10, 10]
    for each in senders:
        each.send(None)
    await asyncio.gather(*(each.task for each in senders))
    assert [each.read for each in senders] == [90] * 5


async def test_stalled_uploads_keep_no_other_tenant_waiting(budget):
    stalled = [Sender(budget, "a", 90) for _ in range(4)]
    await settle()
    await Sender(budget, "b", *[10] * 10, None).task
    await settle()
    assert [each.task.done() for each in stalled] == [False, False, False, True]
    with pytest.raises(ApiError) as raised:
        await stalled[-1].task
    assert (raised.value.status, raised.value.headers["retry-after"]) == (429, "1")


async def test_the_tenant_that_holds_the_most_is_refused_more(budget):
    small = Sender(budget, "b", 50)
    flood = [Sender(budget, "a", 50) for _ in range(20)]
    await settle()
    assert budget.size == 400 and not small.task.done()
    assert [each.task.exception().status for each in flood[7:]] == [429] * 13


async def test_an_upload_that_leaves_lets_the_next_go_on(budget):
    _, leaving, waiting = (Sender(budget, "a", 60, 10) for _ in range(3))
    await settle()
    assert waiting.read == 60
    leaving.task.cancel()
    await settle()
    assert waiting.read == 70
