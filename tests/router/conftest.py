"""The `rig` fixture, which most of the router's tests go through."""

import logging
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from router.timings import Timings
from tests.router.rig import Rig

# These modules test where a front end and the Router meet, so they also run through a gateway.
BOTH_WAYS = {
    "api/test_admin.py",
    "api/test_epp_clients.py",
    "engines/test_monitor.py",
    "relay/test_frontend.py",
    "relay/test_ranks.py",
    "relay/test_resume.py",
    "relay/test_split.py",
    "test_bounds.py",
    "test_engine_fairness.py",
    "telemetry/test_explain.py",
    "test_limits.py",
    "telemetry/test_metrics.py",
}
assert all((Path(__file__).parent / module).exists() for module in BOTH_WAYS)

QUICK = Timings(
    idle_metrics_interval=0.02,
    max_metrics_interval=0.05,
    recovery_interval=0.02,
    reports_retry_interval=0.02,
    first_trial_delay=60,  # so an ejected engine stays out, unless a test asks for `quick_trials`
    free_prefill_interval=0.02,
    heartbeat_interval=0.02,
    router_wait_heartbeats=10**6,
    reconnect_interval=0.01,
    gateway_progress_interval=0.02,
)


def pytest_generate_tests(metafunc):
    module = metafunc.definition.path.relative_to(Path(__file__).parent).as_posix()
    if module in BOTH_WAYS and "gateways" in metafunc.fixturenames:
        through_a_gateway = pytest.param(1, marks=pytest.mark.slow)
        metafunc.parametrize("gateways", [0, through_a_gateway], ids=["alone", "gateway"])


@pytest.fixture
def gateways():
    """How many gateways the rig starts."""
    return 0


@pytest.fixture
async def rig(caplog, gateways):
    """A `Rig` on short intervals. It fails a test in which anything has logged an error."""
    async with AsyncExitStack() as stack:
        yield Rig(stack, gateways, QUICK)
    errors = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not [r.getMessage() for r in errors if r.name != "aiohttp.server"]


@pytest.fixture
def quick_trials(rig):
    """Have an ejected engine tried again at once."""
    rig.set_timings(first_trial_delay=0.01)
