"""The guards of a gate and of a picker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from policies.faults import Nonsense
from policies.guards.guard import PolicyGuard, States, amount, by_name, nonsense, number
from policies.pairs import paired
from policies.views import Attempt, Replica, Request

# How long a gate may keep a request from replicas that are all idle. No finish can come to help.
PATIENCE = 10.0
FRESH_FOR = 5.0  # for so long, a reading can show that other clients are using an engine


class _GuardedPoolPolicy(PolicyGuard):
    def on_dispatched(self, states: States, attempt: Attempt) -> None:
        self._tell("on_dispatched", states, attempt)

    def on_tokens(self, states: States, attempt: Attempt, now: float) -> None:
        self._tell("on_tokens", states, attempt, now)

    def on_finished(self, states: States, attempt: Attempt, now: float) -> None:
        self._tell("on_finished", states, attempt, now)

    def on_reading(self, states: States, replica: Replica) -> None:
        self._tell("on_reading", states, replica)

    def on_replica_gone(self, states: States, replica: Replica) -> None:
        self._tell("on_replica_gone", states, replica)


class GuardedPicker(_GuardedPoolPolicy):
    def pick(self, states: States, request: Request, replicas: Sequence[Replica]) -> Replica:
        chosen = self._ask("pick", partial(_one_of, replicas), states, request, list(replicas))
        return chosen or self._stand_in.pick(states.spare, request, replicas)

    def shortlist(
        self, states: States, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        check = partial(_some_of, replicas)
        return self._ask("shortlist", check, states, request, list(replicas)) or replicas


@dataclass(slots=True)
class GateStates(States):
    shut_since: float = math.inf  # it has let nothing in since, with every replica idle then
    stuck: bool = False


class GuardedGate(_GuardedPoolPolicy):
    def new_state(self) -> GateStates:
        made = super().new_state()
        return GateStates(made.own, made.spare, made.missing)

    def should_dispatch(
        self, states: GateStates, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        check = partial(_some_of, replicas)
        permitted = self._ask("should_dispatch", check, states, request, list(replicas), now)
        if paired(replicas):  # or it was asked about one stage, where no answer starts a request
            if permitted is not None and not paired(permitted):
                return self._if_stuck(states, replicas, now)
            states.shut_since, states.stuck = math.inf, False
        if permitted is not None and not (permitted and states.spoiled):
            return permitted
        # With a spoiled state it may count too little, so the stand-in must agree.
        return list(
            self._stand_in.should_dispatch(states.spare, request, permitted or replicas, now)
        )

    def recheck_after(self, states: GateStates, replicas: Sequence[Replica], now: float) -> float:
        own = self._ask("recheck_after", partial(number, least=0), states, list(replicas), now)
        left = states.shut_since + PATIENCE - now
        return min(math.inf if own is None else own, left if left > 0 else math.inf)

    def saturation(self, states: States, replica: Replica, now: float) -> float:
        own = self._ask("saturation", amount, states, replica, now)
        return float(self._stand_in.saturation(states.spare, replica, now)) if own is None else own

    def pressures(
        self, states: States, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        own = self._ask("pressures", partial(by_name, check=amount), states, replica, waiting, now)
        if own is None:
            return dict(self._stand_in.pressures(states.spare, replica, waiting, now))
        return own

    def _if_stuck(
        self, states: GateStates, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        """A gate that will not open is overruled for idle replicas only: one request on each."""
        idle = [replica for replica in replicas if _is_idle(replica, now)]
        if not states.stuck:
            all_idle = len(idle) == len(replicas)
            states.shut_since = min(states.shut_since, now) if all_idle else math.inf
            states.stuck = now >= states.shut_since + PATIENCE
        if not (states.stuck and paired(idle)):
            return []
        error = Nonsense(f"has let nothing in for {PATIENCE:g} s, though the replicas were idle")
        self._failed("should_dispatch", error)
        return idle


def _is_idle(replica: Replica, now: float) -> bool:
    reading = replica.reading
    if reading and now - reading.at < FRESH_FOR and (reading.waiting or reading.kv_usage):
        return False
    return not any(True for _ in replica.attempts)  # its totals may leave some out


def _one_of(offered: Sequence[Replica], answer: object) -> Replica:
    for replica in offered:
        if replica is answer:
            return replica
    raise nonsense(answer, "one of the replicas that it was offered")


def _some_of(offered: Sequence[Replica], answer: Any) -> list[Replica]:
    if isinstance(answer, list | tuple):
        chosen = {id(each): each for each in answer}
        if chosen.keys() <= set(map(id, offered)):
            return list(chosen.values())
    raise nonsense(answer, "a list of replicas that it was offered")
