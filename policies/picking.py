"""Which of the permitted replicas takes a request."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from policies.interfaces import ReplicaPicker
from policies.views import Replica, Request


@dataclass
class Turns:
    clock: Iterator[int] = field(default_factory=itertools.count)
    last_by_name: dict[str, int] = field(default_factory=dict)

    def take_turn(self, replica: Replica) -> None:
        self.last_by_name[replica.name] = next(self.clock)


class RoundRobinPicker(ReplicaPicker):
    """The replica whose last turn is longest ago, which stays even as the permitted set changes."""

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
    """Equals take turns, so that requests sent one at a time reach every replica."""

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        fewest = min(replica.in_flight for replica in replicas)
        return super().pick(state, request, [r for r in replicas if r.in_flight == fewest])


# MERGED least_work:
# MERGED Prefix-aware picking, after LMetric (Zhang et al., OSDI 2026).
# MERGED
# MERGED The least of (prefill that is queued, plus this prompt less what is cached) x (batch size +
# 1) wins.
# MERGED The two constants that follow are departures from the paper.


# Every request also costs this much. Otherwise a prompt that is nearly all cached scores next to
# nothing, and one shared system prompt would pile up on one replica.
BASE_TOKENS = 256
# Queued prefill delays this request. Its own delays it too, and then whatever follows it.
OWN_WEIGHT = 2
# Swapping an adapter in takes about as long as this much prefill.
ADAPTER_TOKENS = 2048
SHORTLIST = 3
LOADED_ADAPTERS = 4  # the last few that a replica was sent are taken to be loaded


@dataclass
class PickHistory(Turns):
    adapters: defaultdict[str, deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=LOADED_ADAPTERS))
    )


class LeastWork(RoundRobinPicker):
    """Equals take turns, so that unrelated requests sent one at a time reach every replica."""

    def new_state(self) -> PickHistory:
        return PickHistory()

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        assert isinstance(state, PickHistory)
        chosen = replicas[min(_ranked(state, request, replicas))[-1] if len(replicas) > 1 else 0]
        state.take_turn(chosen)
        if request.adapter:
            loaded = state.adapters[chosen.id]
            if request.adapter in loaded:
                loaded.remove(request.adapter)
            loaded.append(request.adapter)
        return chosen

    def shortlist(
        self, state: Turns, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """In the order of `pick`, which so comes to the same choice."""
        assert isinstance(state, PickHistory)
        best = sorted(_ranked(state, request, replicas))[:SHORTLIST]
        return [replicas[index] for _, _, index in best]

    def on_replica_gone(self, state: Turns, replica: Replica) -> None:
        assert isinstance(state, PickHistory)
        super().on_replica_gone(state, replica)
        state.adapters.pop(replica.id, None)


def _ranked(
    state: PickHistory, request: Request, replicas: Sequence[Replica]
) -> list[tuple[int, int, int]]:
    """For each replica: its work, its last turn and its index."""
    size, adapter, turns = BASE_TOKENS + request.input_tokens, request.adapter, state.last_by_name
    ranked = []
    for index, replica in enumerate(replicas):
        tokens = size - replica.cached_tokens(request)
        if adapter and adapter not in state.adapters[replica.id]:
            tokens += ADAPTER_TOKENS
        prefill = replica.prefill_tokens + replica.unseen_tokens + OWN_WEIGHT * tokens
        ranked.append((prefill * (replica.sequences + 1), turns.get(replica.name, -1), index))
    return ranked
