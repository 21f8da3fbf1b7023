"""The built-in pickers, which choose a replica for a request among those that have room.

The default, `LeastWork`, follows LMetric (Zhang et al., OSDI 2026). It weighs a hit in a replica's
prefix cache against that replica's load, by taking the replica with the least

    (queued prefill + 2 x (uncached input + 256)) x (sequences + 1)

The 2, the 256 and an extra cost for missing a long prefix are departures from the paper, and are
explained below.
"""

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from policies.interfaces import ReplicaPicker
from policies.views import Attempt, Replica, Request

# Prefill that is already queued delays this request. Its own prefill delays it too, and then
# delays whatever follows it, so that counts double.
OWN_PREFILL_WEIGHT = 2
# Every request costs this many tokens more than its prompt. Otherwise a prompt that is nearly all
# cached would score next to nothing, and all that share a system prompt would go to one replica.
BASE_TOKENS = 256
# Reading a long prefix again also evicts as much of other prompts. So each token of it beyond
# `SHORT_PREFIX` counts this many times more, unless the replica that has it is far busier: a prefix
# that many requests use must spread.
LOST_HIT_WEIGHT = 8
SHORT_PREFIX = 2048
FAR_BUSIER = 8  # sequences
# Loading an adapter takes about as long as prefilling this many tokens.
ADAPTER_LOAD_TOKENS = 2048
# A replica is assumed to have loaded the last this many adapters that it was sent.
LOADED_ADAPTERS = 4
SHORTLIST_LENGTH = 3
FIRST_BLOCKS_KEPT = 1024  # for each replica; more prompts than that seldom fit in a cache
# Short steps waste part of an engine, so light tenants and higher bands are kept together. The
# waste counts as this many tokens of prefill, divided among the requests that it is made for. Each
# sequence that would share those steps counts too, so that a crowd spreads out again.
PACING_TOKENS = 8192
SEQUENCE_TOKENS = 64


@dataclass
class Turns:
    """The order in which the replicas were last picked."""

    counter: Iterator[int] = field(default_factory=itertools.count)
    last_by_name: dict[str, int] = field(default_factory=dict)

    def take_turn(self, replica: Replica) -> None:
        self.last_by_name[replica.name] = next(self.counter)


class RoundRobinPicker(ReplicaPicker):
    """Picks the replica that was picked longest ago.

    Unlike stepping through a list, this stays even when the set of replicas with room changes.
    """

    def new_state(self) -> Turns:
        return Turns()

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        chosen = replicas[0]
        if len(replicas) > 1:
            chosen = min(replicas, key=lambda replica: state.last_by_name.get(replica.name, -1))
        state.take_turn(chosen)
        return chosen

    def on_replica_gone(self, state: Turns, replica: Replica) -> None:
        state.last_by_name.pop(replica.name, None)


class FewestInFlight(RoundRobinPicker):
    """Picks the replica with the fewest requests in flight.

    Equals take turns, so that requests sent one at a time reach every replica.
    """

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        fewest = min(replica.in_flight for replica in replicas)
        return super().pick(state, request, [r for r in replicas if r.in_flight == fewest])


@dataclass
class PickHistory(Turns):
    """The state of `LeastWork`: the turns, and what each replica has lately been sent."""

    adapters: defaultdict[str, deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=LOADED_ADAPTERS))
    )
    # By the hash of a prompt's first block: the ids of the replicas that were sent it.
    sent_to: OrderedDict[int, tuple[str, ...]] = field(default_factory=OrderedDict)


