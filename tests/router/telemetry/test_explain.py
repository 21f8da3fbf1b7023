"""`sluice explain`, the request log and trace headers, against a real router."""

import asyncio
import json
from dataclasses import replace
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from router.config.admin_token import TOKEN_VARIABLE
from router.config.keys import hash_of
from router.config.routing import Monitoring
from router.engine_protocol import EngineProgress
from router.flow.waits import WaitCause
from router.telemetry.diagnosis import CAUSES
from serving.cli.main import app
from serving.config.file import parse_args
from tests.router.rig import ADMIN, HELLO, TOKEN, ScaledClock, config, model, until
from tests.router.scripted import WHOLE, after, drop, hang, reply, report_line, stream, usage

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
BODY = {"model": "chat", "prompt": "Hello"}
ONE_SLOT = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}}


def named(request_id, **more):
    """Return the headers that give a request this id. Each keyword is an `x-sluice-` header."""
    return {"x-request-id": request_id} | {f"x-sluice-{key}": v for key, v in more.items()}


async def explained(rig, request_id):
    """Return the explanations of the requests with this id.

    There is no need to wait first: a gateway sends its events and this query on one connection.
    """
    return (await rig.get(f"/admin/requests/{quote(request_id, safe='')}", ADMIN)).json["requests"]


async def configure(rig, engine, chat=None, **args):
    """Start the rig with a config parsed from `args`, in which a replica has one slot."""
    models = [{"name": "chat", "model": "m"} | (chat or {}), {"name": "other", "model": "m"}]
    args["flowControl"] = {"saturationController": ONE_SLOT} | args.get("flowControl", {})
    await rig.start(engine)
    rig.offer([engine], parse_args({"models": models} | args).routing())
    await until(lambda: rig.front.config == rig.fleet.table.config)


@pytest.fixture
def cli(rig, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)

    async def run(*arguments, command="explain"):
        line = [command, "--url", rig.url, *arguments]
        return await asyncio.to_thread(CliRunner().invoke, app, line, catch_exceptions=False)

    return run


async def test_a_request_is_explained_while_it_waits_while_it_runs_and_after(rig, cli):
    engine = await rig.scripted()
    first, second = asyncio.Event(), asyncio.Event()
    engine.next.extend([after(first), after(second)])
    await rig.start(engine, chat=model(limit=1))
    await rig.begin(headers=named("ahead"))
    mine = await rig.begin(headers=named("mine", tenant="a"))
    (waiting,) = await explained(rig, "mine")
    assert (waiting["outcome"], list(waiting["waitedOn"])) == ("waiting", ["full-replicas:slots"])
    router = rig.router
    ids = [record.id for record in router.gateways.open_records]
    assert [len(router.snapshots.wait_spans(each, router.clock.now)) for each in ids] == [1, 1]
    first.set()
    await until(lambda: len(engine.requests) == 2)
    assert (await explained(rig, "mine"))[0]["outcome"] == "running"
    second.set()
    answer = await mine
    (ended,) = await explained(rig, "mine")
    assert (ended["outcome"], ended["tenant"], ended["outputTokens"]) == ("completed", "a", 2)
    assert ended["wait"] == pytest.approx(sum(ended["waitedOn"].values()), abs=0.0011)
    assert ended["wait"] > waiting["wait"]
    assert round(ended["wait"] * 1000) >= int(answer.headers["x-sluice-queue-ms"]) - 1
    text = (await cli("mine")).stdout
    assert "it was next, and no replica had room for it (slots)" in text
    assert "Sent to e0: the only ready replica." in text
    assert json.loads((await cli("mine", "--json")).stdout) == {"requests": [ended]}
    # The core has forgotten the waits of both requests.
    assert not any(router.snapshots.wait_spans(each, router.clock.now) for each in ids)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "id_in_event"),
    [
        ("completions", BODY, lambda event: event["id"]),
        ("chat/completions", {"model": "chat", "messages": HELLO}, lambda event: event["id"]),
        ("responses", {"model": "chat", "input": "Hi"}, lambda event: event["response"]["id"]),
    ],
)
async def test_an_answer_is_found_by_its_own_id(rig, path, body, id_in_event, streamed):
    await rig.start(await rig.simulated())
    for _ in range(2):  # the caller's id does not tell them apart
        answer = await rig.request(
            "POST", f"/v1/{path}", json=body | {"stream": streamed}, headers=named("same")
        )
    if streamed:
        answer_id = id_in_event(json.loads(answer.data.split(b"data: ")[1].split(b"\n")[0]))
    else:
        answer_id = answer.json["id"]
    (found,) = await explained(rig, answer_id)
    assert (found["requestId"], found["answerId"]) == ("same", answer_id)


