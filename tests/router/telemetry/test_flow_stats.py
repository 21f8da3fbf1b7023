"""The buckets in which a flow's durations are counted."""

import random
from collections import Counter

import pytest

from router.telemetry.flow_stats import bucket_of, percentile


def test_percentiles_are_near_the_exact_ones():
    rng = random.Random(0)
    assert percentile({}, 0.5) is None
    values = sorted(rng.lognormvariate(0, 2) for _ in range(1000))
    buckets = Counter(map(bucket_of, values))
    for share, exact in ((0.5, values[499]), (0.95, values[949])):
        assert percentile(buckets, share) == pytest.approx(exact, rel=0.023)
