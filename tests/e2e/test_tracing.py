"""The `OTEL_*` variables of the shell reach the gateways, however the app is started."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.e2e.harness import ServeRun, example, wait_for
from tests.e2e.test_sluice_serve import Served

pytestmark = pytest.mark.long

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture
def spans(monkeypatch):
    """The names of the spans of `TRACE` that a collector on loopback has been sent."""
    names = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                for each in ExportTraceServiceRequest.FromString(data).resource_spans:
                    sent = (span for scope in each.scope_spans for span in scope.spans)
                    names.extend(span.name for span in sent if span.trace_id.hex() == TRACE)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield names
        server.shutdown()


def test_under_serve_run(spans):
    with ServeRun(example("simulated.yaml")) as served:
        wait_for(lambda: served.app.request("GET", "/ready").status == 200, 180)
        assert served.app.chat(headers=TRACED).status == 200
        wait_for(lambda: "POST /v1/chat/completions" in spans)


def test_under_sluice_serve_which_sends_the_last_spans_as_it_stops(spans):
    with Served(env={"OTEL_BSP_SCHEDULE_DELAY": "3600000"}) as served:
        served.wait_until_ready()
        assert served.app.chat(headers=TRACED).status == 200
        served.send(signal.SIGINT)
        assert served.process.wait(120) == 0
        assert spans == ["queue", "engine", "POST /v1/chat/completions"]
