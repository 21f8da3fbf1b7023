"""Admits whole sessions, so that those which are let in keep their contexts in the KV cache.

Once live sessions outgrow the cache, each is evicted just before it returns, and the pool spends
itself on prefill. So a session's turn is treated by where its context is:

- If a replica still has it, the session is resident. The turn goes there, and waits a little for
  that replica if it is busy.
- If not, the turn needs a replica with room beside the contexts that are held there. While none
  has, it waits in a line, outside the queue.

Sessions take turns. When one's wait is up, it is swapped in over the contexts that have been idle
longest, and their sessions will join the line. The wait is as short as it can be while replicas
spend `LOADING_SHARE` of their time on loading contexts, and is never over `LONGEST_WAIT`. A tenant
that holds well under its share of the cache does not wait.

Any other request ignores held contexts, so a tenant takes nothing from it by holding some. That
includes a session's first turn, unless its name foretells that it will return.

This module only says which requests should move; `state_machine` moves them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from policies.averages import Mean
from policies.heap import Heap
from router.flow.contexts import FlowKey
from router.flow.events import Arrival
from router.flow.pool import Pool
from router.flow.replica_load import AttemptLoad, ReplicaLoad
from router.flow.sessions import Session, Sessions
from router.flow.ticket import Ticket

# A context is worth a place if it has this many tokens of its own, or this share of the cache.
LARGE_TOKENS = 4096
LARGE_SHARE = 1 / 32
MAX_SHARED = 1 / 16  # of the cache; a longer cached prefix is taken for the session's own

# A cache full of held contexts serves each once in a pause. If reading them all anew would take no
# longer, holding them would only leave the engine idle. A pause must be under this share of that.
WORTH_HOLDING = 0.6

# The share of the replicas' time that taking turns may cost. With less, waits are longer.
LOADING_SHARE = 0.23
HURRIED_SHARE = 0.4  # what it may cost, so that a crowd does not reach the longest wait at once
LINE_MEMORY = 120.0  # seconds over which the line's length is averaged, so that waits are even
MAX_PLANNED = 256  # only this many of the line's oldest are ordered by their tenants' shares
ENTITLED_SHARE = 0.75  # of its fair share of the cache: a tenant that holds less does not wait
LONGEST_WAIT = 320.0  # seconds; with a TTL and an answer, within the 600 that clients allow
LONGEST_WAIT_TTLS = 6  # nor is a wait longer than this many of its band's TTLs
CHECK_INTERVAL = 0.25  # seconds between looks at the line
PLACE_KEPT = 30.0  # seconds for which a turn that is in the queue keeps its session's place
PATIENCE = 4.0  # a turn waits for its own replica this many times as long as a reload would take

# The speed of prefill is assumed until it has been measured: about what one GPU reads.
FIRST_TOKENS_PER_SECOND = 10_000
FIRST_SECONDS = 0.05  # the assumption counts for as much as a load that took this long
SPEED_MEMORY = 0.99  # what is kept of earlier loads, at each new one


class Residency:
    """One model's resident sessions, and the line of those that wait to be."""

    def __init__(self, pool: Pool) -> None:
        self._sessions = Sessions()
        self.waiting: dict[Ticket, None] = {}
        self._pool = pool
        self._usual_length = 0.0  # of the line
        self._checked_at = self._placed_at = 0.0
        self._due: Heap[Ticket] = Heap()  # when each must be let in
        self._loaded_tokens = FIRST_TOKENS_PER_SECOND * FIRST_SECONDS
        self._loading_seconds = FIRST_SECONDS
        self._usual_tokens = Mean(1 - SPEED_MEMORY)  # of a context in the line

    # Following a session's turns.

    @property
    def least_tokens(self) -> float:
        """A shorter prompt is not followed, unless its client names a session."""
        return _large_tokens(self._pool.ready[0]) if self._pool.ready else LARGE_TOKENS

    def begin_turn(self, arrival: Arrival, now: float) -> Session:
        """Return the session that a request continues, or else a new one."""
        ready = self._pool.ready
        reload = self._load_seconds(ready[0].cache_tokens) if ready else math.inf
        return self._sessions.begin_turn(arrival, WORTH_HOLDING * reload, now)

    def on_started(self, ticket: Ticket, session: Session, now: float) -> None:
        """Count a turn that has just been sent to a replica."""
        replica = ticket.attempts[0].replica
        request = ticket.request
        cached = ticket.spans[-1].cached_tokens
        if home := self._pool.replicas.get(session.replica or ""):
            if home is replica:
                home.contexts.discard(session)
            else:
                home.contexts.abandon(session)
        if not session.tokens:
            session.shared = min(cached, int(MAX_SHARED * replica.cache_tokens))
        session.shared = min(session.shared, cached)
        session.replica = replica.id
        ticket.admitted = True
        ticket.homebound_until = None
        shared = session.shared if session.tokens else cached
        self._sessions.anchor(
            session, request.prefix_hashes, shared // max(request.prefix_block_tokens, 1)
        )
        session.tokens = request.input_tokens
        replica.contexts.running[session] = session.shared

    def on_first_token(self, answer: AttemptLoad, now: float) -> None:
        """Learn how fast a context loads, from a turn that had to read a large one."""
        if answer.prefill_tokens >= max(_large_tokens(answer.replica), answer.input_tokens / 2):
            self._loaded_tokens = SPEED_MEMORY * self._loaded_tokens + answer.prefill_tokens
            self._loading_seconds = SPEED_MEMORY * self._loading_seconds + now - answer.sent_at

    def on_stopped(self, ticket: Ticket, session: Session, now: float) -> None:
        """Count the context that a turn leaves on its replica."""
        answer = ticket.attempts[0]
        replica = answer.replica
        contexts = replica.contexts
        del contexts.running[session]
        contexts.evict_beyond(_idle_room(replica))
        session.tokens = ticket.input_tokens + ticket.output_tokens
        own = session.tokens - session.shared
        if own >= _large_tokens(replica):
            contexts.keep(session, own, ticket.request, now + session.hold)
        else:
            contexts.passed += max(own, 0)

    def on_ended(self, ticket: Ticket, session: Session, now: float) -> None:
        self.discard(ticket)
        session.open = False
        session.ended_at = now

    # Deciding about the turn at the front of the queue.

    def replicas_for(
        self, ticket: Ticket, session: Session, able: Sequence[ReplicaLoad], now: float
    ) -> Sequence[ReplicaLoad]:
        """Return those of the replicas that suit a turn to which it should go, or none to wait."""
        if not _is_large(ticket, session, able[0]):
            return able
        if home := self._home(ticket, session, able, now):
            return [home] if now <= (ticket.homebound_until or 0.0) else able
        ticket.homebound_until = None
        size = _own_tokens(ticket)
        with_room = [replica for replica in able if _has_room(replica, size, now)]
        if session.hold:
            goes = ticket.admitted or (with_room and not self.waiting) or now >= turn_due(ticket)
            if not (goes or self._is_entitled(ticket, now)):
                return ()
        elif len(with_room) < len(able):
            cached = max(replica.cached_tokens(ticket.request) for replica in able)
            if cached > size / 2:
                return able  # a hit is worth more than the room
        return with_room or able

    def _home(
        self, ticket: Ticket, session: Session, able: Sequence[ReplicaLoad], now: float
    ) -> ReplicaLoad | None:
        """Return the replica that has a turn's context or a place for it, if it suits the turn."""
        home = self._pool.replicas.get(session.replica or "")
        if not (home and home in able):
            return None
        contexts = home.contexts
        contexts.evict_beyond(_idle_room(home))
        if session not in contexts:
            return None
        if ticket.homebound_until is None:
            own = _own_tokens(ticket)
            ticket.homebound_until = now + PATIENCE * self._load_seconds(own)
            contexts.keep(session, own, ticket.request, now + PLACE_KEPT)
        return home

    # The line.

    def add(self, ticket: Ticket) -> None:
        self.waiting[ticket] = None
        self._pool.sessions_wait = True
        self._usual_tokens.add(_own_tokens(ticket))
        self._due.put(ticket, turn_due(ticket))

    def discard(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            del self.waiting[ticket]
            self._due.discard(ticket)
            self._pool.sessions_wait = bool(self.waiting)

    def admit(self, now: float) -> Iterator[Ticket]:
        """Give places to the sessions whose turn has come, and yield their requests."""
        elapsed = min(now - self._checked_at, CHECK_INTERVAL)
        self._usual_length *= math.exp(-(now - self._checked_at) / LINE_MEMORY)
        self._usual_length += len(self.waiting) * elapsed / LINE_MEMORY
        self._checked_at = now
        while self._due and self._due.first_key() <= now:
            ticket = self._due.first()
            able = self._pool.able(ticket)
            self._place(ticket, self._places(ticket, able, True, now) or able, now)
            yield ticket
        while self.waiting and self._pool.ready:
            ticket, is_due = self._first_in_line(now)
            able = self._pool.able(ticket)
            places = self._places(ticket, able, is_due or self._is_entitled(ticket, now), now)
            if able and not places:
                return
            self._place(ticket, places, now)
            yield ticket

    def _first_in_line(self, now: float) -> tuple[Ticket, bool]:
        """Return the turn that is next, and whether it is time to swap it in.

        The replicas' time for loading is divided among the top band's tenants by their shares.
        """
        line = list(itertools.islice(self.waiting, MAX_PLANNED))
        counts = Counter(map(_flow, line))
        top = max(priority for priority, _ in counts)
        shares = {_flow(t): t.request.share for t in line if t.request.priority == top}
        total = sum(shares.values())
        ready = self._pool.ready
        load = self._load_seconds(self._usual_tokens.value) / len(ready)
        shortest = self._load_seconds(ready[0].cache_tokens)
        round_seconds = max(self._usual_length * load / LOADING_SHARE, shortest)

        def due(ticket: Ticket) -> float:
            flow = _flow(ticket)
            if flow not in shares:
                return turn_due(ticket)
            rounds = counts[flow] / len(line) * total / shares[flow] if shares[flow] else 1.0
            wait = rounds * round_seconds - self._load_seconds(_own_tokens(ticket))
            return min(ticket.request.arrival + wait, turn_due(ticket))

        planned = [due(ticket) for ticket in line]
        first = line[planned.index(min(planned))]
        spacing = load / HURRIED_SHARE
        hurries = now >= self._placed_at + spacing and _is_late(map(turn_due, line), spacing, now)
        return first, hurries or _is_late(planned, load, now)

    def resident_tokens(self, now: float) -> list[int]:
        """Return the size of each context that is running or held."""
        sizes = []
        for replica in self._pool.ready:
            contexts = replica.contexts
            sizes += [
                session.tokens - session.shared for session in contexts.running if session.hold
            ]
            sizes += [context.tokens for context in contexts.held(now)]
        return sizes

    def _is_entitled(self, ticket: Ticket, now: float) -> bool:
        """Return whether a turn's tenant would, with it, hold well under its share of the cache."""
        held, fair = self._shares(ticket, now)[_flow(ticket)]
        return held + _own_tokens(ticket) <= ENTITLED_SHARE * fair

    def _shares(self, ticket: Ticket, now: float) -> dict[FlowKey, tuple[int, float]]:
        """Return the tokens that each flow runs or holds, and its fair share of the cache."""
        held = Counter[FlowKey]()
        asking = (ticket, *itertools.islice(self.waiting, MAX_PLANNED))
        shares = {_flow(each): each.request.share for each in asking}
        for replica in self._pool.ready:
            for context in replica.contexts.held(now):
                held[context.flow] += context.tokens
                shares[context.flow] = context.share
            for flow, holding in replica.holdings.items():
                held[flow] += holding.tokens
                shares[flow] = holding.share
        room = sum(replica.cache_tokens for replica in self._pool.ready)
        result = {}
        for _, band in itertools.groupby(sorted(shares, reverse=True), itemgetter(0)):
            flows = list(band)
            total = sum(shares[flow] for flow in flows)
            for flow in flows:
                result[flow] = held[flow], room * shares[flow] / total if total else 0.0
            room -= sum(held[flow] for flow in flows)
        return result

    def _places(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], may_swap: bool, now: float
    ) -> list[ReplicaLoad]:
        """Return the replicas with room for a turn, or else any on which a swap would make room.

        A swap takes nothing from another tenant that is within its share, unless its band is lower.
        """
        size = _own_tokens(ticket)
        with_room = [replica for replica in able if _has_room(replica, size, now)]
        if with_room or not may_swap:
            return with_room
        spared = {
            flow
            for flow, (held, fair) in self._shares(ticket, now).items()
            if held <= fair and flow != _flow(ticket) and flow[0] >= ticket.request.priority
        }
        return [replica for replica in able if _may_swap(replica, size, spared, now)]

    def _place(self, ticket: Ticket, replicas: Sequence[ReplicaLoad], now: float) -> None:
        """Take a turn out of the line, and keep a place for it where that loses least."""
        self.discard(ticket)
        self._placed_at = now
        ticket.admitted = True
        session = ticket.session
        if not (session and replicas):
            return
        size = _own_tokens(ticket)
        replica = min(replicas, key=lambda each: (_loss(each, size, now), -_free_tokens(each, now)))
        replica.contexts.evict_beyond(_idle_room(replica) - size)
        replica.contexts.keep(session, size, ticket.request, now + PLACE_KEPT)
        session.replica = replica.id
        ticket.homebound_until = now + PLACE_KEPT

    def _load_seconds(self, tokens: float) -> float:
        return tokens * self._loading_seconds / self._loaded_tokens


