"""The built-in ordering policies, which choose the next of one tenant's queued requests."""

from policies.interfaces import KeyedOrdering
from policies.views import Request


class EarliestDeadlineFirst(KeyedOrdering):
    """Serves the request that is due first, by its TTFT target or else by its TTL.

    A request with neither goes last.
    """

    def sort_key(self, request: Request) -> float:
        return request.deadline


class FirstComeFirstServed(KeyedOrdering):
    """Serves the request that arrived first."""

    def sort_key(self, request: Request) -> float:
        return request.arrival
