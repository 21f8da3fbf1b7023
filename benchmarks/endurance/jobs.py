"""The batches of the fault run: one job after another, and a check of what became of each line."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import aiohttp

from benchmarks.endurance import verdicts
from benchmarks.endurance.app import App, Stuck, until
from benchmarks.endurance.verdicts import Ending, Json, Request
from router.usage.billing import UsageRow

TENANT = "jobs"
LINES = 300
MODELS = ("chat", "code", "split")
PAUSE = 1.0  # seconds between two jobs, so that they leave the machine some CPU


@dataclass
class _Job:
    requests: list[Request]
    shown: Json
    results: list[Json] = field(default_factory=list)


class Jobs:
    """Keeps a job running while the block does, and then waits for the last to end."""

    def __init__(self, app: App, seed: int) -> None:
        self._app = app
        self._random = random.Random(seed)
        self._jobs: list[_Job] = []
        self._ending = False

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._keep_running())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ending = True
        if kind:
            self._task.cancel()
        else:
            await self._task

    @property
    def summary(self) -> str:
        results = [result for job in self._jobs for result in job.results]
        errors = sum(bool(result["error"]) for result in results)
        return f"{len(self._jobs)} jobs with {len(results):,} lines, of which {errors} failed"

    def check(self, rows: Iterable[UsageRow]) -> Iterator[str]:
        """Yield each line that lacks exactly one right result, and exactly one row that fits it."""
        billed: dict[str, list[int]] = {}
        for row in rows:
            billed.setdefault(row.request_id, []).append(row.output_tokens)
        for job in self._jobs:
            name = job.shown["id"]
            requests = {request.name: request for request in job.requests}
            counts = Counter(result["custom_id"] for result in job.results)
            if job.shown["status"] != "completed" or counts != Counter(list(requests)):
                yield f"{name} has {counts.total()} results for {len(counts)} lines: {job.shown}"
                continue
            for result in job.results:
                request = requests[result["custom_id"]]
                tokens = billed.pop(result["id"], [])
                if tokens != [0 if result["error"] else request.tokens]:
                    yield f"{result['id']} has rows for {tokens} output tokens: {result}"
                if not result["error"]:
                    ending, detail = verdicts.judge_whole(request, result["response"]["body"])
                    if ending is not Ending.WHOLE:
                        yield f"{result['id']} has a wrong answer: {detail[:300]}"
        yield from (f"{name} was billed, but has no result" for name in billed)

    async def _keep_running(self) -> None:
        for model in itertools.cycle(MODELS):
            if self._ending:
                return
            job = await self._submit([self._draw(model, n) for n in range(LINES)])
            self._jobs.append(job)
            await self._collect(job)
            await asyncio.sleep(PAUSE)

    def _draw(self, model: str, number: int) -> Request:
        prompt = f"Job {len(self._jobs)}. " * 40 + self._random.randbytes(8).hex()
        tokens = self._random.randrange(1, 40)
        return Request(TENANT, number, model, "batch", prompt, tokens, streamed=False)

    async def _submit(self, requests: list[Request]) -> _Job:
        endpoint = "/v1/chat/completions"
        lines = [{"custom_id": each.name, "url": endpoint, "body": each.body} for each in requests]
        found: Json = {}

        async def uploaded() -> object:
            form = aiohttp.FormData({"purpose": "batch"})
            form.add_field("file", "\n".join(map(json.dumps, lines)), filename="in.jsonl")
            found.update(json.loads(await self._call("POST", "files", data=form) or "{}"))
            return found

        async def created() -> bool:
            """Look before each try, since the last may have made the job and lost the reply."""
            if page := await self._call("GET", "batches?limit=1"):
                for newest in json.loads(page)["data"]:
                    if newest["input_file_id"] == found["id"]:
                        found["job"] = newest
                        return True
                asked = {"input_file_id": found["id"], "endpoint": endpoint}
                await self._call("POST", "batches", json=asked)
            return False

        await until(uploaded, "a file to be taken")
        await until(created, "a job to be made")
        return _Job(requests, found["job"])

    async def _collect(self, job: _Job) -> None:
        async def has_moved() -> bool:
            before = job.shown
            job.shown = (
                json.loads(await self._call("GET", f"batches/{before['id']}") or "0") or before
            )
            return any(job.shown[key] != before[key] for key in ("status", "request_counts"))

        while job.shown["status"] in ("validating", "in_progress"):
            await until(has_moved, f"{job.shown['id']} to go on")
        for file_id in filter(None, (job.shown["output_file_id"], job.shown["error_file_id"])):
            await self._download(file_id, job)

    async def _download(self, file_id: str, job: _Job) -> None:
        async def downloaded() -> bytes:
            data = await self._call("GET", f"files/{file_id}/content")
            job.results += map(json.loads, data.splitlines())
            return data

        await until(downloaded, f"{file_id} to download")

    async def _call(self, method: str, path: str, **body: object) -> bytes:
        """Return a reply's body, or nothing if it fails in a way that a fault explains."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            status, data = await asyncio.wait_for(self._app.call(TENANT, method, path, **body), 30)
            if 400 <= status < 500 and data.startswith(b'{"error"'):
                raise Stuck(f"{method} {path} got {status}: {data!r}")
            return data if status == 200 else b""
        return b""
