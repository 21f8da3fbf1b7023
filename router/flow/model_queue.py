"""One model's queues, replicas and requests, kept in step as a request moves between them."""

import math
from collections import Counter
from collections.abc import Mapping

from policies.faults import Faults
from router.flow.config import PoolSettings
from router.flow.events import Arrival, Outcome, Outlook, Rule, WaitSpan
from router.flow.forecast import FirstTokenTimes, PromptSizes
from router.flow.pool import Pool
from router.flow.preemption import Preemptor
from router.flow.queues import Queues
from router.flow.quotas import Accounts, QuotaCharge
from router.flow.throttle import Lines
from router.flow.ticket import Ticket
from router.flow.traffic import Meter
from router.flow.waits import Cause, Waits


class ModelQueue:
    def __init__(
        self, name: str, settings: PoolSettings, weights: Mapping[str, float], lines: Lines
    ) -> None:
        self.name = name
        self.control, self.token_weights = settings.flow_control, settings.token_weights
        self._lines = lines
        self.faults = Faults(name)
        self.queues = Queues(settings, weights, self.faults)
        self.pool = Pool(self.control, self.faults)
        self.tickets: dict[int, Ticket] = {}
        # Requests for an adapter or weights that no replica has. Queued, they would block others.
        self.parked: dict[Ticket, None] = {}
        self.room = Preemptor(self.control, self.queues, self.pool, self.tickets)
        self.blocked: Ticket | None = None  # the next to go, for which there was no room
        self.removed = False
        self.outlook = Outlook()
        self.meter = Meter()
        self.waits = Waits()
        self.prompt_sizes = PromptSizes()
        self.first_tokens = FirstTokenTimes()
        self.started_at = -math.inf  # of the last dispatch
        self.cold_since = math.inf  # it has been waiting for a first replica

    def configure(self, settings: PoolSettings, weights: Mapping[str, float], now: float) -> None:
        self.unpark(now)
        self.control, self.token_weights = settings.flow_control, settings.token_weights
        self.room.control, self.removed = self.control, False
        # A new ordering gives new ranks, so the lines form anew.
        lined_up = [ticket for ticket in self.tickets.values() if ticket.lined_up]
        for ticket in lined_up:
            self._lines.leave(ticket)
        self.queues.configure(settings, weights, self.tickets.values())
        for ticket in lined_up:
            self.enqueue(ticket, now)
        self.pool.configure(self.control)

    def issue(self, arrival: Arrival, size: int, claim: QuotaCharge | None, now: float) -> Ticket:
        band = self.queues.band(arrival.priority)
        sparse = arrival.tenant not in band.backlogged
        if claim and arrival.tenant in self._lines and self._lines.held(claim.accounts[-1]):
            sparse = False
        ticket = self.tickets[arrival.id] = Ticket.issue(arrival, size, band.rules.ttl, sparse, now)
        ticket.claim = claim
        return ticket

    def enqueue(self, ticket: Ticket, now: float) -> None:
        if ticket.claim and ticket.claim.free_places < math.inf:
            self.hold(ticket, now)
            self._lines.join(self, ticket, now)
        else:
            self.offer(ticket, now)

    def offer(self, ticket: Ticket, now: float) -> None:
        """Only now could another replica, or room kept free, be of use to it."""
        ticket.held = False
        self.queues.enqueue(ticket, now)
        self.waits.enqueue(ticket, now)
        if not ticket.demanded:
            ticket.demanded = True
            self.room.headroom.saw(ticket.request.priority, now)
            self.meter.offered(ticket.request)

    def hold(self, ticket: Ticket, now: float) -> None:
        ticket.held = True
        self.queues.park(ticket)
        self.waits.set_aside(ticket, Cause.CONCURRENCY, now)

    def reclaim(self, ticket: Ticket, claim: QuotaCharge, accounts: Accounts, now: float) -> None:
        """It was let in under other limits. What it has taken so far, it still answers for."""
        if ticket.lined_up:
            self._lines.leave(ticket)
        if ticket.claim and ticket.attempts:
            claim.count_running(-1)
        ticket.claim = claim
        claim.accounts = accounts.of(ticket.arrival.tenant, ticket.arrival.objective)
        if ticket.deferred:
            return
        claim.take(now, rates_paid=True)
        if ticket.attempts:
            claim.count_running(+1)
            self._lines.stir(ticket.request.tenant)
        elif ticket not in self.parked:
            self.hold(ticket, now)
            self.enqueue(ticket, now)

    def can_serve(self, adapter: str | None) -> bool:
        """Now, or once a request has started a first replica."""
        return bool(self.pool.serving(adapter)) or self.cold_since < math.inf

    @property
    def why_no_replica(self) -> str:
        return Cause.COLD_START if self.cold_since < math.inf else Cause.NO_REPLICA

    def still_blocked(self) -> bool:
        """Whether the same request is next, under the same ceiling: an owed band has none."""
        ticket = self.queues.next()
        if ticket is not self.blocked:
            return False
        return not (ticket and self.queues.bands[ticket.request.priority].owed)

    def park(self, ticket: Ticket, now: float) -> None:
        if ticket.expires == ticket.stranded_until == math.inf:
            ticket.stranded_until = now + self.control.max_pause
        if ticket.lined_up:
            self._lines.leave(ticket)
        self.queues.park(ticket)
        self.parked[ticket] = None
        self.waits.set_aside(ticket, Cause.NO_SUITABLE_REPLICA, now)

    def unpark(self, now: float) -> None:
        for ticket in self.parked:
            if self.pool.able(ticket):
                ticket.stranded_until = math.inf
            self.enqueue(ticket, now)
        self.parked.clear()

    def start(self, ticket: Ticket, now: float) -> None:
        request = ticket.request
        # What a band is owed would be no use if it could be taken back at once.
        ticket.pinned |= self.queues.bands[request.priority].owed
        self.queues.start(ticket, now)
        self.waits.end(ticket, now)
        if ticket.claim:
            ticket.claim.count_running(+1)
            if ticket.lined_up:
                self._lines.leave(ticket, to_run=True)
        self.started_at, ticket.stranded_until = now, math.inf
        if request.priority < 0:
            self.room.sheddable[request.priority] += 1
        if request.resumed_at:  # it has already paid for all that this attempt reads
            self.queues.charge(ticket, -request.input_tokens, 0)

    def record(self, ticket: Ticket, input_tokens: int, output_tokens: int, now: float) -> None:
        answer, carried = ticket.attempts[0], ticket.request.resumed_at
        if not answer.answering and not carried and (ticket.request.streamed or answer.watched):
            self.first_tokens.learn(answer.prefill_tokens, now - answer.sent_at, now)
        read, written = input_tokens - ticket.input_tokens, output_tokens - ticket.output_tokens
        self.queues.charge(ticket, read, written)
        self.meter.served(0 if answer.answering else input_tokens, written)
        ticket.input_tokens, ticket.output_tokens = input_tokens, output_tokens
        if ticket.claim:
            ticket.claim.grow(input_tokens, output_tokens, now)
        self.pool.advance(answer, input_tokens + carried, output_tokens - carried, now)

    def put_back(self, ticket: Ticket, now: float, failed: bool) -> None:
        answer = ticket.attempts[0]
        answer.interrupted = True
        if ticket.output_tokens:
            ticket.weights = answer.replica.endpoint.weights
        else:  # it has had nothing, and the next dispatch charges the input again
            self.queues.charge(ticket, -ticket.input_tokens, 0)
        self._stop(ticket, now)
        ticket.fold_output_into_prompt()
        ticket.paused |= not failed or ticket.output_tokens > 0
        ticket.legs.append(WaitSpan("failure" if failed else "pause"))
        ticket.expires += now - answer.sent_at  # the TTL limits waiting, and it was not waiting
        if ticket.paused and ticket.expires < math.inf:
            ticket.expires = now + self.control.max_pause
        self.enqueue(ticket, now)

    def forget(self, ticket: Ticket, now: float) -> None:
        if ticket.attempts:
            if ticket.attempts[0].answering:  # only now, since some engines count only at the end
                self.prompt_sizes.learn(ticket.arrival, ticket.input_tokens)
                self.meter.answered(ticket.output_tokens)
            self._stop(ticket, now)
        else:
            if ticket.lined_up:
                self._lines.leave(ticket)
            self.queues.remove(ticket)
            self.waits.end(ticket, now)
            self.parked.pop(ticket, None)
        del self.tickets[ticket.request.id]

    def _stop(self, ticket: Ticket, now: float) -> None:
        while ticket.attempts:
            self.pool.release(ticket.attempts.pop(), now)
        self.queues.stop(ticket)
        self.room.pausing.discard(ticket)
        if ticket.claim:
            ticket.claim.count_running(-1)
            self._lines.stir(ticket.request.tenant)
        if ticket.request.priority < 0:
            self.room.sheddable -= Counter([ticket.request.priority])


# MERGED expiry:
# MERGED When a waiting request must end, and what it is told then.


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


# MERGED shedding:
# MERGED When a waiting request with `onMiss: shed` should be given up.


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
