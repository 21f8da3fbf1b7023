"""An engine that records what it is sent, and misbehaves on demand."""

import asyncio
import json
from collections import deque
from dataclasses import dataclass

import msgspec
from aiohttp import web

from router.engine_protocol import REPORTS_PATH, EngineReport
from router.engines.client import TRAITS_ID

DONE = b"data: [DONE]\n\n"
SSE = {"content-type": "text/event-stream"}
CONTEXT = 4096
WHOLE = {
    "model": "served",
    "choices": [{"index": 0, "text": "hi", "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 3, "completion_tokens": 2},
}


def chunk(text="a", finish=None, index=0, **fields):
    choice = {"index": index, "text": text, "finish_reason": finish}
    return event({"model": "served", "choices": [choice], **fields})


def event(fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion}


def report_line(**fields):
    """Return a report of a scheduler plugin, as it is streamed."""
    report = EngineReport(**{"kv_capacity": 4096, "max_sequences": 8} | fields)
    return msgspec.json.encode(report) + b"\n"


# A script is an aiohttp request handler. These are scripts, or return one.


async def answer(request):
    if (await request.json()).get("stream"):
        return await stream(chunk(), chunk(finish="stop"), DONE)(request)
    return web.json_response(WHOLE)


async def hang(request):
    await asyncio.Event().wait()


async def drop(request):
    request.transport.close()
    await hang(request)


def reply(status, body=b'{"error": {"message": "no"}}', **headers):
    async def script(request):
        return web.Response(status=status, body=body, headers=headers)

    return script


def after(gate, script=answer):
    """Return a script that waits for the event `gate`, and then runs `script`."""

    async def gated(request):
        await gate.wait()
        return await script(request)

    return gated


def stream(*steps):
    """Return a script that streams. A step is bytes to send, an event to wait for, or a script."""

    async def script(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for step in steps:
            if isinstance(step, bytes):
                await response.write(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else step(request))
        return response

    return script


def vllm_defaults(max_new_tokens=None, ceiling=False, lacks=(), **penalties):
    """Return a script that answers the questions about an engine's traits as vLLM would."""

    async def script(request):
        if request.path in lacks:
            return web.json_response({"detail": "Not Found"}, status=404)
        body = await request.json()
        if request.path == "/detokenize":
            return web.json_response({"prompt": "!"})
        limit = body.get("max_output_tokens") or max_new_tokens or CONTEXT - len(body["input"])
        settings = {"max_output_tokens": min(limit, max_new_tokens) if ceiling else limit}
        created = event({"type": "response.created", "response": settings | penalties})
        return await stream(b"event: response.created\n" + created, hang)(request)

    return script


@dataclass
class Seen:
    """A request that the engine has received."""

    data: bytes
    headers: dict
    aborted: bool = False

    @property
    def body(self):
        return json.loads(self.data)


class Scripted:
    """An engine that runs the scripts in `next`, one a request, and then always `script`."""

    def __init__(self, script=answer):
        self.script = script
        self.next = deque()
        self.health = reply(200)
        self.metrics = reply(404)
        self.reports = reply(404)
        self.models = reply(200, json.dumps({"data": [{"id": "served", "max_model_len": CONTEXT}]}))
        self.traits = vllm_defaults()
        self.report_requests = 0
        self.requests = []  # the clients'
        self.probes = []  # the router's own
        self.app = web.Application(
            client_max_size=2**26, handler_args={"handler_cancellation": True}
        )
        self.app.router.add_route("*", "/{path:.*}", self._handle)

    @property
    def prompts(self):
        return [seen.body["prompt"] for seen in self.requests]

    async def _handle(self, request):
        if request.path == REPORTS_PATH:
            self.report_requests += 1
            return await self.reports(request)
        if request.method == "GET":
            return await getattr(self, request.path.rpartition("/")[2])(request)
        if request.headers["x-request-id"] == TRAITS_ID:
            return await self.traits(request)
        seen = Seen(await request.read(), {k.lower(): v for k, v in request.headers.items()})
        is_probe = seen.headers["x-request-id"] == "sluice-probe"
        (self.probes if is_probe else self.requests).append(seen)
        script = self.next.popleft() if self.next and not is_probe else self.script
        try:
            return await script(request)
        except asyncio.CancelledError:
            seen.aborted = True
            raise
