"""Lets a request that only some replicas may take wait for them, without holding up the queue.

Such a request needs an adapter, weights or a conversation, or is so large that it would close a
replica. If it finds no room when its turn comes, it is parked with a `Claim`. It is then tried
before the queue, and requests behind it may use only the replicas that it is not waiting for.

Others that wait for the same thing are parked behind it, and claim nothing. Once the claim ends,
the first of each tenant goes back to the queue, so the fairness policy decides who claims next.

An engine runs only so many adapters at once. If no replica has a slot for a claim's adapter, the
claim drains one: the adapter in that slot gets no more requests there, once one of them has ended.
Until then it may fill the replica, or two busy adapters would take turns of one request each. Only
a higher band, or a light tenant with few requests waiting, does not allow it that turn.

This module only says which requests should move; `state_machine` moves them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policies import Request
from policies.engine_estimate import FIRST_OUTPUT_GUESS, LONGEST_FIRST_OUTPUT_GUESS
from policies.heap import Heap
from router.flow.replica_load import ReplicaLoad
from router.flow.ticket import State, Ticket

# When a claim ends, this many tenants compete for the next, each with this many of its keys. Any
# more take turns to compete.
MAX_CONTENDERS = 8
FEW_FOLLOWERS = 8  # a light tenant with more parked than this has a backlog after all
USUAL_MAX_SEQUENCES = 256  # vLLM's default on most GPUs, for an engine that does not say

_Sender = tuple[str, str | None, str]  # a flow, an objective and a key


class Need(NamedTuple):
    """What the requests behind one claim have in common."""

    priority: int
    adapter: str | None
    replicas: frozenset[str]  # the ids of those that suit them
    oversized: bool


@dataclass(eq=False, slots=True)
class Claim:
    """What one parked request is waiting for, and others must leave to it."""

    ticket: Ticket
    need: Need
    room_on: Sequence[ReplicaLoad] = ()
    drains: tuple[ReplicaLoad, str] | None = None  # the replica and adapter whose slot it will take
    urgent: bool = False  # whether it drains that slot at once, even within its band

    def bars(self, request: Request, replica: ReplicaLoad) -> bool:
        """Return whether a request of this band or a lower one must keep off a replica."""
        adapter = request.adapter
        own = self.ticket.request
        if self.drains == (replica, adapter) and (
            self.urgent or own.priority > request.priority or adapter in replica.adapters_served
        ):
            return True
        # A tenant that is owed service would have passed it in the queue too.
        passes = request.owed and not own.owed and request.priority == own.priority
        if request.among_keys and request.tenant != own.tenant:
            passes = False
        takes_slot = adapter is not None and adapter not in replica.adapters
        return replica in self.room_on and (takes_slot or not passes)


@dataclass(slots=True)
class _Followers:
    """The requests of one sender that are parked behind a claim."""

    tickets: Heap[Ticket] = field(default_factory=Heap)
    contender: Ticket | None = None  # the last that went back to the queue


class Claims:
    """One model's claims, and the requests that are parked behind them."""

    def __init__(self) -> None:
        self.parked: dict[Ticket, Need] = {}  # with a claim, or behind one
        self.in_order: list[Claim] = []  # the highest band first, and then the oldest
        self._by_need: dict[Need, Claim] = {}
        self._followers: dict[Need, dict[_Sender, _Followers]] = {}

    def left_for(self, ticket: Ticket, replicas: Sequence[ReplicaLoad]) -> Sequence[ReplicaLoad]:
        """Return those of these replicas that no earlier claim keeps a request from."""
        request = ticket.request
        for claim in self.in_order:
            if claim.ticket is ticket or claim.need.priority < request.priority:
                break
            replicas = [replica for replica in replicas if not claim.bars(request, replica)]
        return replicas

    def is_taken(self, ticket: Ticket, able: Sequence[ReplicaLoad]) -> bool:
        """Return whether another request already claims what this one needs."""
        return ticket not in self.parked and _need_of(ticket.request, able) in self._by_need

    def add(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], offered: Sequence[ReplicaLoad]
    ) -> None:
        """Give a parked request a claim, renew its claim, or put it behind another's.

        Of the replicas that are `able` to serve it, those `offered` lacked only room.
        """
        request = ticket.request
        need = self.parked.get(ticket) or _need_of(request, able)
        self.parked[ticket] = need
        claim = self._by_need.get(need)
        if not claim:
            claim = self._by_need[need] = Claim(ticket, need)
            self.in_order.append(claim)
            self.in_order.sort(key=lambda each: -each.need.priority)
        elif claim.ticket is not ticket:
            line = self._followers.setdefault(need, {})
            followers = line.setdefault(_sender(ticket), _Followers())
            followers.tickets.put(ticket, *ticket.sort_key)
            return
        claim.room_on = offered
        claim.drains = self._slot_to_drain(claim, able) if request.adapter else None
        behind = self._followers.get(need, {}).get(_sender(ticket))
        claim.urgent = request.light and not (behind and len(behind.tickets) > FEW_FOLLOWERS)

    def discard(self, ticket: Ticket) -> None:
        """Forget a request, and end its claim if it has one."""
        need = self.parked.pop(ticket, None)
        if not need:
            return
        line = self._followers.get(need, {})
        sender = _sender(ticket)
        claim = self._by_need.get(need)
        if claim and claim.ticket is ticket:
            del self._by_need[need]
            self.in_order.remove(claim)
            if sender in line:  # its tenant has had a turn
                line[sender] = line.pop(sender)
            return
        line[sender].tickets.discard(ticket)
        if not line[sender].tickets:
            del line[sender]
        if not line:
            del self._followers[need]

    def contenders(self) -> list[Ticket]:
        """Return the requests that must go back to the queue, as no claim is ahead of them."""
        unclaimed = (line for need, line in self._followers.items() if need not in self._by_need)
        return [ticket for line in unclaimed for ticket in _contenders(line)]

    def _slot_to_drain(
        self, claim: Claim, able: Sequence[ReplicaLoad]
    ) -> tuple[ReplicaLoad, str] | None:
        """Return the least used slot that no earlier claim drains, if this claim needs one."""
        adapter = claim.need.adapter
        stages_with_slot = {replica.stage for replica in able if replica.has_slot_for(adapter)}
        if "whole" in stages_with_slot:
            return None
        taken = {earlier.drains for earlier in self.in_order[: self.in_order.index(claim)]}
        uses = {
            (replica, other): attempts
            for replica in able
            if replica.stage not in stages_with_slot
            for other, attempts in replica.adapters.items()
            if (replica, other) not in taken
        }
        if claim.drains in uses:
            return claim.drains
        return min(uses, key=uses.__getitem__, default=None)


