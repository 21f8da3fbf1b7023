"""Which running requests to pause, so that a blocked one of a higher band can go.

The gate itself is asked what would fit, over a ledger with the victims left out for the moment. So
this works with any gate that reads the ledger, and nobody is paused in vain.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from router.flow.ledger import ReplicaLoad
from router.flow.ticket import Ticket

Fits = Callable[[ReplicaLoad], bool]


def fewest_victims(
    priority: int, replicas: Iterable[ReplicaLoad], tickets: Mapping[int, Ticket], fits: Fits
) -> list[Ticket]:
    """From the lowest bands that will do; then the fewest; then those with the least to redo."""
    plans = []
    for replica in replicas:
        running = (tickets[attempt.request.id] for attempt in reversed(replica.attempts))
        newest = [t for t in running if t.request.priority < min(priority, 0) and t.pausable]
        # The newest free slots and prefill at the least loss; the largest free the most memory.
        largest = sorted(newest, key=_held, reverse=True)
        for order in [newest] if _overflowing(replica) else [newest, largest]:
            in_turn = sorted(order, key=lambda ticket: ticket.request.priority)
            if not (enough := _enough(in_turn, replica, fits)):
                break
            plans.append(enough if _overflowing(replica) else _trimmed(enough, replica, fits))
    return min(plans, key=_cost, default=[])


def _overflowing(replica: ReplicaLoad) -> bool:
    """The engine has set its newest aside, and would give them any room that the others left."""
    reading = replica.reading
    return bool(reading and reading.kv_capacity and replica.tokens > reading.kv_capacity)


def _enough(candidates: Sequence[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    with contextlib.ExitStack() as restore:
        for count, ticket in enumerate(candidates, start=1):
            _leave_out(ticket, restore)
            if fits(replica):
                return list(candidates[:count])
    return []


def _trimmed(victims: list[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    """The last was needed, and with it fewer of the others may do."""
    with contextlib.ExitStack() as restore:
        _leave_out(last := victims[-1], restore)
        return [last] if fits(replica) else [*_enough(victims[:-1], replica, fits), last]


def _leave_out(ticket: Ticket, restore: contextlib.ExitStack) -> None:
    for attempt in ticket.attempts:
        restore.enter_context(attempt.replica.without(attempt))


def _held(ticket: Ticket) -> int:
    return ticket.input_tokens + ticket.output_tokens


def _cost(victims: list[Ticket]) -> tuple[int, int, int]:
    return max(t.request.priority for t in victims), len(victims), sum(map(_held, victims))
