from policies.interfaces import KeyedOrdering
from policies.views import Request


class FirstComeFirstServed(KeyedOrdering):
    def sort_key(self, request: Request) -> float:
        return request.arrival