def would_close(request: Request, replica: ReplicaLoad) -> bool:
    """Return whether a request has more sequences than an engine can start, even when idle.

    Unless it has a scheduler plugin, the engine then starts nothing else until it has started all.
    """
    if request.sequences <= 1 or replica.has_plugin:
        return False
    limit = request.max_output_tokens
    output = FIRST_OUTPUT_GUESS if limit is None else min(limit, LONGEST_FIRST_OUTPUT_GUESS)
    too_many = request.sequences > (replica.max_sequences or USUAL_MAX_SEQUENCES)
    return too_many or replica.usage(request.input_tokens + output * request.sequences, 0) > 1


def last_open(request: Request, ready: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    """Return each replica that a request would close, and that is the last open in its stage.

    A stage's only replica is left out, since the request would otherwise wait until it expired.
    """
    if request.sequences <= 1 or not any(would_close(request, replica) for replica in ready):
        return []
    by_stage: dict[str, list[ReplicaLoad]] = {}
    for replica in ready:
        if not any(would_close(attempt.request, replica) for attempt in replica.attempts):
            by_stage.setdefault(replica.stage, []).append(replica)
    last = [only for only, *others in by_stage.values() if not others]
    return [
        each
        for each in last
        if would_close(request, each) and sum(r.stage == each.stage for r in ready) > 1
    ]


def _need_of(request: Request, able: Sequence[ReplicaLoad]) -> Need:
    ids = frozenset(replica.id for replica in able)
    oversized = any(would_close(request, replica) for replica in able)
    return Need(request.priority, request.adapter, ids, oversized)


def _sender(ticket: Ticket) -> _Sender:
    """Return whose a request is. An objective may have a concurrency limit of its own."""
    return ticket.request.tenant, ticket.arrival.objective, ticket.request.key


def _contenders(line: dict[_Sender, _Followers]) -> Iterator[Ticket]:
    """Yield the first request of each of a line's first senders, unless it has one contending."""
    contending = Counter[str]()  # by tenant
    for (tenant, _, _), followers in line.items():
        if tenant not in contending and len(contending) == MAX_CONTENDERS:
            return
        state = followers.contender.state if followers.contender else None
        if state is State.CONCURRENCY_THROTTLED or contending[tenant] == MAX_CONTENDERS:
            continue
        if state is not State.QUEUED:
            followers.contender = followers.tickets.first()
            yield followers.contender
        contending[tenant] += 1
