"""One model's queues, replicas and requests, and the decisions that need all three."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from policies.faults import Faults
from router.flow.forecast import FirstTokenTimes, PromptSizes
from router.flow.headroom import Headroom
from router.flow.ledger import Replica
from router.flow.limits.accounts import Accounts, Claim
from router.flow.limits.lines import Lines
from router.flow.messages import Arrival, Leg, Outcome, Outlook, Rule, Survivor
from router.flow.pool import Pool
from router.flow.preemption import fewest_victims
from router.flow.queues import Queues
from router.flow.settings import PoolSettings
from router.flow.ticket import Ticket
from router.flow.traffic import Meter
from router.flow.waits import Cause, Waits

# A search for victims scans the running requests, so one that finds none is not repeated at once.
SEARCH_EVERY = 0.05
DIAGNOSE_EVERY = 0.05  # likewise, for what the replicas are short of
MIN_RECHECK = 0.001
MIN_RETRY_AFTER, MAX_RETRY_AFTER = 1.0, 60.0


class Model:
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
        self.pausing: set[Ticket] = set()  # told to pause, and not yet heard from
        self.blocked: Ticket | None = None  # the next to go, for which there was no room
        self.removed = False
        self.outlook = Outlook()
        self.meter = Meter()
        self.waits = Waits()
        self.prompt_sizes = PromptSizes()
        self.first_tokens = FirstTokenTimes()
        self._headroom = Headroom()
        self._sheddable = Counter[int]()  # running requests, by priority
        self._next_search = self._started_at = -math.inf
        self._search_put_off = False
        self._cold_since = math.inf
        self._obstacle: str = Cause.FULL
        self._diagnosed_at, self._diagnosed_under = -math.inf, 1.0

    def configure(self, settings: PoolSettings, weights: Mapping[str, float], now: float) -> None:
        self.unpark(now)
        self.control, self.token_weights = settings.flow_control, settings.token_weights
        self.removed = False
        # A new ordering gives new ranks, so the lines form anew.
        lined_up = [ticket for ticket in self.tickets.values() if ticket.lined_up]
        for ticket in lined_up:
            self._lines.leave(ticket)
        self.queues.configure(settings, weights, self.tickets.values())
        for ticket in lined_up:
            self.enqueue(ticket, now)
        self.pool.configure(self.control)

    def issue(self, arrival: Arrival, size: int, claim: Claim | None, now: float) -> Ticket:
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
            self._headroom.saw(ticket.request.priority, now)
            self.meter.offered(ticket.request)

    def hold(self, ticket: Ticket, now: float) -> None:
        ticket.held = True
        self.queues.park(ticket)
        self.waits.set_aside(ticket, Cause.CONCURRENCY, now)

    def reclaim(self, ticket: Ticket, claim: Claim, accounts: Accounts, now: float) -> None:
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

    def readmit(self, survivor: Survivor, now: float) -> Ticket:
        """Into the queue, where it would be had it always been here. It is no new demand."""
        arrival, counted = survivor.arrival, survivor.input_tokens
        size = self.prompt_sizes.corrected(arrival) if counted is None else counted
        band_ttl = self.queues.band(arrival.priority).rules.ttl
        ticket = Ticket.issue(arrival, size, band_ttl, False, now - survivor.age)
        ticket.paused, ticket.weights = survivor.paused, survivor.weights
        ticket.demanded, ticket.legs[0].after = True, "restart"
        if ticket.expires < math.inf:
            ticket.expires = now + (self.control.max_pause if ticket.paused else ticket.ttl)
        ticket.output_tokens = survivor.carried if survivor.answer else survivor.output_tokens
        ticket.fold_output_into_prompt()
        self._headroom.saw(arrival.priority, now)
        self.tickets[arrival.id] = ticket
        self.queues.enqueue(ticket, now)
        self.waits.enqueue(ticket, now)
        return ticket

    def resume(self, ticket: Ticket, survivor: Survivor, ids: Iterator[int], now: float) -> None:
        """It is running already, so no gate is asked."""
        self.start(ticket, now)
        ticket.legs[-1].replica = survivor.answer.name if survivor.answer else None
        written = survivor.output_tokens - survivor.carried
        for endpoint in filter(None, (survivor.answer, None if written else survivor.prefill)):
            replica = self.pool.replica_for(endpoint)
            ticket.attempts.append(
                self.pool.adopt(replica, next(ids), ticket.request, written, now)
            )
        if survivor.prefilled and len(ticket.attempts) > 1:
            self.pool.free_slot(ticket.attempts[1], now)
        ticket.output_tokens = survivor.output_tokens

    def can_serve(self, adapter: str | None) -> bool:
        """Now, or once a request has started a first replica."""
        return bool(self.pool.serving(adapter)) or self._cold_since < math.inf

    def expiry(self, ticket: Ticket) -> float:
        """When a waiting request must end."""
        if self.outlook.hopeless and not self.pool.serving(None):
            return -math.inf
        if self._cold_since < math.inf:
            return ticket.expires + self.outlook.patience
        return min(ticket.expires, ticket.stranded_until if ticket in self.parked else math.inf)

    def note_cold_start(self, now: float) -> list[Ticket]:
        """The wait for a first replica does not count against a TTL. Returns whom this affects."""
        cold = bool(self.outlook.patience) and not self.pool.serving(None)
        if self.pool.serving(None) and self._cold_since == math.inf:
            return []
        waiting = [ticket for ticket in self.tickets.values() if not ticket.attempts]
        if cold:
            self._cold_since = min(self._cold_since, now)
        elif self._cold_since < math.inf:
            for ticket in waiting:
                ticket.expires += now - max(self._cold_since, ticket.request.arrival)
            self._cold_since = math.inf
        return waiting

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
        self._started_at, ticket.stranded_until = now, math.inf
        if request.priority < 0:
            self._sheddable[request.priority] += 1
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
        ticket.legs.append(Leg("failure" if failed else "pause"))
        ticket.expires += now - answer.sent_at  # the TTL limits waiting, and it was not waiting
        if ticket.paused and ticket.expires < math.inf:
            ticket.expires = now + self.control.max_pause
        self.enqueue(ticket, now)

    def release(self, ticket: Ticket, now: float, keep: int) -> None:
        while len(ticket.attempts) > keep:
            self.pool.release(ticket.attempts.pop(), now)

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

    def grant_grace(self, ticket: Ticket, now: float) -> None:
        """Lets the request whose turn has come outlast its TTL a little, if the queue is moving.

        In a long overload every turn comes just before the TTL. Without this, only small requests
        would find room in time.
        """
        if ticket is self.blocked and not ticket.paused and now - self._started_at < ticket.grace:
            ticket.expires, ticket.grace = ticket.expires + ticket.grace, 0.0

    def ceiling(self, ticket: Ticket, now: float) -> float:
        band = self.queues.bands[ticket.request.priority]
        # A band that is owed goes first, so a ceiling that held it back would hold back all.
        if band.owed:
            return 1.0
        if band.rules.ceiling or not self.control.headroom:
            return band.rules.ceiling or 1.0
        return self._headroom.ceiling(band.priority, now)

    def obstacle(self, ticket: Ticket, able: Sequence[Replica], ceiling: float, now: float) -> str:
        """Why the request whose turn it is could not go."""
        if not able:
            return Cause.COLD_START if self._cold_since < math.inf else Cause.NO_REPLICA
        if now >= self._diagnosed_at + DIAGNOSE_EVERY or ceiling != self._diagnosed_under:
            self._diagnosed_at, self._diagnosed_under = now, ceiling
            fits = ceiling < 1 and self.pool.with_room(ticket, able, 1.0, now)
            self._obstacle = Cause.CEILING if fits else self._shortage(ticket, able, now)
        return self._obstacle

    def _shortage(self, ticket: Ticket, able: Sequence[Replica], now: float) -> str:
        """Names the resource that the most replicas have run out of."""
        each = (self.pool.pressures(replica, ticket.request, now).items() for replica in able)
        spent = Counter(name for pressures in each for name, level in pressures if level >= 1)
        return f"{Cause.FULL}:{spent.most_common(1)[0][0]}" if spent else Cause.FULL

    def rule_behind(self, ticket: Ticket, outcome: Outcome) -> Rule | None:
        if outcome in (Outcome.SATURATED, Outcome.FLOW_LIMIT):
            return ticket.over
        if outcome is Outcome.SHED:
            return Rule("objective", "onMiss", "shed")
        if self.expiry(ticket) == -math.inf:
            return None  # no replica can come, so no time was allowed
        if ticket.paused or ticket.stranded_until < ticket.expires:
            return Rule("model", "maxPause", self.control.max_pause)
        return ticket.ttl_rule

    def victims_for(self, ticket: Ticket, able: Sequence[Replica], now: float) -> list[Ticket]:
        """One set at a time: until those have stopped, their room would be counted twice."""
        self._search_put_off = False
        priority = ticket.request.priority
        outranks = self._sheddable and priority > min(self._sheddable)
        if not outranks or self.pausing or not self.control.preemption:
            return []
        if now < self._next_search:
            self._search_put_off = True
            return []
        ceiling = self.ceiling(ticket, now)

        def fits(replica: Replica) -> bool:
            return replica in self.pool.with_room(ticket, _team(replica, able), ceiling, now)

        victims = fewest_victims(priority, able, self.tickets, fits)
        if not victims:
            self._next_search = now + SEARCH_EVERY
        return victims

    def recheck_at(self, able: Sequence[Replica], now: float) -> float:
        """When time alone may make room for the request that is blocked."""
        due = now + max(self.pool.recheck_after(able, now), MIN_RECHECK)
        return min(due, self._next_search) if self._search_put_off else due

    def retry_after(self, ticket: Ticket, now: float) -> float:
        flow = self.queues.flow(ticket)
        wait = flow.drain.seconds_for(flow.queued, now) if flow and flow.drain else 0.0
        return min(max(wait, MIN_RETRY_AFTER), MAX_RETRY_AFTER)

    def _stop(self, ticket: Ticket, now: float) -> None:
        self.release(ticket, now, keep=0)
        self.queues.stop(ticket)
        self.pausing.discard(ticket)
        if ticket.claim:
            ticket.claim.count_running(-1)
            self._lines.stir(ticket.request.tenant)
        if ticket.request.priority < 0:
            self._sheddable -= Counter([ticket.request.priority])


def _team(replica: Replica, able: Sequence[Replica]) -> list[Replica]:
    """The replica, and any that could do the other half of a split request."""
    if replica.stage == "whole":
        return [replica]
    group = [r for r in able if r.endpoint.group == replica.endpoint.group]
    return [replica, *(r for r in group if r.stage not in ("whole", replica.stage))]
