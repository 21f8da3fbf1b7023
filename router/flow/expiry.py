"""When a waiting request must end, and what it is told then."""

import math

from router.flow.messages import Outcome, Rule
from router.flow.model import ModelQueue
from router.flow.ticket import Ticket

MIN_RETRY_AFTER, MAX_RETRY_AFTER = 1.0, 60.0


def expires_at(model: ModelQueue, ticket: Ticket) -> float:
    if model.outlook.hopeless and not model.pool.serving(None):
        return -math.inf
    if model.cold_since < math.inf:
        return ticket.expires + model.outlook.patience
    return min(ticket.expires, ticket.stranded_until) if ticket in model.parked else ticket.expires


def note_cold_start(model: ModelQueue, now: float) -> list[Ticket]:
    """The wait for a first replica does not count against a TTL. Returns whom this affects."""
    cold = bool(model.outlook.patience) and not model.pool.serving(None)
    if model.pool.serving(None) and model.cold_since == math.inf:
        return []
    waiting = [ticket for ticket in model.tickets.values() if not ticket.attempts]
    if cold:
        model.cold_since = min(model.cold_since, now)
    elif model.cold_since < math.inf:
        for ticket in waiting:
            ticket.expires += now - max(model.cold_since, ticket.request.arrival)
        model.cold_since = math.inf
    return waiting


def grant_grace(model: ModelQueue, ticket: Ticket, now: float) -> None:
    """Lets the request whose turn has come outlast its TTL a little, if the queue is moving.

    In a long overload every turn comes just before the TTL. Without this, only small requests
    would find room in time.
    """
    if ticket is model.blocked and not ticket.paused and now - model.started_at < ticket.grace:
        ticket.expires, ticket.grace = ticket.expires + ticket.grace, 0.0


def rule_behind(model: ModelQueue, ticket: Ticket, outcome: Outcome) -> Rule | None:
    if outcome in (Outcome.SATURATED, Outcome.FLOW_LIMIT):
        return ticket.over
    if outcome is Outcome.SHED:
        return Rule("objective", "onMiss", "shed")
    if expires_at(model, ticket) == -math.inf:
        return None  # no replica can come, so no time was allowed
    if ticket.paused or ticket.stranded_until < ticket.expires:
        return Rule("model", "maxPause", model.control.max_pause)
    return ticket.ttl_rule


def retry_after(model: ModelQueue, ticket: Ticket, now: float) -> float:
    flow = model.queues.flow(ticket)
    wait = flow.drain.seconds_for(flow.queued, now) if flow and flow.drain else 0.0
    return min(max(wait, MIN_RETRY_AFTER), MAX_RETRY_AFTER)
