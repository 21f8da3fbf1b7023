"""The `rig` fixture, which most of the router's tests go through."""

import logging
from contextlib import AsyncExitStack

import pytest

from router.timings import Timings
from tests.router.rig import Rig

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


@pytest.fixture
def gateways():
    """How many gateways the rig starts."""
    return 1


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
