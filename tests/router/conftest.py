import logging
from contextlib import AsyncExitStack

import pytest

from router.engines import health, prefills, watch
from router.gateway import gateway, remote, wire
from tests.router.rig import Rig


@pytest.fixture
def gateways():
    """A module runs both with and without one by `pytestmark = BOTH_WAYS`."""
    return int(__import__("os").environ.get("GW", 0))


@pytest.fixture
async def rig(monkeypatch, caplog, gateways):
    """Also fails a test in which the server or a background task logged an error."""
    monkeypatch.setattr(watch, "IDLE_INTERVAL", 0.02)
    monkeypatch.setattr(watch, "OUT_INTERVAL", 0.02)
    monkeypatch.setattr(prefills, "RETRY_INTERVAL", 0.02)
    monkeypatch.setattr("policies.SaturationController.metrics_interval", 0.05)
    monkeypatch.setattr(wire, "BEAT", 0.02)
    monkeypatch.setattr(gateway, "RETRY_INTERVAL", 0.01)
    monkeypatch.setattr(remote, "PROGRESS_INTERVAL", 0.02)
    monkeypatch.setattr(health, "FIRST_PAUSE", health.LONGEST_PAUSE)  # see `quick_trials`
    async with AsyncExitStack() as stack:
        yield Rig(stack, gateways)
    errors = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not [r.getMessage() for r in errors if r.name != "aiohttp.server"]


@pytest.fixture
def quick_trials(rig, monkeypatch):
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.01)
