"""The config's `usage`."""

from policies.settings import Settings
from policies.units import Limit


class Retention(Settings):
    """How long a request keeps its own row. It stays in its day's totals for good."""

    keep_days: Limit = 31
    """Whole UTC days."""
    max_rows: Limit = 2_000_000
    """Past this, the oldest go sooner."""