def turn_due(ticket: Ticket) -> float:
    """Return when a request must leave the line: in good time for any limit that is its own."""
    arrival = ticket.arrival
    limits = arrival.ttl, arrival.max_wait, arrival.ttft if arrival.sheds_on_miss else None
    own = min(limit or math.inf for limit in limits)
    return ticket.request.arrival + min(LONGEST_WAIT, LONGEST_WAIT_TTLS * ticket.ttl, own / 2)


def _is_late(dues: Iterable[float], spacing: float, now: float) -> bool:
    """Return whether swaps that are this far apart must begin now, for each to be in time."""
    return any(due - place * spacing <= now for place, due in enumerate(sorted(dues), 1))


def _flow(ticket: Ticket) -> FlowKey:
    return ticket.request.priority, ticket.request.tenant


def _own_tokens(ticket: Ticket) -> int:
    return ticket.request.input_tokens - (ticket.session.shared if ticket.session else 0)


def _large_tokens(replica: ReplicaLoad) -> float:
    return min(LARGE_TOKENS, LARGE_SHARE * replica.cache_tokens)


def _is_large(ticket: Ticket, session: Session, replica: ReplicaLoad) -> bool:
    return ticket.request.input_tokens - session.shared >= _large_tokens(replica)


def _running_tokens(replica: ReplicaLoad) -> int:
    return replica.tokens - sum(replica.contexts.running.values())


