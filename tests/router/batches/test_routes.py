"""The Files and Batch API, as OpenAI's client uses it."""

import asyncio
import os
import stat

import openai
import pytest
from openai.types import Batch, FileObject

from router.api.batches import BatchesProxy
from router.batches import store
from router.batches.records import KEEP_SECONDS
from tests.router.batches.app import COMPLETIONS, jsonl, line, numbered
from tests.router.rig import HELLO, until
from tests.router.scripted import hang

FORM = {"content-type": "multipart/form-data; boundary=b"}
FILE_HEAD = b'--b\r\ncontent-disposition: form-data; name="file"; filename="f"\r\n\r\n'


async def upload(client, data=b"x", **options):
    return await client.files.create(file=("in.jsonl", data), purpose="batch", **options)


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as raised:
        await call
    return raised.value.status_code, raised.value.code


@pytest.mark.filterwarnings("ignore::aiohttp.multipart.BadContentDispositionHeader")
async def test_a_file_is_kept_privately_listed_read_and_really_deleted(app):
    await app.start()
    data = bytes(range(256)) * 5000
    file = await app.client.files.create(file=("../é;a;b.jsonl", data), purpose="batch")
    FileObject.model_validate(file.to_dict())
    assert (file.bytes, file.expires_at - file.created_at) == (len(data), KEEP_SECONDS)
    assert file.filename == "../é;a;b.jsonl"
    assert await app.client.files.retrieve(file.id) == file
    assert (await app.client.files.content(file.id)).content == data
    modes = {stat.S_IMODE(path.stat().st_mode) for path in app.folder.rglob("*") if path.is_file()}
    assert modes == {0o600}

    assert (await app.client.files.delete(file.id)).deleted
    assert not app.contents
    assert await refusal(app.client.files.content(file.id)) == (404, "file_not_found")


async def test_a_list_pages_either_way_even_past_what_was_deleted(app):
    await app.start()
    ids = [(await upload(app.client)).id for _ in range(5)]
    files = app.client.files
    assert [file.id async for file in files.list(limit=2, order="asc")] == ids
    assert not (await files.list(purpose="batch_output")).data
    assert [(await files.delete(file.id)).id async for file in files.list(limit=2)] == ids[::-1]


@pytest.mark.slow
async def test_each_endpoint_is_answered_and_counted(app):
    await app.start(await app.rig.simulated())
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4, "stream": True},
        "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
        "/v1/embeddings": {"input": "Hello"},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    }
    jobs = []
    for endpoint, body in bodies.items():
        data = jsonl(line(name, endpoint, **body) for name in "ab")
        job = await app.ended(await app.submit(data, endpoint, metadata={"of": endpoint}))
        Batch.model_validate(job.to_dict())
        assert (job.status, job.model, job.metadata) == ("completed", "chat", {"of": endpoint})
        assert job.request_counts.to_dict() == {"total": 2, "completed": 2, "failed": 0}
        assert job.created_at <= job.in_progress_at <= job.finalizing_at <= job.completed_at
        assert job.error_file_id is None
        responses = [each["response"] for each in (await app.results(job.output_file_id)).values()]
        assert job.usage.total_tokens == sum(r["body"]["usage"]["total_tokens"] for r in responses)
        jobs.append(job)
    assert [job async for job in app.client.batches.list(limit=3)] == jobs[::-1]
    rows = await app.rows()
    assert len(rows) == 8
    assert sum(row.output_tokens for row in rows) == sum(job.usage.output_tokens for job in jobs)


async def test_a_tenant_sees_only_its_own(app):
    await app.start()
    job = await app.run(numbered(1))
    other = app.client_of("other")
    assert not (await other.files.list()).data and not (await other.batches.list()).data
    for call in (other.files.retrieve, other.files.content, other.files.delete):
        for file_id in (job.input_file_id, job.output_file_id):
            assert await refusal(call(file_id)) == (404, "file_not_found")
    for call in (other.batches.retrieve, other.batches.cancel):
        assert await refusal(call(job.id)) == (404, "batch_not_found")
    stolen = {"input_file_id": job.input_file_id, "endpoint": COMPLETIONS}
    assert (await refusal(other.batches.create(**stolen, completion_window="24h")))[0] == 404
    posing = await app.rig.get(
        "/v1/files", {"x-sluice-tenant": "other", "x-sluice-owner": '["default"]'}
    )
    assert posing.json["data"] == []


async def test_the_process_answers_nobody_but_a_gateway(app):
    await app.start()
    await app.client.files.list()
    url = f"http://127.0.0.1:{(await app.rig.batches.address()).port}/v1/files"
    assert (await app.rig.get(url, {"x-sluice-owner": '["default"]'})).status == 403


