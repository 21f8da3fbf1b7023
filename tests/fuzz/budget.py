"""How many cases each fuzz test runs.

By default each runs the same few cases every time. With `FUZZ=50` it runs fifty times as many, and
new ones each time.
"""

import os
import random

from hypothesis import HealthCheck, settings

SCALE = int(os.environ.get("FUZZ", 1))


def examples(count):
    """Return the hypothesis settings for a test that runs `count` cases by default."""
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def draws(count):
    """Yield a seeded `random.Random` for each case, for tests in which hypothesis is too slow."""
    first = 0 if SCALE == 1 else random.randrange(2**32)
    for seed in range(first, first + count * SCALE):
        yield random.Random(seed)
