"""Prefix-aware picking, after LMetric (Zhang et al., OSDI 2026).

The least of (prefill that is queued, plus this prompt less what is cached) x (batch size + 1) wins.
The two constants that follow are departures from the paper.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from policies.picking.round_robin import RoundRobinPicker, Turns
from policies.views import Replica, Request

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
class History(Turns):
    adapters: defaultdict[str, deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=LOADED_ADAPTERS))
    )


class LeastWork(RoundRobinPicker):
    """Equals take turns, so that unrelated requests sent one at a time reach every replica."""

    def new_state(self) -> History:
        return History()

    def pick(self, state: Turns, request: Request, replicas: Sequence[Replica]) -> Replica:
        assert isinstance(state, History)
        if len(replicas) > 1:
            scores = [_work(state, request, replica) for replica in replicas]
            least = min(scores)
            replicas = [r for r, score in zip(replicas, scores, strict=True) if score == least]
        chosen = super().pick(state, request, replicas)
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
        assert isinstance(state, History)
        turn = state.last_by_name.get
        return sorted(replicas, key=lambda r: (_work(state, request, r), turn(r.name, -1)))[
            :SHORTLIST
        ]

    def on_replica_gone(self, state: Turns, replica: Replica) -> None:
        assert isinstance(state, History)
        super().on_replica_gone(state, replica)
        state.adapters.pop(replica.id, None)


def _work(state: History, request: Request, replica: Replica) -> int:
    tokens = BASE_TOKENS + request.input_tokens - replica.cached_tokens(request)
    if request.adapter and request.adapter not in state.adapters[replica.id]:
        tokens += ADAPTER_TOKENS
    return (replica.prefill_tokens + replica.unseen_tokens + OWN_WEIGHT * tokens) * (
        replica.sequences + 1
    )
