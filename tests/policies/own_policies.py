"""Policies as a user would write them, one of each family."""

from policies import FairnessPolicy, OrderingPolicy, ReplicaPicker, SaturationController


class Alphabetical(FairnessPolicy):
    def select_queue(self, state, flows):
        return flows[min(flows)]


class ShortestFirst(OrderingPolicy):
    def compare(self, a, b):
        return a.input_tokens - b.input_tokens


class TokenCap(SaturationController):
    max_tokens: int = 100

    def should_dispatch(self, state, request, replicas, now):
        room = self.max_tokens - request.input_tokens
        return [replica for replica in replicas if not replica.tokens or replica.tokens <= room]


class LastByName(ReplicaPicker):
    def pick(self, state, request, replicas):
        return max(replicas, key=lambda replica: replica.name)
