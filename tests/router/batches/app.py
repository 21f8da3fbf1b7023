"""A rig with a ledger and the batches' process, used through OpenAI's client."""

import asyncio
import dataclasses
import json
import math
import time

from aiohttp import web

from router.clock import LiveClock
from router.usage import database
from tests.router.rig import config
from tests.router.scripted import WHOLE

ENDINGS = ("completed", "failed", "expired", "cancelled")
COMPLETIONS = "/v1/completions"


def line(name, url=COMPLETIONS, **body):
    body = {"model": "chat"} | (body or {"prompt": str(name)})
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


def jsonl(lines):
    return "".join(f"{each}\n" for each in lines).encode()


def numbered(count, prefix=""):
    return jsonl(line(f"{prefix}{n}") for n in range(count))


async def echo(request):
    """Answer with the prompt, so that a result shows which line it is for."""
    choice = {"index": 0, "text": (await request.json())["prompt"], "finish_reason": "stop"}
    return web.json_response(WHOLE | {"choices": [choice]})


class Calendar(LiveClock):
    """The live clock, whose date a test can move on."""

    ahead = 0

    @property
    def unix_time(self):
        return time.time() + self.ahead


class App:
    def __init__(self, rig, home):
        self.rig = rig
        self.folder = home / "batches"
        self.calendar = Calendar()
        rig.ledger = home / "usage.db"

    async def start(self, engine=None, **settings):
        self.engine = engine or await self.rig.scripted(echo)
        await self.rig.start(self.engine, **settings)
        await self.start_batches()
        self.client = self.rig.openai()

    async def start_batches(self):
        await self.rig.start_batches(self.folder, clock=self.calendar)

    async def configure(self, settings=None, **fields):
        self.rig.offer([self.engine], dataclasses.replace(settings or config(), **fields))
        await self.rig.publish(self.engine)

    def client_of(self, tenant):
        return self.client.with_options(default_headers={"x-sluice-tenant": tenant})

    async def submit(self, data, endpoint=COMPLETIONS, client=None, **options):
        client = client or self.client
        file = await client.files.create(file=("in.jsonl", data), purpose="batch")
        return await client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
        )

    async def when(self, job, condition, client=None):
        async with asyncio.timeout(60):
            while not condition(job := await (client or self.client).batches.retrieve(job.id)):
                await asyncio.sleep(0.01)
        return job

    async def ended(self, job, client=None):
        return await self.when(job, lambda job: job.status in ENDINGS, client)

    async def run(self, data, endpoint=COMPLETIONS):
        return await self.ended(await self.submit(data, endpoint))

    async def results(self, file_id, client=None):
        """Return a result file's lines by `custom_id`, of which none may come twice."""
        if not file_id:
            return {}
        text = (await (client or self.client).files.content(file_id)).text
        lines = [json.loads(each) for each in text.splitlines()]
        by_id = {each["custom_id"]: each for each in lines}
        assert len(by_id) == len(lines)
        return by_id

    async def texts(self, job):
        results = await self.results(job.output_file_id)
        return {k: v["response"]["body"]["choices"][0]["text"] for k, v in results.items()}

    async def rows(self):
        """Stop the batches' process, which hands in its bills, and return the ledger's rows."""
        await self.rig.batches.stop(20, 20)
        with database.reading(self.rig.ledger) as db:
            return list(database.read_rows(db, 0, math.inf))

    @property
    def contents(self):
        return sorted((self.folder / "files").iterdir())
