"""How many cases each fuzz test runs.

With `FUZZ=50` each runs fifty times as many, and new ones each time. Without, always the same few.
"""

import os
import random

from hypothesis import HealthCheck, settings

SCALE = int(os.environ.get("FUZZ", 1))


def examples(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def draws(count):
    """A source of chance for each case, for where hypothesis would cost more than the code."""
    first = 0 if SCALE == 1 else random.randrange(2**32)
    for seed in range(first, first + count * SCALE):
        yield random.Random(seed)
