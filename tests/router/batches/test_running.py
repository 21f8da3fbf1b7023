"""How a job's lines are queued, and what becomes of those that do not get an answer."""

import asyncio
import shutil
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from router.batches import store
from router.batches.records import WINDOW_SECONDS
from router.batches.window import AHEAD
from router.config.keys import hash_of
from router.config.routing import Access
from router.division import Division
from router.flow.config import TenantLimits
from tests.router.batches.app import echo, jsonl, line, numbered
from tests.router.rig import ScaledClock, model, until
from tests.router.scripted import WHOLE, after, hang, reply

KEY = hash_of(b"the-callers-key")


def codes(results):
    return {name: result["error"]["code"] for name, result in results.items()}


async def test_a_job_with_a_bad_line_or_model_fails_and_runs_nothing(app):
    await app.start()
    job = await app.run(jsonl([line("a"), line("a")]))
    (error,) = job.errors.data
    assert (job.status, error.line, error.code) == ("failed", 2, "duplicate_custom_id")
    job = await app.run(jsonl([line("a", model="absent", prompt="a")]))
    assert (job.status, job.errors.data[0].code) == ("failed", "model_not_found")
    assert not (app.engine.requests or job.output_file_id or job.error_file_id)
    assert len(app.contents) == 2


async def test_a_line_that_fails_goes_to_the_error_file_and_the_rest_go_on(app):
    async def script(request):
        prompt = (await request.json())["prompt"]
        if prompt == "pretty":
            return web.json_response(WHOLE, dumps=lambda _: '{"choices": [\r\n{"text": "\u2028"}]}')
        odd = {"refused": reply(400), "html": reply(400, b"<p>\n\xff")}
        return await odd.get(prompt, echo)(request)

    await app.start(await app.rig.scripted(script))
    job = await app.run(jsonl([*map(line, ("a", "refused", "html", "pretty")), line("bare", n=1)]))
    assert job.status == "completed"
    assert await app.texts(job) == {"a": "a", "pretty": "\u2028"}
    errors = await app.results(job.error_file_id)
    assert codes(errors) == {"refused": "invalid", "html": "invalid", "bare": "invalid_request"}
    assert errors["refused"]["response"]["status_code"] == 400
    assert errors["refused"]["error"]["message"] == "no"


async def test_a_line_outlasts_an_engines_passing_errors_and_is_billed_once(app, quick_trials):
    await app.start()
    app.engine.next += [reply(500), reply(500), reply(429)]
    job = await app.run(numbered(1))
    assert await app.texts(job) == {"0": "0"}
    assert [row.outcome for row in await app.rows()] == ["completed"]


async def test_a_bounded_window_waits_behind_any_other_request(app):
    gate = asyncio.Event()
    engine = await app.rig.scripted(after(gate, echo))
    await app.start(engine, chat=model(limit=1, preemption=False, maxRequests=2))
    job = await app.submit(numbered(AHEAD + 10))
    await until(lambda: app.rig.open_requests == AHEAD + 1)
    chat = await app.rig.begin("chat")
    assert app.rig.open_requests == AHEAD + 2
    gate.set()
    assert (await chat).status == 200
    assert (await app.ended(job)).request_counts.completed == AHEAD + 10
    assert engine.prompts[1] == "chat"


@pytest.mark.slow
async def test_tenants_share_equally_and_so_do_one_tenants_jobs(app):
    gate = asyncio.Event()
    engine = await app.rig.scripted(after(gate, echo))
    await app.start(engine, tenants=["default", "other"], chat=model(limit=4))
    jobs = [await app.submit(numbered(300, name)) for name in "ab"]
    await app.submit(numbered(300, "c"), client=app.client_of("other"))
    await until(lambda: app.rig.open_requests == 2 * AHEAD + 4)
    await app.when(jobs[1], lambda job: job.status == "in_progress")
    gate.set()
    await until(lambda: len(engine.requests) >= 400)
    first = [prompt[0] for prompt in engine.prompts[:400]]
    assert first.count("c") == pytest.approx(200, abs=40)
    assert first.count("b") >= 60


async def test_a_job_on_a_later_routers_model_is_billed_once_and_seen_by_the_first(app):
    app.rig.division = Division(2, {"chat": 1})
    await app.start()
    job = await app.run(numbered(5))
    await until(lambda: [each.completed for each in app.rig.router.jobs] == [5])
    assert [row.batch for row in await app.rows()] == [job.id] * 5


async def test_lines_wait_for_a_model_that_has_no_replica(app):
    await app.start()
    await app.rig.publish()
    job = await app.submit(numbered(2))
    await until(lambda: app.rig.open_requests == 2)
    await app.rig.publish(app.engine)
    assert (await app.ended(job)).request_counts.completed == 2


