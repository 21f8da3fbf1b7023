"""Requests that wait for room in place of being refused, until their tenant's rates allow them."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from policies.heap import Heap
from router.flow.limits.accounts import Account
from router.flow.messages import Outcome, Reject
from router.flow.ticket import Ticket

SOONEST = 0.001


class Deferred:
    """In order of arrival, for each tenant and objective. They have taken no quota yet."""

    def __init__(self) -> None:
        self.due = math.inf  # never later than the first timer
        self._waiting: dict[str, dict[str | None, OrderedDict[Ticket, None]]] = {}
        self._timers: Heap[str] = Heap()

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._waiting

    def held(self, account: Account) -> int:
        queues = self._waiting.get(account.tenant, {}).items()
        return sum(len(queue) for name, queue in queues if account.objective in (None, name))

    def add(self, ticket: Ticket) -> None:
        tenant, objective = ticket.arrival.tenant, ticket.arrival.objective
        self._waiting.setdefault(tenant, {}).setdefault(objective, OrderedDict())[ticket] = None
        ticket.deferred = ticket.held = True
        self.wake(tenant)

    def remove(self, ticket: Ticket) -> None:
        queues, objective = self._waiting[ticket.arrival.tenant], ticket.arrival.objective
        del queues[objective][ticket]
        ticket.deferred = False
        if not queues[objective]:
            del queues[objective]
        if not queues:
            del self._waiting[ticket.arrival.tenant]
            self._timers.discard(ticket.arrival.tenant)
            self.due = -math.inf

    def wake(self, tenant: str) -> None:
        """Some of its quota may have come back early."""
        if tenant in self._waiting:
            self.due = -math.inf
            self._timers.put(tenant, self.due)

    def release(self, now: float) -> Iterator[tuple[Ticket, Reject | None]]:
        """Each whose wait is over: it has taken its share, unless a budget refuses it."""
        while self._timers and self._timers.first_key() <= now:
            self._timers.discard(tenant := self._timers.first())
            yield from self._release_next(tenant, now)
        self.due = self._timers.first_key() if self._timers else math.inf

    def _release_next(self, tenant: str, now: float) -> Iterator[tuple[Ticket, Reject | None]]:
        heads = [next(iter(queue)) for queue in self._waiting[tenant].values()]
        soonest = math.inf
        for ticket in sorted(heads, key=lambda t: (-t.request.priority, t.request.arrival)):
            assert ticket.claim
            refusal = ticket.claim.admit(ticket.arrival.id, now)
            if not refusal or refusal.outcome is not Outcome.RATE_LIMITED:
                self.remove(ticket)
                self.wake(tenant)
                yield ticket, refusal
                return
            soonest = min(soonest, refusal.retry_after)
        self._timers.put(tenant, now + max(soonest, SOONEST))