@pytest.mark.slow
async def test_the_commands_name_the_flood_that_slowed_an_answer(rig, cli):
    rig.clock = ScaledClock(1)
    engine, gate = await rig.scripted(), asyncio.Event()
    await rig.start(engine)
    await rig.complete(headers=named("alone", tenant="search"))
    engine.next.extend([hang, hang, hang, after(gate)])
    for _ in range(3):
        await rig.begin(headers=named("flood", tenant="ads"))
    await until(lambda: len(engine.requests) == 4)
    crowded = await rig.begin(headers=named("crowded", tenant="search"))
    await until(lambda: len(engine.requests) == 5)
    rig.clock.advance(60)
    gate.set()
    await crowded
    await rig.complete(model="absent", headers=named("failed"))

    cause = "Slow in prefill and decode: other tenants' requests shared its engine."
    lines = (await cli("crowded")).stdout.splitlines()
    assert lines[2:4] == [cause, "Other requests on e0 meanwhile, on average: 3 (3 of tenant ads)."]
    failed, why, slow, because = (await cli(command="requests")).stdout.splitlines()[:4]
    assert "failed" in failed and why.startswith("  Error 404 model_not_found")
    assert "crowded  search  chat" in slow and because == f"  {cause} Most were of tenant ads."
    none = await cli("--slow", "--tenant", "ads", command="requests")
    assert none.stdout == "There is no recent slow request.\n"
    assert "limit" in (await cli("--limit", "0", command="requests")).stderr


async def test_the_choice_of_replica_is_explained(rig):
    engines = [await rig.scripted(), await rig.scripted()]
    await rig.start(*engines, chat=model(limit=1))
    for request_id in ("cold", "warm"):
        await rig.complete("word " * 1000, named(request_id))
    engines[0].next.append(drop)
    await rig.complete("word " * 1000, named("retried"))

    async def choices(request_id):
        attempts = (await explained(rig, request_id))[0]["attempts"]
        return [(each["after"], each["replica"], each["why"]) for each in attempts]

    assert await choices("cold") == [("arrival", "e0", "least-work")]
    assert await choices("warm") == [("arrival", "e0", "cached-prefix")]
    (failed, (began, replica, why)) = await choices("retried")
    assert (failed[1], began, replica) == ("e0", "failure", "e1")
    assert why in ("only-suitable", "only-ready")  # depending on whether e0 is still ready


async def test_a_pause_is_explained(rig, cli):
    engine = await rig.scripted()
    await rig.start(engine, chat=model(1, [{"name": "b", "priority": -1}]))
    engine.next.append(hang)
    low = asyncio.create_task(rig.handle.completions(BODY, objective="b", request_id="low"))
    await until(lambda: engine.requests)
    await rig.complete()
    await low
    lines = (await cli("low")).stdout.splitlines()
    assert lines[1] == "tenant default, model chat, objective b, priority -1"
    sent = lines.index("Sent at once to e0: the only ready replica.")
    assert lines[sent + 2].startswith("Paused, to make room for a higher band")
    assert lines[sent + 3].startswith("Waited ")
    assert list((await explained(rig, "low"))[0]["pausedBy"]) == ["pause"]


async def test_what_the_engine_did_to_a_request_is_explained(rig, cli):
    engine, lines = await rig.scripted(hang), asyncio.Queue()

    async def reports(request):
        return await stream(await lines.get(), hang)(request)

    engine.reports = reports
    await rig.start(engine)
    await rig.begin(headers=named("mine"), stream=True)
    (request,) = rig.router.snapshots.requests("chat")
    assert "The engine" not in (await cli("mine")).stdout
    lines.put_nowait(report_line(requests=[EngineProgress(request.id, 2, 0, False, 3, True)]))
    await until(lambda: rig.router.engines.plugin(engine.name).state == "on")
    (attempt,) = (await explained(rig, "mine"))[0]["attempts"]
    assert [attempt[key] for key in ("standing", "enginePreemptions", "paced")] == [
        "plain",
        3,
        True,
    ]
    assert (await cli("mine")).stdout.splitlines()[-2:] == [
        "  The engine preempted it 3 times.",
        "  The engine slowed it, to keep other answers quick.",
    ]