async def test_lines_wait_out_a_rate_limit_and_leave_half_but_fail_on_a_spent_budget(app):
    app.rig.clock = clock = ScaledClock(1e-9)
    await app.start()
    await app.configure(limits={"default": TenantLimits(requestsPerMinute=4)})
    job = await app.submit(numbered(4))
    await app.when(job, lambda job: job.request_counts.completed >= 2)
    assert [(await app.rig.complete()).status for _ in range(3)] == [200, 200, 429]
    clock.advance(61)
    assert (await app.ended(job)).request_counts.completed == 4
    await app.configure(limits={"default": TenantLimits(tokensPerMonth=1)})
    job = await app.run(jsonl([line("a", prompt="many words " * 9)]))
    assert codes(await app.results(job.error_file_id)) == {"a": "rejected-budget-spent"}


async def cancel(app, job):
    assert (await app.client.batches.cancel(job.id)).status in ("cancelling", "cancelled")


async def let_expire(app, job):
    app.calendar.ahead = WINDOW_SECONDS


async def revoke_key(app, job):
    await app.configure(access=Access({hash_of(b"another"): "default"}))


async def let_key_expire(app, job):
    owners = {KEY: "default", hash_of(b"another"): "default"}
    await app.configure(access=Access(owners, expiries={KEY: time.time()}))


async def take_model_away(app, job):
    await app.configure(
        access=Access({hash_of(b"another"): "default", KEY: "default"}, models={"default": []})
    )


@pytest.mark.parametrize(
    ("stop", "status", "code"),
    [
        (cancel, "cancelled", "batch_cancelled"),
        (let_expire, "expired", "batch_expired"),
        (revoke_key, "failed", "invalid_api_key"),
        (let_key_expire, "failed", "invalid_api_key"),
        (take_model_away, "failed", "model_not_allowed"),
    ],
)
async def test_a_job_that_is_stopped_keeps_its_answers_and_accounts_for_the_rest(
    app, stop, status, code
):
    await app.start(await app.rig.scripted(hang))
    await app.configure(access=Access({KEY: "default", hash_of(b"another"): "default"}))
    app.engine.next += [echo] * 3
    job = await app.submit(numbered(200))
    await app.when(job, lambda job: job.request_counts.completed == 3)
    await stop(app, job)
    app.client = app.client.with_options(api_key="another")
    job = await app.ended(job)
    answers, errors = await app.texts(job), codes(await app.results(job.error_file_id))
    assert (job.status, len(answers), set(errors.values())) == (status, 3, {code})
    assert sorted(map(int, [*answers, *errors])) == list(range(200))
    assert await app.rig.at_rest()


async def test_a_full_disk_pauses_a_job_and_says_so(app, monkeypatch):
    gate = asyncio.Event()
    await app.start(await app.rig.scripted(after(gate, echo)), chat=model(limit=1))
    job = await app.submit(numbered(AHEAD + 10))
    await until(lambda: app.engine.requests)
    with monkeypatch.context() as patch:
        patch.setattr(store, "DISK_RESERVE", 2**70)
        await until(lambda: [job.paused for job in app.rig.router.jobs if job.paused])
        gate.set()
        await until(lambda: not app.rig.open_requests)
        job = await app.when(
            job, lambda job: job.request_counts.completed == len(app.engine.requests)
        )
        assert (job.status, job.paused) == ("in_progress", "The server's disk is full.")
    job = await app.ended(job)
    assert (job.request_counts.completed, job.paused) == (AHEAD + 10, None)


async def test_a_job_that_is_cancelled_on_a_full_disk_uses_at_most_half_the_reserve(
    app, monkeypatch
):
    await app.start(await app.rig.scripted(hang))
    job = await app.submit(numbered(AHEAD * 4))
    await until(lambda: app.engine.requests)
    disk = SimpleNamespace(free=store.DISK_RESERVE * 0.4)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    await cancel(app, job)
    job = await app.when(job, lambda job: job.request_counts.failed and job.paused)
    assert job.status == "cancelling" and job.request_counts.failed < AHEAD * 4
    disk.free = store.DISK_RESERVE * 0.6
    assert (await app.ended(job)).request_counts.failed == AHEAD * 4


@pytest.mark.slow
async def test_results_count_towards_the_quota_and_deleting_files_lets_a_job_go_on(app):
    data = numbered(200)
    await app.start(bounds={"maxStoredBytes": len(data) + 100_000})
    ballast = await app.client.files.create(file=b"x" * 99_999, purpose="batch")
    gate = asyncio.Event()
    app.engine.next += [echo, after(gate, echo)]
    job = await app.when(await app.submit(data), lambda job: job.paused)
    assert "maxStoredBytes" in job.paused
    gate.set()
    await app.client.files.delete(ballast.id)
    assert (await app.ended(job)).request_counts.completed == 200


@pytest.mark.slow
async def test_the_router_hears_of_a_job_that_would_miss_its_window(app):
    await app.start(await app.rig.scripted(hang))
    gate = asyncio.Event()
    app.engine.next.append(after(gate, echo))
    await app.submit(numbered(10_000)[: 2**17].rpartition(b"\n")[0])
    await until(lambda: app.engine.requests)
    gate.set()
    await until(lambda: [job for job in app.rig.router.jobs if job.seconds_left])
    app.calendar.ahead = WINDOW_SECONDS - 300
    await until(lambda: app.rig.router.jobs[0].late)
