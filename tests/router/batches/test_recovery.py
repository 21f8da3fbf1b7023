"""Whatever dies and whenever, each line has one result and is billed once."""

import asyncio
import contextlib
import errno
import os
import pickle
import shutil
import sqlite3
import sys
import time

import openai
import pytest

from router.batches.store import Store, StoreError
from router.config.routing import Retention
from tests.router.batches.app import echo, numbered
from tests.router.rig import model, until
from tests.router.scripted import after, hang
from tests.stored import STORED

RUNNER = """
import asyncio, pickle, sys
from router.batches.service import Batches
from router.gateway import Gateway

async def main(address, folder):
    async def find_router():
        return address
    await Batches(Gateway("batches-1", find_router), folder, interval=0.01).start()
    await asyncio.Event().wait()

asyncio.run(main(*pickle.load(sys.stdin.buffer)))
"""


async def check_once_each(app, job, count):
    job = await app.ended(job)
    assert await app.texts(job) == {str(n): str(n) for n in range(count)}
    assert (job.request_counts.completed, job.usage.output_tokens) == (count, 2 * count)
    rows = await app.rows()
    assert sorted(row.request_id for row in rows) == sorted(
        f"{job.id}-{n + 1}" for n in range(count)
    )
    assert {(row.outcome, row.output_tokens) for row in rows} == {("completed", 2)}


async def half_done(app, count=20):
    """Return a job of which half is stored, and the gate that holds the other half."""
    gate = asyncio.Event()
    await app.start(await app.rig.scripted(after(gate, echo)))
    app.engine.next += [echo] * (count // 2)
    job = await app.submit(numbered(count))
    await app.when(job, lambda job: job.request_counts.completed == count // 2)
    await until(lambda: len(app.engine.requests) == count)
    return job, gate


async def test_in_a_deploy_running_lines_finish_and_the_new_process_takes_over(app):
    job, gate = await half_done(app)
    old = app.rig.batches
    await app.start_batches()
    leaving = asyncio.create_task(old.stop(20, 20))
    assert isinstance(await app.rig.batches.address(), str)
    gate.set()
    await leaving
    await check_once_each(app, job, 20)
    assert len(app.engine.requests) == 20


async def test_results_that_were_written_but_not_committed_are_written_over(app, monkeypatch):
    job, gate = await half_done(app)

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        gate.set()
        assert "No space left" in (await app.when(job, lambda job: job.paused)).paused
        await app.rig.batches.stop(20, 20)
    await app.start_batches()
    await check_once_each(app, job, 20)
    assert len(app.engine.requests) == 30


async def test_a_bill_that_is_sent_again_counts_once(app, monkeypatch):
    async def fail(*_):
        raise StoreError

    with monkeypatch.context() as patch:
        patch.setattr(Store, "forget_bills", fail)
        job, gate = await half_done(app)
        await app.rig.batches.stop(0, 20)
    gate.set()
    await app.start_batches()
    await check_once_each(app, job, 20)


async def test_results_that_no_router_heard_of_are_billed_after_a_stop_of_everything(app):
    job, gate = await half_done(app)
    await app.rig.kill_router()
    gate.set()
    await app.when(job, lambda job: job.status == "completed")
    await app.rig.batches.stop(0, 0)
    await app.rig.replace_router()
    await app.start_batches()
    await check_once_each(app, job, 20)


@pytest.mark.slow
async def test_a_runner_that_is_killed_at_work_loses_and_doubles_nothing(app):
    await app.start(await app.rig.scripted(hang), chat=model(limit=8))
    job = await app.submit(numbered(300))
    await app.rig.batches.stop(0, 20)
    app.engine.script = echo
    runner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", RUNNER, stdin=asyncio.subprocess.PIPE
    )

    async def kill(request):
        runner.kill()
        return await echo(request)

    app.engine.next += [*[echo] * 150, kill]
    try:
        await runner.communicate(pickle.dumps((app.rig.router_address, app.folder)))
    finally:
        if runner.returncode is None:
            runner.kill()
    assert len(app.engine.requests) > 150
    await app.start_batches()
    await check_once_each(app, job, 300)


async def test_a_client_is_not_told_to_create_again_a_job_that_may_have_been_stored(
    app, monkeypatch
):
    await app.start()
    add_job = Store.add_job

    async def die_once_it_is_stored(store, job):
        await add_job(store, job)
        raise asyncio.CancelledError

    monkeypatch.setattr(Store, "add_job", die_once_it_is_stored)
    with pytest.raises(openai.InternalServerError, match="may have been created"):
        await app.submit(numbered(1), client=app.client.with_options(max_retries=1))
    assert len((await app.client.batches.list()).data) == 1


async def test_what_a_crash_left_is_removed_and_a_lost_input_fails_its_job(app):
    job, _ = await half_done(app)
    await app.rig.batches.stop(0, 20)
    stray = app.folder / "files" / "file-half-uploaded"
    stray.touch()
    (app.folder / "files" / job.input_file_id).unlink()
    await app.start_batches()
    job = await app.ended(job)
    assert (job.status, job.errors.data[0].code) == ("failed", "input_damaged")
    assert len(await app.texts(job)) == 10
    assert not stray.exists()


async def test_a_job_that_was_half_done_in_format_1_goes_on(app):
    shutil.copytree(STORED / "batches-1", app.folder)
    with contextlib.closing(sqlite3.connect(app.folder / "batches.db")) as db:
        db.executescript((app.folder / "batches.sql").read_text())
        (written_at,) = db.execute("SELECT created_at FROM files").fetchone()
    app.calendar.ahead = written_at - time.time()
    await app.rig.start(engine := await app.rig.scripted(echo))
    app.rig.router.usage.configure(Retention(keepDays="none"), [])  # the sample's bills are old
    await app.start_batches()
    app.client = app.rig.openai()
    (job,) = (await app.client.batches.list()).data
    await check_once_each(app, job, 4)
    assert len(engine.requests) == 2


async def test_a_later_releases_store_is_left_alone(tmp_path):
    db = sqlite3.connect(tmp_path / "batches.db")
    db.execute("PRAGMA user_version = 2")
    db.close()
    before = (tmp_path / "batches.db").read_bytes()
    with pytest.raises(StoreError, match=r"format version 2.*upgrade Sluice"):
        await Store(tmp_path).open()
    assert (tmp_path / "batches.db").read_bytes() == before