async def test_a_tenants_standing_is_explained(rig, cli):
    await rig.start(await rig.scripted(hang))
    for _ in range(4):
        await rig.begin(headers=named("flood", tenant="flood"))
    await rig.begin(headers=named("mine", tenant="a"))
    assert "Its tenant or key was light" in (await cli("mine")).stdout
    assert "Its tenant" not in (await cli("flood")).stdout


async def test_a_request_with_huge_numbers_is_remembered(rig):
    huge = WHOLE | {"usage": usage(10**30, 10**30)}
    await rig.start(await rig.scripted(reply(200, json.dumps(huge).encode())))
    for fields in ({}, {"max_tokens": 10**30}, {"max_tokens": -(10**30)}, {"n": 10**30}):
        answer = await rig.complete(**fields)
        assert answer.status in (200, 400) and await explained(rig, answer.headers["x-request-id"])


async def test_the_only_replica_with_room_is_named_as_that(rig):
    await rig.start(await rig.scripted(hang), await rig.scripted(), chat=model(limit=1))
    await rig.begin()
    await rig.complete(headers=named("r"))
    assert (await explained(rig, "r"))[0]["attempts"][0]["why"] == "only-room"


BRIEF = {"name": "brief", "priority": 3, "ttl": "10ms"}
BAND = {"priority": 0, "defaultRequestTTL": "10ms"}
LIMITED = {"name": "default", "limits": {"requestsPerMinute": 1}}


@pytest.mark.parametrize(
    ("args", "headers", "setting", "value"),
    [
        ({"flowControl": {"maxBytes": 5}}, {}, "flowControl.maxBytes", 5),
        (
            {"chat": {"flowControl": {"maxBytesPerFlow": 5}}},
            {},
            "models[name=chat].flowControl.maxBytesPerFlow",
            5,
        ),
        (
            {"flowControl": {"priorityBands": [BAND]}},
            {},
            "flowControl.priorityBands[priority=0].defaultRequestTTL",
            "0.01s",
        ),
        (
            {"chat": {"objectives": [BRIEF]}},
            {"x-sluice-objective": "brief"},
            "models[name=chat].objectives[name=brief].ttl",
            "0.01s",
        ),
        ({}, {"x-llm-d-inference-ttl": "10ms"}, "header x-llm-d-inference-ttl", "0.01s"),
        ({"tenants": [LIMITED]}, {}, "tenants[name=default].limits.requestsPerMinute", 1),
    ],
)
async def test_a_rejection_names_the_setting_that_governs_it(rig, args, headers, setting, value):
    await configure(rig, await rig.scripted(hang), **args)
    await rig.begin()
    answer = await rig.complete(headers=headers)
    refusal = (await explained(rig, answer.headers["x-request-id"]))[0]["refusal"]
    assert (refusal["status"], refusal["code"]) == (429, answer.error["code"])
    assert (refusal["setting"], refusal["value"]) == (setting, value)


async def test_a_rejection_before_any_queue_is_explained_and_counted(rig, cli):
    tenant = {"name": "a", "keys": [hash_of(b"secret-key")], "models": ["chat"]}
    await configure(rig, await rig.scripted(), tenants=[tenant], maxBodyBytes=200)
    key = {"authorization": "Bearer secret-key"}
    for status, setting, arguments in (
        (401, "tenants[].keys", {"headers": {"authorization": "Bearer secret-wrong"}}),
        (400, None, {"headers": key, "max_tokens": "secret"}),
        (413, "maxBodyBytes", {"headers": key, "prompt": "secret" * 99}),
        (404, "models[].name", {"headers": key, "model": "\x1b[2J"}),
        (403, "tenants[name=a].models", {"headers": key, "model": "other"}),
    ):
        answer = await rig.complete(**arguments)
        request_id = answer.headers["x-request-id"]
        (found,) = await explained(rig, request_id)
        assert (found["refusal"]["status"], found["refusal"]["setting"]) == (status, setting)
        assert "secret" not in json.dumps(found)
        assert await rig.metric("turned_away_total", status=str(status)) == 1
    assert "Setting: tenants[name=a].models = [chat]" in (await cli(request_id)).stdout


