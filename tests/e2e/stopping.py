"""Helpers that test what becomes of open requests when a gateway is stopped."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from router.usage import database
from router.usage.database import ledger_path, reading
from serving.config.root import DEFAULT_STATE_DIR
from tests.e2e.harness import HELLO, wait_for

REASON = "rejected-shutting-down"
ONE_PLACE = {
    "saturationController": {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}},
    "defaultRequestTTL": "none",  # on a slow machine, a deploy outlasts the default
}


class OpenRequests:
    """A stream that never ends and a request queued behind it, on a model with one place."""

    def __init__(self, app, model):
        self._app = app
        self._model = model
        self._events = []
        self._leaving = False

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._background = stack.enter_context(ThreadPoolExecutor())
            self._stream = self._send(stack)
            stream = self._stream.getresponse()
            self._reading = self._background.submit(self._read, stream)
            stack.callback(setattr, self, "_leaving", True)
            self._queued = self._send(stack)
            self._app.until(lambda model: model["queued"] == 1, self._model)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        self._stack.close()

    def meanwhile(self, action, *arguments):
        """Run an action in the background, and return its future."""
        return self._background.submit(action, *arguments)

    def assert_queued_is_rejected(self):
        reply = self._queued.getresponse()
        assert (reply.status, json.load(reply)["error"]["code"]) == (503, REASON)
        assert reply.headers["x-llm-d-request-dropped-reason"] == REASON

    def assert_queued_is_answered_once_the_stream_leaves(self):
        self._leaving = True
        self._reading.result(120)
        self._stream.close()
        reply = self._queued.getresponse()
        assert reply.status == 200
        assert b'"content"' in next(line for line in reply if line.startswith(b"data: "))

    def assert_stream_goes_on(self):
        before = len(self._events)
        wait_for(lambda: self._reading.done() or len(self._events) > before + 20)
        assert not self._reading.done(), self._events[-1]

    def assert_stream_is_cut_off(self):
        self._reading.result(120)
        assert json.loads(self._events[-1])["error"]["code"] == REASON

    def _send(self, stack):
        url = urlsplit(self._app.url)
        connection = http.client.HTTPConnection(url.netloc, timeout=120)
        stack.callback(connection.close)
        body = {"model": self._model, "messages": HELLO, "max_tokens": 100_000, "stream": True}
        connection.request("POST", f"{url.path}/v1/chat/completions", json.dumps(body))
        return connection

    def _read(self, stream):
        while not self._leaving and (line := stream.readline()):
            if line.strip():
                self._events.append(line.removeprefix(b"data: "))


def last_billed(app, count):
    """Return the outcome of each of the ledger's last requests, and whether it had any output."""
    with reading(ledger_path(DEFAULT_STATE_DIR, app.name)) as db:
        rows = list(database.read_rows(db, 0, 2e10))
    return sorted((row.outcome, row.output_tokens > 0) for row in rows[-count:])
