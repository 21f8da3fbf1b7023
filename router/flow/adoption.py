"""Puts a request that outlived an earlier core where it would be had it always been here."""

import math
from collections.abc import Iterator

from router.flow.events import RecoveredRequest
from router.flow.model_queue import ModelQueue
from router.flow.ticket import Ticket


def readmit(model: ModelQueue, survivor: RecoveredRequest, now: float) -> Ticket:
    """Into the queue. It is no new demand."""
    arrival, counted = survivor.arrival, survivor.input_tokens
    size = model.prompt_sizes.corrected(arrival) if counted is None else counted
    band_ttl = model.queues.band(arrival.priority).rules.ttl
    ticket = Ticket.issue(arrival, size, band_ttl, False, now - survivor.age)
    ticket.paused, ticket.weights = survivor.paused, survivor.weights
    ticket.demanded, ticket.legs[0].after = True, "restart"
    if ticket.expires < math.inf:
        ticket.expires = now + (model.control.max_pause if ticket.paused else ticket.ttl)
    ticket.output_tokens = survivor.carried if survivor.answer else survivor.output_tokens
    ticket.fold_output_into_prompt()
    model.room.headroom.saw(arrival.priority, now)
    model.tickets[arrival.id] = ticket
    model.offer(ticket, now)
    return ticket


def resume(
    model: ModelQueue, ticket: Ticket, survivor: RecoveredRequest, ids: Iterator[int], now: float
) -> None:
    """It is running already, so no gate is asked."""
    model.start(ticket, now)
    ticket.legs[-1].replica = survivor.answer.name if survivor.answer else None
    written = survivor.output_tokens - survivor.carried
    for endpoint in filter(None, (survivor.answer, None if written else survivor.prefill)):
        replica = model.pool.replica_for(endpoint)
        ticket.attempts.append(model.pool.adopt(replica, next(ids), ticket.request, written, now))
    if survivor.prefilled and len(ticket.attempts) > 1:
        model.pool.free_slot(ticket.attempts[1], now)
    ticket.output_tokens = survivor.output_tokens