async def test_an_engines_error_is_not_remembered_since_it_may_quote_the_prompt(rig):
    await rig.start(await rig.scripted(reply(400, b'{"error": {"message": "secret"}}')))
    await rig.complete("secret", named("r"))
    (found,) = await explained(rig, "r")
    assert found["refusal"]["status"] == 400 and "secret" not in json.dumps(found)


@pytest.mark.parametrize("request_id", ["a/b?c#d%20", "with space", "x" * 300, "é"])
async def test_any_id_that_an_answer_carries_can_be_asked_about(rig, cli, request_id):
    await rig.start(await rig.scripted())
    for tenant in ("first", "second"):
        answer = await rig.complete(headers=named(request_id, tenant=tenant))
        await asyncio.sleep(0.002)  # arrivals are told apart to the millisecond
    assert answer.headers.getall("x-request-id") == [request_id]
    found = json.loads((await cli(request_id, "--json")).stdout)["requests"]
    assert [each["tenant"] for each in found] == ["second", "first"]


async def test_the_memory_is_bounded_and_failures_evict_no_answered_request(rig, cli):
    rig.set_timings(requests_kept=2)
    engine = await rig.scripted()
    await rig.start(engine)
    await rig.complete(headers=named("answered"))
    engine.script = reply(400)
    for request_id in "abc":
        await rig.complete(headers=named(request_id))
    assert await explained(rig, "answered") and await explained(rig, "b")
    forgotten = await cli("a")
    assert forgotten.exit_code == 1 and "No request has this id" in forgotten.stderr
    assert (await rig.get("/admin/requests/b")).status == 401


async def test_the_log_has_one_line_of_json_a_request_when_it_is_asked_for(rig, capsys):
    engine = await rig.scripted()
    await rig.start(engine)
    await rig.complete()
    await rig.at_rest()
    logging = Monitoring.model_validate({"requestLog": True})
    rig.offer([engine], replace(config(), monitoring=logging))
    await until(lambda: rig.front.config.monitoring.request_log)
    tenant = 'é"}\\n'
    await rig.complete("secret", named("r", tenant=tenant) | {"traceparent": TRACE})
    await rig.complete(model="two\nlines\u2028")
    (found,) = await explained(rig, "r")
    log = capsys.readouterr().out
    answered, rejected = map(json.loads, log.splitlines())
    assert log.isascii() and "secret" not in log
    assert answered.items() <= found.items() and rejected["outcome"] == "turned-away"
    assert (found["tenant"], found["traceId"]) == (tenant, TRACE[3:35])


async def test_the_trace_and_the_id_reach_the_engine_on_every_attempt(rig):
    engines = [await rig.scripted(drop), await rig.scripted()]
    await rig.start(*engines)
    trace = {"traceparent": TRACE, "tracestate": "a=b, c=d"}
    assert (await rig.complete(headers=named("req_1___decode_addr_h:1") | trace)).status == 200
    first, second = (engine.requests[0].headers for engine in engines)
    for seen in (first, second):
        assert trace.items() <= seen.items()
        assert seen["x-request-id"].startswith("req_1-decode_addr_h-1-")
    assert first["x-request-id"] != second["x-request-id"]


async def test_a_malformed_trace_does_not_reach_the_engine(rig):
    engine = await rig.scripted()
    await rig.start(engine)
    zero = f"00-{'0' * 32}-b7ad6b7169203331-01"
    for parent in (TRACE.upper(), TRACE + "-more", "ff" + TRACE[2:], zero, TRACE[:-1]):
        await rig.complete(headers={"traceparent": parent, "tracestate": "a=b"})
        assert not engine.requests[-1].headers.keys() & {"traceparent", "tracestate"}
    later = f"01{TRACE[2:]}-more"
    await rig.complete(headers={"traceparent": later, "tracestate": "a" * 513})
    assert engine.requests[-1].headers["traceparent"] == later
    assert "tracestate" not in engine.requests[-1].headers


def test_the_command_has_words_for_every_cause():
    assert {word for name, word in vars(WaitCause).items() if name.isupper()} <= CAUSES.keys()
