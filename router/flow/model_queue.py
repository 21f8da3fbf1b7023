"""One model's part of the flow core, and the rules for how long its requests may wait."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from policies import Reading
from policies.faults import Faults
from router.engine_protocol import EngineReport
from router.flow.claims import Claims, last_open
from router.flow.config import PoolSettings
from router.flow.events import Outcome, Outlook, Rule, Trouble
from router.flow.forecast import FirstTokenTimes, PromptSizes
from router.flow.meter import Meter
from router.flow.newcomers import Newcomers
from router.flow.pool import Pool
from router.flow.preemption import HEADROOM_WINDOW, Preemptor
from router.flow.queues import FlowQueue, Queues
from router.flow.replica_load import AttemptLoad, ReplicaLoad
from router.flow.residency import Residency
from router.flow.standing import Standings
from router.flow.ticket import Ticket
from router.flow.waits import WaitCause, Waits

MIN_RETRY_AFTER = 1.0
MAX_RETRY_AFTER = 60.0
SHED_MARGIN = 1.25  # a predicted wait must be this many times too long, since it is only a guess
SHORTEST_TIMER = 0.001
# For an attempt that ends with nothing billed; see `ModelQueue.refund_unread_prompt`.
PROMPT_TOKENS_PER_SECOND = 10_000  # about what one GPU reads
REPEAT_WINDOW = 60.0
LEAST_REPEAT_SECONDS = 0.01


class ModelQueue:
    """One model's queues, replicas and open requests, and what has been learned of its traffic."""

    def __init__(
        self, name: str, settings: PoolSettings, tenant_weights: Mapping[str, float]
    ) -> None:
        self.name = name
        self.control = settings.flow_control
        self.removed = False  # it has left the config, but still has running requests
        self.faults = Faults(name)

        self.tickets: dict[int, Ticket] = {}
        self.queues = Queues(settings, tenant_weights, self.faults)
        self.listed_tenants = tenant_weights
        self.newcomers = Newcomers()
        self.parked: dict[Ticket, None] = {}  # those that no replica suits, in order
        self.claims = Claims()  # it has the other parked requests
        self.recheck_at = -math.inf  # when it last asked to try a blocked request again
        self.blocked: Ticket | None = None  # the request whose turn it is, which found no room
        self.passing: dict[FlowQueue, None] = {}  # those whose next request may pass that one
        self.pool = Pool(self.control, self.faults)
        self.preemptor = Preemptor(self.control, self.queues, self.pool, self.tickets)
        self.standings = Standings(self.queues, self.pool)
        self.residency = Residency(self.pool)
        self.outlook = Outlook()
        self.last_dispatch_at = -math.inf
        self._cold_since = math.inf  # when it began to wait for a first replica, if it is waiting

        self.meter = Meter()
        self.waits = Waits()
        self.prompt_sizes = PromptSizes()
        self._first_tokens = FirstTokenTimes()
        self._refunded_at: OrderedDict[str, float] = OrderedDict()  # by flow, the oldest first

    def configure(self, settings: PoolSettings, tenant_weights: Mapping[str, float]) -> None:
        self.control = self.preemptor.control = settings.flow_control
        self.listed_tenants = tenant_weights
        self.removed = False
        self.queues.configure(settings, tenant_weights, self.tickets.values())
        self.pool.configure(self.control)
        self.passing.clear()  # a band may have new flows

    def waiting(self) -> list[Ticket]:
        """Return the requests that are throttled, queued or parked."""
        return [ticket for ticket in self.tickets.values() if not ticket.attempts]

    @property
    def parked_for_room(self) -> list[Ticket]:
        """The requests that wait outside the queue for room, or for their session's turn."""
        return [*self.claims.parked, *self.residency.waiting]

    def can_serve(self, adapter: str | None) -> bool:
        """Return whether a request would find a replica, now or after a cold start."""
        return bool(self.pool.serving(adapter)) or self._cold_since < math.inf

    @property
    def why_no_replica(self) -> str:
        if self.outlook.sleep:
            return WaitCause.WAKING if self.outlook.sleep == "waking" else WaitCause.ASLEEP
        return WaitCause.COLD_START if self._cold_since < math.inf else WaitCause.NO_REPLICA

    def still_blocked(self) -> bool:
        """Return whether the request that found no room is still next, under the same ceiling."""
        ticket = self.queues.next()
        if ticket is not self.blocked:
            return False
        # A band that has fallen below its `minShare` loses its ceiling, so it may fit now.
        return not (ticket and self.queues.bands[ticket.request.priority].owed)

    def may_pass(self, ticket: Ticket) -> bool:
        """Note a new request that has gone ahead of its colleagues, and return whether it has."""
        flow = self.queues.bands[ticket.request.priority].flow_of(ticket)
        if not (flow.keys and flow.next is ticket and self.pool.ready) or ticket is self.blocked:
            return False
        self.passing[flow] = None
        return True

    def offered_to(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float
    ) -> Sequence[ReplicaLoad]:
        """Return those of the replicas that suit a queued request that it may take, given room."""
        request = ticket.request
        band = self.queues.bands[request.priority]
        if request.adapter:
            able = [replica for replica in able if replica.has_slot_for(request.adapter)]
        if spared := last_open(request, self.pool.ready):
            higher_band_in_use = self.preemptor.headroom.ceiling(request.priority, now) < 1
            if higher_band_in_use or band.used_by_others(ticket, now - HEADROOM_WINDOW):
                able = [replica for replica in able if replica not in spared]
        return able if band.owed else self.claims.left_for(ticket, able)

    def stands_aside(self, ticket: Ticket, offered: Sequence[ReplicaLoad]) -> bool:
        """Return whether a request that found no room should be parked, to let others by."""
        request = ticket.request
        if ticket in self.claims.parked:
            return True
        particular = ticket.needs_specific_replica or ticket.homebound_until is not None
        if not (particular or last_open(request, self.pool.ready)):
            return False
        if self.queues.bands[request.priority].owed:  # parking would forfeit its `minShare`
            return not offered
        return len(offered) < len(self.pool.serving(None))

    def count_progress(
        self, ticket: Ticket, input_tokens: int, output_tokens: int, now: float
    ) -> None:
        """Count a running request's new totals for fairness, its quotas and its replica's load."""
        answer = ticket.attempts[0]
        earlier = ticket.request.resumed_at
        written = output_tokens - ticket.output_tokens - answer.reported_output
        self._count_service(ticket, answer, input_tokens, written, now)
        self.queues.charge(ticket, input_tokens - ticket.input_tokens, written)
        answer.reported_output = 0
        answer.delivering = True
        ticket.input_tokens = input_tokens
        ticket.output_tokens = output_tokens
        if ticket.charge:
            ticket.charge.grow(input_tokens, output_tokens, now)
        self.pool.advance(answer, input_tokens + earlier, output_tokens - earlier, now)

    def refund_unread_prompt(self, ticket: Ticket, now: float) -> None:
        """Give back the share that a prompt cost at dispatch, now that it is refused or has failed.

        Its tenant still pays for what an engine could have read while it held the room. If the
        tenant repeats this, it also pays for the time that others waited behind it. Otherwise a
        stream of refused prompts would always go first, and keep the pool empty for nothing.
        """
        answer = ticket.attempts[0]
        if answer.answering or ticket.output_tokens:
            return  # its engine has read it
        recent = self._refunded_at
        while recent and next(iter(recent.values())) < now - REPEAT_WINDOW:
            recent.popitem(last=False)
        seconds = now - answer.sent_at
        if recent.pop(ticket.request.tenant, None) is not None:
            blocked = max(answer.sent_at - ticket.blocking_since, 0.0)
            seconds = max(seconds + blocked * len(self.pool.ready), LEAST_REPEAT_SECONDS)
        recent[ticket.request.tenant] = now
        unread = ticket.input_tokens - round(seconds * PROMPT_TOKENS_PER_SECOND)
        if unread > 0:
            self.queues.charge(ticket, -unread, 0)

    def take_report(self, replica: ReplicaLoad, report: EngineReport | None, now: float) -> None:
        """Count what a replica's scheduler plugin has reported."""
        replica.take_report(report)
        if not report:
            return
        for progress in report.requests:
            ticket = self.tickets.get(progress.request)
            if not (ticket and ticket.attempts and ticket.attempts[0].replica is replica):
                continue
            answer = ticket.attempts[0]
            ticket.spans[-1].take_report(progress, now)
            if progress.prefilled and not (ticket.request.streamed or answer.delivering):
                # Only the load and the tenant's share count these. The client has had none of them.
                written = max(progress.output_tokens - answer.reported_output, 0)
                answer.reported_output += written
                read = progress.input_tokens
                if ticket.request.sequences > 1:  # the choices of one prompt each report all of it
                    read = min(read, ticket.request.input_tokens)
                self._count_service(ticket, answer, read, written, now)
                self.queues.charge(ticket, 0, written)
                self.pool.advance(answer, read, progress.output_tokens, now)
        self.pool.observe(
            replica, Reading(now, report.waiting, report.kv_usage, report.kv_capacity)
        )

    def _count_service(
        self, ticket: Ticket, answer: AttemptLoad, input_tokens: int, written: int, now: float
    ) -> None:
        """Count new output for the autoscaler, and learn from a first token."""
        request = ticket.request
        if not answer.answering and request.streamed:
            ticket.spans[-1].first_token_at = now
        if not answer.answering and not request.resumed_at and (request.streamed or answer.watched):
            self._first_tokens.learn(answer.prefill_tokens, now - answer.sent_at, now)
            if ticket.session:
                self.residency.on_first_token(answer, now)
        self.meter.served(0 if answer.answering else input_tokens, written)

    # How long a request may wait.

    def expires_at(self, ticket: Ticket) -> float:
        """Return the time at which a waiting request must be rejected."""
        if self.outlook.hopeless and not self.pool.serving(None):
            return -math.inf
        if ticket.arrival.leaves_if and self._absence_to_leave_for(ticket):
            return -math.inf
        if self._cold_since < math.inf:
            return ticket.expires + self.outlook.patience
        return min(ticket.expires, ticket.parked_until) if ticket in self.parked else ticket.expires

    def _absence_to_leave_for(self, ticket: Ticket) -> Trouble | None:
        """Return why no replica suits a request, if that sends it to another model."""
        trouble: Trouble = "cold" if self._cold_since < math.inf else "down"
        return trouble if ticket.leaves_if(trouble) and not self.pool.able(ticket) else None

    def track_cold_start(self, now: float) -> list[Ticket]:
        """Stop the TTLs when a cold start begins, and extend them by its length when it ends.

        Returns the requests whose time of expiry may have changed.
        """
        has_replica = bool(self.pool.serving(None))
        if has_replica and self._cold_since == math.inf:
            return []
        waiting = self.waiting()
        if self.outlook.patience and not has_replica:
            self._cold_since = min(self._cold_since, now)
        elif self._cold_since < math.inf:
            for ticket in waiting:
                ticket.expires += now - max(self._cold_since, ticket.request.arrival)
            self._cold_since = math.inf
        return waiting

    def grant_grace(self, ticket: Ticket, now: float) -> None:
        """Let the request whose turn has come outlast its TTL a little, if the queue is moving.

        In a long overload every turn comes just before the TTL. Without this, only small requests
        would find room in time.
        """
        moving = now - self.last_dispatch_at < ticket.grace
        if ticket is self.blocked and moving and not ticket.was_paused:
            ticket.expires += ticket.grace
            ticket.grace = 0.0

    def shed_at(self, ticket: Ticket, now: float) -> float:
        """Return when to reject a request with `onMiss: shed`.

        That is the last moment at which a dispatch would still bring its first token in time, or
        now if its turn will clearly come later than that.
        """
        request = ticket.request
        able = self.pool.able(ticket)
        cached = max((replica.cached_tokens(request) for replica in able), default=0)
        latest = request.deadline - self._first_tokens.predict(request.input_tokens - cached, now)
        if latest - now > max(self._predicted_wait(ticket, now) / SHED_MARGIN, SHORTEST_TIMER):
            return latest
        if self.preemptor.pausing or not able or any(not replica.busy for replica in able):
            # Room is at hand, or nothing has been measured that could support a prediction.
            return latest if latest - now > SHORTEST_TIMER else request.deadline
        return now

    def _predicted_wait(self, ticket: Ticket, now: float) -> float:
        """Predict the wait of the last request in a queue. For any other it would take a scan."""
        flow = self.queues.flow(ticket)
        if flow and flow.last is ticket and flow.departures:
            return flow.departures.seconds_for(flow.queued, now)
        return 0.0

    # What a rejected request is told.

    def rule_behind(self, ticket: Ticket, outcome: Outcome) -> Rule | None:
        """Return the setting that ends a waiting request with this outcome."""
        if (absence := self._absence_to_leave_for(ticket)) or ticket.leaves_if("late"):
            return Rule("model", "fallbacks", absence or "late")
        if outcome in (Outcome.SATURATED, Outcome.FLOW_LIMIT):
            return ticket.exceeded
        if outcome is Outcome.SHED:
            return Rule("objective", "onMiss", "shed")
        if self.expires_at(ticket) == -math.inf:
            return None  # no replica can come, so no time was allowed
        if ticket.was_paused or ticket.parked_until < ticket.expires:
            return Rule("model", "maxPause", self.control.max_pause)
        return ticket.ttl_rule

    def retry_after(self, ticket: Ticket, now: float) -> float:
        """Return the seconds in which the tenant's queue should clear, at its recent rate."""
        flow = self.queues.flow(ticket)
        wait = flow.departures.seconds_for(flow.queued, now) if flow and flow.departures else 0.0
        return min(max(wait, MIN_RETRY_AFTER), MAX_RETRY_AFTER)
