"""When a waiting request with `onMiss: shed` should be given up."""

from router.flow.model import ModelQueue
from router.flow.ticket import Ticket

CLEARLY = 1.25  # a drain rate is only a guess at the future
TOO_SOON = 0.001


def give_up_at(model: ModelQueue, ticket: Ticket, now: float) -> float:
    """The last moment at which a dispatch would still bring its first token in time."""
    request, able = ticket.request, model.pool.able(ticket)
    cached = max((replica.cached_tokens(request) for replica in able), default=0)
    latest = request.deadline - model.first_tokens.predict(request.input_tokens - cached, now)
    if latest - now > max(_wait(model, ticket, now) / CLEARLY, TOO_SOON):
        return latest
    if model.room.pausing or not able or any(not replica.busy for replica in able):
        # Room is at hand, or nothing has been measured that could support a prediction.
        return latest if latest - now > TOO_SOON else request.deadline
    return now


def _wait(model: ModelQueue, ticket: Ticket, now: float) -> float:
    """Known only for the last in its queue. Counting those ahead of any other would take a scan."""
    flow = model.queues.flow(ticket)
    if flow and flow.last is ticket and flow.drain:
        return flow.drain.seconds_for(flow.queued, now)
    return 0.0
