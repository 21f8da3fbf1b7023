from collections.abc import Sequence

from policies.picking.round_robin import RoundRobinPicker, Turns
from policies.views import Replica, Request


class FewestInFlight(RoundRobinPicker):
    """Equals take turns, so that requests sent one at a time reach every replica."""

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        fewest = min(replica.in_flight for replica in replicas)
        return super().pick(state, request, [r for r in replicas if r.in_flight == fewest])
