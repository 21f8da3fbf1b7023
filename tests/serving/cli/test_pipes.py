"""A pipe, as in `sluice import route.yaml | sluice check /dev/stdin`, can be read only once."""

import os
from unittest.mock import Mock

import pytest

from serving.cli.client import AdminClient
from tests.serving.cli.test_main import EXAMPLE, sluice

OBJECTIVE = b"{kind: InferenceObjective, metadata: {name: a}, spec: {priority: 7}}"


def piped(command, data):
    out, into = os.pipe()
    with os.fdopen(out, "rb"):
        with os.fdopen(into, "wb") as pipe:
            pipe.write(data)
        return sluice(command, f"/dev/fd/{out}")


def test_check():
    done = piped("check", EXAMPLE.read_bytes())
    assert (done.exit_code, done.output) == (0, sluice("check", EXAMPLE).output)


@pytest.mark.parametrize(("kind", "priority"), [("config", 10), ("objective", 7)])
def test_apply(monkeypatch, kind, priority):
    exchange = Mock(return_value=({"changes": [], "restarts": [], "unplaceable": []}, "etag"))
    monkeypatch.setenv("SLUICE_ADMIN_TOKEN", "token")
    monkeypatch.setattr(AdminClient, "exchange", exchange)

    assert piped("apply", EXAMPLE.read_bytes() if kind == "config" else OBJECTIVE).exit_code == 0
    assert exchange.call_args.args[2]["objectives"][0]["priority"] == priority