def _idle_room(replica: ReplicaLoad) -> float:
    return replica.cache_tokens - _running_tokens(replica)


def _free_tokens(replica: ReplicaLoad, now: float) -> float:
    return _idle_room(replica) - replica.contexts.protected_tokens(now)


def _has_room(replica: ReplicaLoad, tokens: int, now: float) -> bool:
    """Return whether these tokens would evict no held context. The gate judges all else."""
    return tokens <= _free_tokens(replica, now) or not (
        replica.contexts.protected_tokens(now) or any(s.hold for s in replica.contexts.running)
    )


def _loss(replica: ReplicaLoad, tokens: int, now: float) -> float:
    """Rate what these tokens would displace. Reloading a context costs about its length squared."""
    room = _idle_room(replica) - tokens
    displaced = replica.contexts.evicted_for(room)
    held = [context.tokens for _, context in displaced if now < context.held_until]
    return sum(size * size for size in held) if room >= 0 else math.inf


def _may_swap(replica: ReplicaLoad, tokens: int, spared: set[FlowKey], now: float) -> bool:
    """Return whether idle contexts could make room, and none is spared or has a turn queued."""
    room = _idle_room(replica) - tokens
    return room >= 0 and not any(
        now < context.held_until and (session.open or context.flow in spared)
        for session, context in replica.contexts.evicted_for(room)
    )
