import itertools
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
