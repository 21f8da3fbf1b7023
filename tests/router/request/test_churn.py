"""Tenants come and go without growing the router's memory or its metrics."""

import pytest

from benchmarks.tenant_churn import measure
from policies.fairness import MAX_IDLE_TENANTS


@pytest.mark.slow
async def test_a_new_tenant_in_every_request_leaves_nothing_behind():
    step = MAX_IDLE_TENANTS + 100
    first, second = await measure(churn=True, requests=2 * step, samples=2)
    assert second.metrics_lines == first.metrics_lines
    assert second.objects - first.objects < step / 2
