"""`sluice batch`, against a real gateway, Router and store."""

import asyncio
import json

import pytest

from tests.router.batches.app import App, echo, jsonl, line, numbered
from tests.router.conftest import gateways, rig  # noqa: F401
from tests.router.rig import until
from tests.router.scripted import after, hang, reply
from tests.serving.cli.commands import sluice


@pytest.fixture
async def app(rig, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    app = App(rig, tmp_path)
    await app.start()
    app.batch = lambda *argv: asyncio.to_thread(sluice, "batch", *argv, "--url", rig.url)
    return app


def ids_in(path):
    return sorted(json.loads(each)["custom_id"] for each in path.read_text().splitlines())


async def test_run_writes_answers_and_errors_and_leaves_no_input_behind(app, tmp_path):
    (tmp_path / "in.jsonl").write_text(f"\n{line('a')}\r\n{line('b', n=1)}", "utf-16")
    done = await app.batch("run", "in.jsonl")
    assert done.exit_code == 1
    assert "1 of the requests have no answer; in.errors.jsonl says why" in done.stderr
    assert ids_in(tmp_path / "in.results.jsonl") == ["a"]
    assert ids_in(tmp_path / "in.errors.jsonl") == ["b"]
    assert not (await app.client.files.list(purpose="batch")).data


@pytest.mark.slow
async def test_run_outlasts_a_restart_and_a_second_run_picks_the_job_up(app, tmp_path):
    gate = asyncio.Event()
    app.engine.script = after(gate, echo)
    (tmp_path / "in.jsonl").write_bytes(numbered(3))
    first = asyncio.create_task(app.batch("run", "in.jsonl"))
    await until(lambda: len(app.engine.requests) == 3)
    await app.rig.batches.stop(0, 20)
    gate.set()
    await app.start_batches()
    assert (await first).exit_code == 0
    app.engine.script = reply(400)
    second = await app.batch("run", "in.jsonl", "-o", "out.jsonl")
    assert second.exit_code == 0 and "Picking up batch_" in second.stderr
    assert ids_in(tmp_path / "out.jsonl") == ["0", "1", "2"]
    assert (await app.batch("run", "in.jsonl", "--again")).exit_code == 1


async def test_a_bad_file_is_reported_by_line_and_the_input_is_never_overwritten(app, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line("a"), line("a")]))
    done = await app.batch("run", "in.jsonl")
    assert done.exit_code == 1
    assert "error: in.jsonl:2: The custom_id is the same as that of line 1." in done.stderr
    assert "would overwrite" in (await app.batch("run", "in.jsonl", "-o", "in.jsonl")).stderr
    assert "cannot write" in (await app.batch("run", "in.jsonl", "-o", "absent/out")).stderr


async def test_a_file_that_no_job_is_made_of_is_not_left_on_the_server(app, tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a", "/v1/rerank"))
    done = await app.batch("run", "in.jsonl")
    assert done.exit_code == 1 and "/v1/rerank" in done.stderr
    assert not app.contents


async def test_the_parts_of_a_split_file_keep_their_results_apart(app, tmp_path):
    for part in ("aa", "ab"):
        (tmp_path / f"in.{part}").write_text(line(part))
        assert (await app.batch("run", f"in.{part}")).exit_code == 0
    assert [ids_in(path) for path in sorted(tmp_path.glob("*.results.jsonl"))] == [["aa"], ["ab"]]


async def test_list_and_cancel_act_for_one_tenant(app):
    app.engine.script = hang
    client = app.client_of("ads")
    job = await app.submit(numbered(2), client=client)
    await app.when(job, lambda job: job.status == "in_progress", client)
    assert "no jobs" in (await app.batch("list")).stdout
    assert "There is no batch" in (await app.batch("cancel", job.id)).stderr
    listed = (await app.batch("list", "--tenant", "ads")).stdout
    assert job.id in listed and "in_progress: 0 of 2 answered" in listed
    assert (await app.batch("cancel", job.id, "--tenant", "ads")).exit_code == 0
    assert (await app.ended(job, client)).status == "cancelled"
