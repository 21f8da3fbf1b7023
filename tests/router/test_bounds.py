"""Each bound, through HTTP and the handle."""

import asyncio
import contextlib
import json
import socket

import pytest
from aiohttp import web

from router.api.inference import infer
from router.api.reader import RequestReader
from router.config.bounds import CONFIG_VARIABLE
from router.errors import ApiError
from router.relay.engine_call import REPORT_SECONDS
from router.request.body import Body, Route
from router.request.caller import Caller
from tests.router.rig import ADMIN, TOKEN, ScaledClock, until
from tests.router.scripted import DONE, SSE, WHOLE, after, chunk, hang, reply, stream

PATH = "/v1/completions"
BODY = {"model": "chat", "prompt": "Hello"}
STILL = 1e-6  # a clock's speed


@contextlib.asynccontextmanager
async def connected(url, path=PATH, body=b"", length=None, method="POST"):
    """Send a request, and give a reader that takes nothing from the socket until it is read."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    reader, writer = await asyncio.open_connection(sock=sock)
    head = f"{method} {path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\n"
    writer.write(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
    try:
        yield reader
    finally:
        writer.transport.abort()


def streaming(url):
    return connected(url, body=json.dumps(BODY | {"stream": True}).encode())


def endless(piece, headers=SSE, status=200):
    async def script(request):
        response = web.StreamResponse(headers=headers, status=status)
        await response.prepare(request)
        while True:
            await response.write(piece)
            await asyncio.sleep(0)

    return script


@pytest.fixture
def start_clock(rig):
    """Hold time all but still until this is called, so that a busy machine causes no silence."""
    rig.clock = ScaledClock(STILL)
    return lambda: rig.clock.set_speed(1)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("key", "limit", "status", "code", "at", "past"),
    [
        ("maxBodyBytes", 99, 413, "body_too_large", {"prompt": "x" * 60}, {"prompt": "x" * 99}),
        ("maxBodyDepth", 9, 413, "body_too_deep", {"a": nested(8)}, {"a": nested(9)}),
        ("maxBodyValues", 9, 413, "too_many_values", {"prompt": [1] * 8}, {"prompt": [1] * 9}),
        ("maxBodyParts", 9, 413, "too_many_parts", {"prompt": [""] * 4}, {"prompt": [""] * 5}),
        ("maxSequences", 6, 400, "too_many_sequences", {"n": 6}, {"n": 4, "prompt": ["a", "b"]}),
    ],
)
async def test_a_body_past_a_bound_is_rejected(rig, key, limit, status, code, at, past):
    engine = await rig.scripted()
    await rig.start(engine, bounds={key: limit})
    refused = await rig.complete(**past, headers={"x-request-id": "r"})
    assert (refused.status, refused.error["code"]) == (status, code)
    assert refused.error["message"].endswith(f" {key}, {limit}.")
    with pytest.raises(RuntimeError, match=key) as raised:
        await rig.handle.completions(BODY | past, request_id="r")
    assert (raised.value.status, raised.value.reason, engine.requests) == (status, code, [])
    assert (await rig.complete(**at)).status == 200
    assert await rig.handle.completions(BODY | at)
    await rig.in_step()
    assert [each["refusal"]["setting"] for each in await rig.router.recent.find("r")] == [key] * 2


@pytest.mark.parametrize(("method", "path"), [("POST", PATH), ("PUT", "/admin/config")])
async def test_an_upload_that_is_too_long_or_too_slow_is_rejected(rig, method, path):
    await rig.start(bounds={"uploadTimeout": "50ms"})
    async with connected(rig.url, path, length=10**12, method=method) as reader:
        assert b" 413 " in await reader.readline()
    async with connected(rig.url, path, b"{", length=2, method=method) as reader:
        reply = await reader.read()  # to the end of the connection
    assert b" 408 " in reply and b"within uploadTimeout, 0.05s" in reply


async def test_a_body_of_no_stated_length_is_rejected_before_its_end(rig):
    async def unfinished():
        yield b" " * 2000
        await asyncio.Event().wait()

    await rig.start(bounds={"maxBodyBytes": "1k"})
    assert (await rig.request("POST", PATH, data=unfinished())).status == 413


async def test_an_admins_body_has_a_configs_limits(rig, monkeypatch):
    monkeypatch.setenv(CONFIG_VARIABLE, "1.6k")
    await rig.start(bounds={"maxBodyBytes": 1})
    for path in ("/admin/config", "/admin/objectives/a"):
        for body in ("x" * 1600, [1] * 101, nested(65)):
            refused = await rig.request("PUT", path, json=body, headers=ADMIN)
            assert (refused.status, refused.error["code"]) == (413, "config_too_large")
    assert not rig.fleet.calls
    assert (await rig.request("PUT", "/admin/config", json=[1] * 100, headers=ADMIN)).status == 200


async def test_headers_are_bounded_on_every_route(rig):
    await rig.start(bounds={"maxHeaderBytes": "2k"})
    long = {"cookie": "x" * 2000}
    replies = [await rig.get(path, long) for path in ("/v1/models", "/health", "/admin/status")]
    replies += [await rig.complete(headers=long), await rig.get("/health?" + "x" * 2000)]
    assert {(each.status, each.error["code"]) for each in replies} == {(431, "headers_too_large")}
    assert (await rig.get("/health", {"cookie": "x" * 1500})).status == 200


async def test_a_tenants_name_is_bounded(rig):
    await rig.start(await rig.scripted(), bounds={"maxTenantNameLength": 200})
    assert (await rig.complete(headers={"x-sluice-tenant": "x" * 200})).status == 200
    assert await rig.handle.completions(BODY, tenant="x" * 200)
    assert (
        "1 to 200" in (await rig.complete(headers={"x-sluice-tenant": "x" * 201})).error["message"]
    )
    with pytest.raises(RuntimeError, match="1 to 200"):
        await rig.handle.completions(BODY, tenant="x" * 201, request_id="r")
    assert await rig.metric("turned_away_total", code="invalid_request") == 2


async def test_a_bound_that_is_lifted_during_an_upload_still_rejects_it_clearly(rig):
    await rig.start(bounds={"maxBodyBytes": 9})

    async def receive():
        await rig.publish(bounds={"maxBodyBytes": "none"})
        await until(lambda: rig.front.config.bounds.max_body_bytes > 9)
        return {"type": "http.request", "body": b" " * 10}

    scope, sent = {"path": PATH, "query_string": b"", "headers": []}, asyncio.Queue()
    reader = RequestReader(rig.front, rig.gateways[0].owner.find_refusal)
    await infer(reader, Route.COMPLETIONS, scope, receive, sent.put)
    assert sent.get_nowait()["status"] == 413


async def test_a_name_that_every_event_would_repeat_is_short(rig):
    await rig.start(await rig.scripted())
    rewritten = {"x-llm-d-model-name-rewrite": "chat"}
    assert (await rig.complete(model="x" * 2000, headers=rewritten)).status == 400


async def test_a_reader_that_stalls_loses_its_place_and_is_told(rig, caplog):
    caplog.set_level("CRITICAL", "uvicorn.error")  # as Serve does
    engine = await rig.scripted(endless(chunk("x" * 50_000)))
    await rig.start(engine, bounds={"sendTimeout": "100ms"})
    async with streaming(rig.url) as reader:
        await until(lambda: engine.requests and engine.requests[0].aborted)
        assert await rig.at_rest()
        seen = b""
        while not seen.endswith(b"\r\n0\r\n\r\n") and (more := await reader.read(2**20)):
            seen = seen[-999:] + more
    # If it comes back too late for the error, the body is left unfinished.
    assert b"read nothing for sendTimeout" in seen or not seen.endswith(b"\r\n0\r\n\r\n")
    assert DONE not in seen
    assert await rig.metric("requests_total", outcome="cancelled") == 1
    assert rig.health(engine).usable and len(engine.requests) == 1


@pytest.mark.slow
async def test_an_unstreamed_answer_is_whole_if_it_is_read_and_else_is_not_kept(rig):
    fields = WHOLE | {"model": "chat", "padding": "0123456789" * 2**21}
    await rig.start(engine := await rig.scripted(reply(200, json.dumps(fields))))
    assert (await rig.complete()).json == fields
    await rig.publish(engine, bounds={"sendTimeout": "10ms"})
    scope = {"type": "http", "path": PATH, "query_string": b"", "headers": []}
    arriving = asyncio.Queue()
    arriving.put_nowait({"type": "http.request", "body": json.dumps(BODY).encode()})
    taken = asyncio.Queue(maxsize=2)  # the headers, and one write
    reader = RequestReader(rig.front, rig.gateways[0].owner.find_refusal)
    await infer(reader, Route.COMPLETIONS, scope, arriving.get, taken.put)
    head, written = taken.get_nowait(), taken.get_nowait()
    assert (head["status"], written["more_body"]) == (200, True)
    assert len(written["body"]) < 2**22


async def test_waiting_for_a_reader_is_not_the_engines_silence(rig, start_clock):
    class Stalled:
        async def start(self, headers):
            start_clock()
            await asyncio.Event().wait()

    await rig.start(await rig.scripted(), bounds={"sendTimeout": "100ms", "silenceTimeout": "10ms"})
    body = Body(Route.COMPLETIONS, json.dumps(BODY).encode(), rig.front.config.bounds)
    with pytest.raises(ApiError) as raised:
        await rig.front.serve(body, Caller("r"), Stalled())
    assert "sendTimeout" in raised.value.message


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_long_prefill_is_no_stalled_reader(rig, streamed):
    engine = await rig.scripted(after(prefilled := asyncio.Event()))
    await rig.start(engine, bounds={"sendTimeout": "20ms"})
    request = await rig.begin(stream=streamed)
    await asyncio.sleep(0.1)
    prefilled.set()
    assert (await request).status == 200


@pytest.mark.parametrize(
    ("script", "streamed"),
    [(hang, False), (hang, True), (stream(hang), True), (stream(b"{", hang), False)],
    ids=["whole", "no headers", "no event", "half a body"],
)
async def test_a_request_that_an_engine_forgets_is_taken_back(rig, start_clock, script, streamed):
    await rig.start(engine := await rig.scripted(script), bounds={"silenceTimeout": "20ms"})
    request = await rig.begin(stream=streamed)
    await until(lambda: engine.requests)
    start_clock()
    reply = await request
    assert (reply.status, reply.error["code"]) == (502, "engine-error")
    assert reply.error["message"] == "The engine sent nothing for silenceTimeout, 0.02s."
    await until(lambda: engine.requests[0].aborted)
    assert await rig.at_rest()


async def test_a_stream_that_falls_silent_ends_in_an_error(rig, start_clock):
    await rig.start(await rig.scripted(stream(chunk(), hang)), bounds={"silenceTimeout": "20ms"})
    chunks = await rig.handle.stream_completions(BODY)
    async with rig.open_stream() as response:
        assert await anext(chunks)
        start_clock()
        assert b"sent nothing for silenceTimeout" in await response.read()
    with pytest.raises(RuntimeError, match="silenceTimeout"):
        await anext(chunks)


@pytest.mark.slow
async def test_each_event_puts_the_silence_timeout_off(rig):
    async def tick(request):
        await asyncio.sleep(0.12)  # so that the timeout is checked well into the stream
        rig.clock.advance(REPORT_SECONDS)

    rig.clock = ScaledClock(STILL)
    engine = await rig.scripted(stream(*[chunk(), tick] * 10, DONE))
    await rig.start(engine, bounds={"silenceTimeout": "800ms"})
    assert (await rig.complete(stream=True)).events[10] == "DONE"


@pytest.mark.parametrize(
    ("script", "streamed"),
    [
        (endless(b"x" * 9999, {}), False),
        (endless(b"x" * 9999, {}, 500), False),
        (endless(b"x" * 9999), True),
        (stream(chunk(), *[b"x" * 9999] * 99, hang), True),
        (endless(b"data: x\n" * 999), True),
    ],
    ids=["whole", "error", "first line", "later line", "event"],
)
async def test_an_endless_answer_is_cut_and_the_engine_is_not_blamed(rig, script, streamed):
    engines = [await rig.scripted(script) for _ in range(2)]
    await rig.start(*engines, bounds={"maxAnswerBytes": "100k"})
    assert b"over maxAnswerBytes, 100000" in (await rig.complete(stream=streamed)).data
    assert await rig.at_rest()
    assert sum(len(engine.requests) for engine in engines) == 1


async def test_an_answer_that_skips_the_queues_is_bounded_too(rig):
    engine = await rig.scripted(reply(200, json.dumps({"tokens": [1] * 999}).encode()))
    await rig.start(engine, bounds={"maxAnswerBytes": "1k"})
    assert b"over maxAnswerBytes" in (await rig.request("POST", "/tokenize", json=BODY)).data


async def test_a_stream_may_be_longer_than_an_answer(rig):
    engine = await rig.scripted(stream(*[chunk("x" * 50_000)] * 20, DONE))
    await rig.start(engine, bounds={"maxAnswerBytes": "100k"})
    assert (await rig.complete(stream=True)).events[20] == "DONE"