class LeastWork(ReplicaPicker):
    """Picks the replica with the least work, allowing for what it has cached of the prompt.

    Equals take turns, so that unrelated requests sent one at a time reach every replica.
    """

    def new_state(self) -> PickHistory:
        return PickHistory()

    def pick(self, state: PickHistory, request: Request, replicas: Sequence[Replica]) -> Replica:
        chosen = replicas[0]
        if len(replicas) > 1:
            _, _, index = min(_scores(state, request, replicas))
            chosen = replicas[index]
        state.take_turn(chosen)
        if request.adapter:
            loaded = state.adapters[chosen.id]
            if request.adapter in loaded:
                loaded.remove(request.adapter)
            loaded.append(request.adapter)
        return chosen

    def shortlist(
        self, state: PickHistory, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """Return the best few by the scores that `pick` uses, so that the choice is the same."""
        replicas = _contenders(state, request, replicas)
        if len(replicas) <= SHORTLIST_LENGTH:
            return replicas
        best = sorted(_scores(state, request, replicas))[:SHORTLIST_LENGTH]
        return [replicas[index] for _, _, index in best]

    def on_dispatched(self, state: PickHistory, attempt: Attempt) -> None:
        if hashes := attempt.request.prefix_hashes:
            known = len(state.last_by_name) + 1
            sent_to = state.sent_to.pop(hashes[0], ())
            if attempt.replica.id not in sent_to:
                sent_to = (attempt.replica.id, *sent_to[: 2 * known])  # ids outlast their replicas
            state.sent_to[hashes[0]] = sent_to
            if len(state.sent_to) > FIRST_BLOCKS_KEPT * known:
                state.sent_to.popitem(last=False)

    def on_replica_gone(self, state: PickHistory, replica: Replica) -> None:
        state.last_by_name.pop(replica.name, None)
        state.adapters.pop(replica.id, None)


def _contenders(
    state: PickHistory, request: Request, replicas: Sequence[Replica]
) -> Sequence[Replica]:
    """Return the replicas that could score best, without asking each what it has cached.

    They are those that were sent the prompt's first block, and the least loaded.
    """
    holders = state.sent_to.get(request.prefix_hashes[0], ()) if request.prefix_hashes else ()
    may_lose_hit = holders and request.input_tokens > SHORT_PREFIX
    if request.adapter or request.light or request.outranks or may_lose_hit:
        return replicas
    own = OWN_PREFILL_WEIGHT * (BASE_TOKENS + request.input_tokens)
    works = [(r.prefill_tokens + r.unseen_tokens + own) * (r.sequences + 1) for r in replicas]
    bar = sorted(works)[:SHORTLIST_LENGTH][-1]
    turns = state.last_by_name
    best = sorted(
        [(w, turns.get(replicas[at].name, -1), at) for at, w in enumerate(works) if w <= bar]
    )
    least = [replicas[index] for _, _, index in best[:SHORTLIST_LENGTH]]
    return [r for r in replicas if r.id in holders or r in least] if holders else least


def _scores(
    state: PickHistory, request: Request, replicas: Sequence[Replica]
) -> list[tuple[int, int, int]]:
    """Return each replica's (work, last turn, index in `replicas`). The least is the best."""
    size = BASE_TOKENS + request.input_tokens
    adapter = request.adapter
    turns = state.last_by_name
    favoured = request.light or request.outranks
    scores = []
    cached = [replica.cached_tokens(request) for replica in replicas]
    most = max(cached)
    long_prefix = most - SHORT_PREFIX
    holders_sequences = replicas[cached.index(most)].sequences
    for index, replica in enumerate(replicas):
        uncached = size - cached[index]
        if long_prefix > cached[index] and holders_sequences < replica.sequences + FAR_BUSIER:
            uncached += LOST_HIT_WEIGHT * (long_prefix - cached[index])
        if adapter and adapter not in state.adapters[replica.id]:
            uncached += ADAPTER_LOAD_TOKENS
        prefill = replica.prefill_tokens + replica.unseen_tokens + OWN_PREFILL_WEIGHT * uncached
        if favoured and replica.has_plugin:
            work = _work_for_favoured(request, replica, uncached)
        else:
            work = prefill * (replica.sequences + 1)
        scores.append((work, turns.get(replica.name, -1), index))
    return scores


def _work_for_favoured(request: Request, replica: Replica, uncached: int) -> int:
    """Score a replica for a request that its plugin will put first, and keep steps short for."""
    work = OWN_PREFILL_WEIGHT * uncached
    ahead = replica.ahead_of(request)
    if not ahead:
        waiting = replica.prefill_tokens + replica.unseen_tokens
        return work + waiting + SEQUENCE_TOKENS * replica.sequences
    quickened = ahead.sequences - ahead.passed_sequences
    work += ahead.prefill_tokens + SEQUENCE_TOKENS * quickened
    sharing_the_waste = quickened + (2 if replica.paced else 1)
    return work + PACING_TOKENS // sharing_the_waste
