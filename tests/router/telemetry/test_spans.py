"""Requests as OpenTelemetry spans, as a collector on loopback receives them."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from router.telemetry.tracing import tracer_from_environment, variables_to_pass_on
from tests.router.rig import ADMIN, until
from tests.router.scripted import drop, reply

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}
ERROR = 2  # a span's status code


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def collector(monkeypatch, no_variables):
    """An OTLP collector that the standard variables point to. It keeps all that it is sent."""
    got = SimpleNamespace(spans=[], services=set(), raw=b"", keys=set())

    async def export(request):
        data = await request.read()
        got.raw += data
        got.keys.add(request.headers.get("x-key"))
        for each in ExportTraceServiceRequest.FromString(data).resource_spans:
            got.services.add(attributes(each.resource)["service.name"])
            got.spans.extend(span for scope in each.scope_spans for span in scope.spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", export)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield got
    await runner.cleanup()


def attributes(span):
    return {each.key: each.value.ListFields()[0][1] for each in span.attributes}


async def exported(rig, collector):
    """Stop the gateway, which sends its last spans. Return the request's, and its children."""
    await rig.front.drain(1)
    await until(lambda: collector.spans and collector.spans[-1].name.startswith("POST"))
    *children, root = collector.spans
    assert all(child.parent_span_id == root.span_id for child in children)
    return root, children


async def test_a_stream_continues_its_callers_trace_and_its_engine_continues_that(
    rig, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=k")
    engine = await rig.scripted()
    await rig.start(engine)
    answer = await rig.complete("secret", SAMPLED | {"x-sluice-tenant": "a"}, stream=True)
    root, children = await exported(rig, collector)

    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    sent = engine.requests[0].headers
    assert (sent["traceparent"], sent["tracestate"]) == (
        f"00-{TRACE}-{root.span_id.hex()}-01",
        "a=b",
    )
    assert [each.name for each in (root, *children)] == [
        *("POST /v1/completions", "queue", "prefill", "decode")
    ]
    assert {
        "sluice.tenant": "a",
        "sluice.outcome": "completed",
        "sluice.request_id": answer.headers["x-request-id"],
        "gen_ai.request.model": "chat",
        "gen_ai.usage.output_tokens": 2,
    }.items() <= attributes(root).items()
    assert (collector.services, collector.keys) == ({"sluice"}, {"k"})
    assert b"secret" not in collector.raw


async def test_a_request_with_no_trace_starts_one_that_shows_each_attempt(
    rig, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    await rig.start(await rig.scripted(drop), await rig.scripted())
    await rig.complete(headers={"x-request-id": "r"})
    (found,) = (await rig.get("/admin/requests/r", ADMIN)).json["requests"]
    root, children = await exported(rig, collector)
    assert (root.trace_id.hex(), root.parent_span_id) == (found["traceId"], b"")
    assert [(each.name, attributes(each).get("sluice.replica")) for each in children] == [
        *(("queue", None), ("engine", "e0"), ("pause", None), ("engine", "e1"))
    ]
    assert collector.services == {"llm"}


@pytest.mark.parametrize(("name", "outcome"), [("chat", "invalid"), ("absent", "turned-away")])
async def test_a_rejected_request_is_an_error_without_its_message(rig, collector, name, outcome):
    await rig.start(await rig.scripted(reply(400, b'{"error": {"message": "secret"}}')))
    await rig.complete(model=name)
    root, _ = await exported(rig, collector)
    assert (root.status.code, attributes(root)["sluice.outcome"]) == (ERROR, outcome)
    assert b"secret" not in collector.raw


async def test_a_trace_that_its_caller_does_not_sample_is_not_exported(rig, collector):
    engine = await rig.scripted()
    await rig.start(engine)
    await rig.complete(headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
    await rig.complete(headers=SAMPLED)
    await exported(rig, collector)
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert engine.requests[0].headers["traceparent"].endswith("-00")


@pytest.mark.long  # gRPC's threads would disturb any later test that forks
async def test_spans_go_by_grpc_if_the_variables_say_so(rig, monkeypatch):
    got = SimpleNamespace(spans=[])

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            got.spans += request.resource_spans[0].scope_spans[0].spans
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    await rig.start(await rig.scripted())
    await rig.complete(headers=SAMPLED)
    root, _ = await exported(rig, got)
    server.stop(0)
    assert root.trace_id.hex() == TRACE


@pytest.mark.parametrize(
    ("name", "value", "logged"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "pigeon", "no exporter is installed for 'pigeon'"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "no exporter is installed for 'http/json'"),
    ],
)
async def test_a_variable_can_turn_tracing_off(collector, monkeypatch, caplog, name, value, logged):
    monkeypatch.setenv(name, value)
    assert tracer_from_environment() is None
    assert logged in caplog.text


@pytest.mark.slow
async def test_without_the_variables_the_sdk_is_not_even_imported():
    code = (
        "import sys, router.gateway; router.gateway.Gateway('g', None); "
        "sys.exit('opentelemetry.sdk.trace' in sys.modules)"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], check=True)


def test_secret_headers_are_not_passed_on_to_a_cluster(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=k")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    assert variables_to_pass_on() == {"OTEL_SERVICE_NAME": "llm"}
