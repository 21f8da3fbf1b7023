from collections.abc import Sequence

from policies.interfaces import SaturationController
from policies.units import Limit
from policies.views import Replica, Request

EPP_DEFAULT = 100


class ConcurrencyLimit(SaturationController):
    """A hard limit on the requests in flight on each replica."""

    # Unset, it follows the engine's own limit: anything more would only queue inside the engine.
    max_concurrency: Limit | None = None
    """On each replica. Default: the role's `max-num-seqs`, else 100."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return [replica for replica in replicas if self.saturation(state, replica, now) < 1]

    def saturation(self, state: None, replica: Replica, now: float) -> float:
        return replica.in_flight / (self.max_concurrency or replica.max_sequences or EPP_DEFAULT)

    def pressures(
        self, state: None, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        return {"slots": self.saturation(state, replica, now)}
