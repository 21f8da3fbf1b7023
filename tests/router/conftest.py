import logging
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from router import gateway
from router.control import remote, wire
from router.engines import client, monitor
from tests.router.rig import Rig

# Where the front end and the Router meet. These run once more, through a gateway.
BOTH_WAYS = {
    "api/test_admin.py",
    "api/test_app.py",
    "api/test_epp_clients.py",
    "engines/test_registry.py",
    "engines/test_watch.py",
    "relay/test_frontend.py",
    "relay/test_resume.py",
    "relay/test_split.py",
    "test_bounds.py",
    "telemetry/test_explain.py",
    "test_limits.py",
    "telemetry/test_metrics.py",
}


def pytest_generate_tests(metafunc):
    module = metafunc.definition.path.relative_to(Path(__file__).parent).as_posix()
    if module in BOTH_WAYS and "gateways" in metafunc.fixturenames:
        metafunc.parametrize("gateways", [0, 1], ids=["alone", "gateway"])


@pytest.fixture
def gateways():
    return 0


@pytest.fixture
async def rig(monkeypatch, caplog, gateways):
    """Also fails a test in which the server or a background task logged an error."""
    monkeypatch.setattr(monitor, "IDLE_INTERVAL", 0.02)
    monkeypatch.setattr(monitor, "OUT_INTERVAL", 0.02)
    monkeypatch.setattr(client, "RETRY_INTERVAL", 0.02)
    monkeypatch.setattr("policies.SaturationController.metrics_interval", 0.05)
    monkeypatch.setattr(wire, "BEAT", 0.02)
    monkeypatch.setattr(gateway, "PATIENCE_BEATS", 10**6)
    monkeypatch.setattr(gateway, "RETRY_INTERVAL", 0.01)
    monkeypatch.setattr(remote, "PROGRESS_INTERVAL", 0.02)
    monkeypatch.setattr(client, "FIRST_PAUSE", client.LONGEST_PAUSE)  # see `quick_trials`
    async with AsyncExitStack() as stack:
        yield Rig(stack, gateways)
    errors = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not [r.getMessage() for r in errors if r.name != "aiohttp.server"]


@pytest.fixture
def quick_trials(rig, monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