async def test_a_file_past_a_limit_is_refused_and_leaves_nothing(app, monkeypatch):
    await app.start(bounds={"maxFileBytes": 1000, "maxStoredBytes": 1500})
    assert await refusal(upload(app.client, b"x" * 1001)) == (413, "file_too_large")
    kept = await upload(app.client, b"x" * 1000)
    assert await refusal(upload(app.client, b"x" * 501)) == (413, "storage_quota_exceeded")
    assert len(app.contents) == 1
    await upload(app.client_of("other"), b"x" * 1000)
    await app.client.files.delete(kept.id)
    await upload(app.client, b"x" * 501)
    monkeypatch.setattr(store, "DISK_RESERVE", 2**70)
    assert await refusal(upload(app.client)) == (507, "storage_unavailable")


async def test_an_upload_counts_towards_the_quota_until_it_has_ended(app):
    await app.start(bounds={"maxStoredBytes": 3 * 2**20})
    finish = asyncio.Event()

    async def slow_to_end():
        yield FILE_HEAD + b"x" * 2**21
        yield b'\r\n--b\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nbatch'
        await finish.wait()
        yield b"\r\n--b--\r\n"

    await app.client.files.list()
    first = app.rig.request("POST", "/v1/files", data=slow_to_end(), headers=FORM)
    first = asyncio.create_task(first)
    await until(lambda: app.contents and app.contents[0].stat().st_size > 2**20)
    assert await refusal(upload(app.client, b"x" * 2**21)) == (413, "storage_quota_exceeded")
    finish.set()
    assert (await first).status == 200


async def test_a_download_ends_when_its_client_leaves(app, monkeypatch):
    await app.start()
    file = await upload(app.client)
    os.truncate(app.contents[0], 2**28)  # which takes no room
    sizes, ended, serve = [], asyncio.Event(), BatchesProxy.__call__

    async def watched(proxy, scope, receive, send):
        def count(message):
            sizes.append(len(message.get("body", b"")))
            return send(message)

        await serve(proxy, scope, receive, count)
        ended.set()

    monkeypatch.setattr(BatchesProxy, "__call__", watched)
    (await app.rig.http.get(f"/v1/files/{file.id}/content")).close()
    await until(ended.is_set)
    assert sum(sizes) < 2**27


async def test_a_file_that_says_it_is_too_large_is_refused_unread(app):
    await app.start()

    async def never():
        yield FILE_HEAD
        await asyncio.Event().wait()

    headers = FORM | {"content-length": str(3 * 2**30)}
    reply = await app.rig.request("POST", "/v1/files", data=never(), headers=headers)
    assert (reply.status, reply.error["code"]) == (413, "file_too_large")


async def test_an_upload_goes_to_disk_as_it_comes_and_is_removed_if_cut_short(app):
    await app.start()
    await app.client.files.list()

    async def unending():
        yield FILE_HEAD + b"x" * 2**21
        await asyncio.Event().wait()

    sending = asyncio.create_task(
        app.rig.request("POST", "/v1/files", data=unending(), headers=FORM)
    )
    await until(lambda: app.contents and app.contents[0].stat().st_size >= 2**20)
    sending.cancel()
    await until(lambda: not app.contents)


async def test_a_bad_request_gets_a_400_and_stores_nothing(app):
    await app.start()
    post = app.rig.request
    for data in (b"", FILE_HEAD + b"no end", FILE_HEAD + b"x\r\n--b--\r\n", b"--b\r\nodd\r\n\r\n"):
        assert (await post("POST", "/v1/files", data=data, headers=FORM)).status == 400
    assert (await post("POST", "/v1/files", json={})).status == 400
    assert (await refusal(app.client.files.create(file=b"x", purpose="vision")))[0] == 400
    assert (await refusal(app.client.batches.list(limit=101)))[0] == 400
    assert not app.contents
    good = {"input_file_id": (await upload(app.client)).id, "endpoint": COMPLETIONS}
    for bad in ({"endpoint": "/v1/x"}, {"completion_window": "1h"}, {"metadata": {"a": "x" * 513}}):
        assert (await post("POST", "/v1/batches", json=good | bad)).status == 400
    assert (await post("POST", "/v1/batches", data=b"\xff{")).status == 400
    assert (await post("PUT", "/v1/batches")).error["code"] == "unknown_route"
    assert not (await app.client.batches.list()).data


async def test_the_input_of_a_running_job_stays_and_an_ended_job_cannot_be_cancelled(app):
    await app.start()
    done = await app.run(numbered(1))
    assert await refusal(app.client.batches.cancel(done.id)) == (409, "batch_ended")
    app.engine.script = hang
    job = await app.submit(numbered(1))
    assert await refusal(app.client.files.delete(job.input_file_id)) == (409, "file_in_use")


@pytest.mark.slow
async def test_files_and_then_jobs_expire(app):
    await app.start()
    hour = {"anchor": "created_at", "seconds": 3600}
    job = await app.ended(await app.submit(numbered(1), output_expires_after=hour))
    await upload(app.client, expires_after=hour)
    app.calendar.ahead = 3601
    assert [file.id async for file in app.client.files.list()] == [job.input_file_id]
    await until(lambda: len(app.contents) == 1)
    app.calendar.ahead = KEEP_SECONDS + 1
    await until(lambda: not app.contents)
    assert not (await app.client.batches.list()).data
