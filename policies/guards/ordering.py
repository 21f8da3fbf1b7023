"""Keys are compared long after they are made, inside heaps, so the guard travels in each key."""

import functools
from dataclasses import dataclass
from typing import Any

from policies.faults import Nonsense
from policies.guards.guard import PolicyGuard, nonsense, number
from policies.interfaces import OrderingPolicy
from policies.views import Request

_FAILED = object()


@functools.total_ordering
@dataclass(eq=False, slots=True)
class GuardedKey:
    guard: "GuardedOrdering"
    request: Request
    own: Any  # the policy's own sort key, if it has such

    def __lt__(self, other: "GuardedKey") -> bool:
        if order := self.guard.order(self, other):
            return order < 0
        return (self.request.arrival, self.request.id) < (other.request.arrival, other.request.id)


class GuardedOrdering(PolicyGuard):
    @functools.cached_property
    def _keyed(self) -> bool:
        return type(self._policy).sort_key is not OrderingPolicy.sort_key

    def sort_key(self, request: Request) -> GuardedKey:
        if error := self._ref.load_error:
            self._failed("load", error)
        try:
            return GuardedKey(
                self, request, self._policy.sort_key(request) if self._keyed else None
            )
        except BaseException as error:
            self._failed("sort_key", error)
            return GuardedKey(self, request, _FAILED)

    def order(self, a: GuardedKey, b: GuardedKey) -> int:
        if a.own is not _FAILED and b.own is not _FAILED:
            try:
                return _by_key(a.own, b.own) if self._keyed else self._compare(a.request, b.request)
            except BaseException as error:
                self._failed("sort_key" if self._keyed else "compare", error)
        return int(self._stand_in.compare(a.request, b.request))

    def _compare(self, a: Request, b: Request) -> int:
        there, back = number(self._policy.compare(a, b)), number(self._policy.compare(b, a))
        if _sign(there) != -_sign(back):
            raise Nonsense(f"gave {there:g} for (a, b) and {back:g} for (b, a)")
        return _sign(there)


def _by_key(a: Any, b: Any) -> int:
    if (order := bool(a > b) - bool(a < b)) or a == b:
        return order
    raise nonsense((a, b), "a pair of keys that can be put in order")


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)
