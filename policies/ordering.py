"""Which request of a flow goes first."""

from policies.interfaces import KeyedOrdering
from policies.views import Request


class FirstComeFirstServed(KeyedOrdering):
    def sort_key(self, request: Request) -> float:
        return request.arrival


class EarliestDeadlineFirst(KeyedOrdering):
    """The deadline is the request's TTFT target, else its TTL. With neither, it goes last."""

    def sort_key(self, request: Request) -> float:
        return request.deadline
