"""Stands between the core and a user's policy, which may raise or answer with nonsense.

A guard has its policy's methods, and never raises. It hands the policy copies of the core's
collections, checks each answer, and notes each failure. A built-in policy, the stand-in, then makes
that one decision. The stand-in hears every hook, so that it is always ready to.
"""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, cast

from policies.faults import Faults, Nonsense
from policies.interfaces import OrderingPolicy
from policies.registry import FairnessRef, OrderingRef, PickerRef, Plugin, PolicyRef, SaturationRef
from policies.views import Attempt, Flow, Load, Replica, Request, paired

# MERGED guard:
# MERGED What the guards of all families share.


Answer = TypeVar("Answer")

ABSURD = 1e9


@dataclass(slots=True)
class States:
    own: Any  # the user's policy's
    spare: Any  # the stand-in's
    missing: tuple[str, BaseException] | None = None  # what failed, so that `own` was never made
    spoiled: bool = False  # a hook has failed, so `own` may have missed an event


class PolicyGuard:
    def __init__(self, ref: PolicyRef[Any], faults: Faults) -> None:
        self._ref, self._faults = ref, faults
        self._policy = ref.policy
        self._stand_in: Any = ref.family.stand_in()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PolicyGuard) and self._terms == other._terms

    @property
    def _terms(self) -> object:
        """Not the policy itself, whose `__eq__` is the user's."""
        return self._ref.plugin_ref, self._ref.parameters, self._ref.load_error is None

    def new_state(self) -> States:
        states = States(None, self._stand_in.new_state())
        if error := self._ref.load_error:
            states.missing = "load", error
            return states
        try:
            states.own = self._policy.new_state()
        except BaseException as error:
            self._failed("new_state", error)
            states.missing = "new_state", error
        return states

    def _ask(
        self, method: str, check: Callable[[Any], Answer], states: States, *arguments: Any
    ) -> Answer | None:
        """What `check` makes of the policy's answer, or None if there is none to use."""
        if states.missing:
            self._failed(*states.missing)
            return None
        try:
            return check(getattr(self._policy, method)(states.own, *arguments))
        except BaseException as error:
            self._failed(method, error)
            return None

    def _tell(self, hook: str, states: States, *arguments: Any) -> None:
        getattr(self._stand_in, hook)(states.spare, *arguments)
        if not states.missing:
            try:
                getattr(self._policy, hook)(states.own, *arguments)
            except BaseException as error:
                self._failed(hook, error)
                states.spoiled = True

    def _failed(self, method: str, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):  # the only one that is not the policy's doing
            raise error
        self._faults.note(self._ref.plugin_ref, method, error)


def nonsense(answer: object, expected: str) -> Nonsense:
    return Nonsense(f"gave {reprlib.repr(answer)}, which is not {expected}")


def number(answer: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """numpy's numbers will do."""
    if isinstance(answer, numbers.Real) and not isinstance(answer, bool):
        if least <= (value := float(answer)) <= most:
            return value
        raise nonsense(answer, f"a number from {least:g} to {most:g}")
    raise nonsense(answer, "a number")


def amount(answer: Any) -> float:
    return number(answer, 0, ABSURD)


def by_name(answer: Any, check: Callable[[Any], float]) -> dict[str, float]:
    if isinstance(answer, Mapping) and all(isinstance(k, str) and k.isprintable() for k in answer):
        return {str(name): check(value) for name, value in answer.items()}
    raise nonsense(answer, "a dict of numbers by name")


class GuardedFairness(PolicyGuard):
    def select_queue(self, states: States, flows: Mapping[str, Flow]) -> Flow:
        def offered(answer: Any) -> Flow:
            if (flow := flows.get(getattr(answer, "tenant", ""))) and flow is answer:
                return flow
            raise nonsense(answer, "one of the flows that it was offered")

        chosen = self._ask("select_queue", offered, states, MappingProxyType(flows))
        return chosen or self._stand_in.select_queue(states.spare, flows)

    def on_enqueued(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_enqueued", states, flow, request)

    def on_dequeued(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_dequeued", states, flow, request)

    def on_dispatched(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_dispatched", states, flow, request)

    def on_tokens(self, states: States, flow: Flow, input_tokens: int, output_tokens: int) -> None:
        self._tell("on_tokens", states, flow, input_tokens, output_tokens)

    def on_finished(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_finished", states, flow, request)


# MERGED ordering:
# MERGED Keys are compared long after they are made, inside heaps, so the guard travels in each key.


_FAILED = object()


@functools.total_ordering
@dataclass(eq=False, slots=True)
class GuardedKey:
    guard: "GuardedOrdering"
    request: Request
    own: Any  # the policy's own sort key, if it has such

    def __lt__(self, other: "GuardedKey") -> bool:
        if order := self.guard.order(self, other):
            return order < 0
        return (self.request.arrival, self.request.id) < (other.request.arrival, other.request.id)


class GuardedOrdering(PolicyGuard):
    @functools.cached_property
    def _keyed(self) -> bool:
        return type(self._policy).sort_key is not OrderingPolicy.sort_key

    def sort_key(self, request: Request) -> GuardedKey:
        if error := self._ref.load_error:
            self._failed("load", error)
        try:
            return GuardedKey(
                self, request, self._policy.sort_key(request) if self._keyed else None
            )
        except BaseException as error:
            self._failed("sort_key", error)
            return GuardedKey(self, request, _FAILED)

    def order(self, a: GuardedKey, b: GuardedKey) -> int:
        if a.own is not _FAILED and b.own is not _FAILED:
            try:
                return _by_key(a.own, b.own) if self._keyed else self._compare(a.request, b.request)
            except BaseException as error:
                self._failed("sort_key" if self._keyed else "compare", error)
        return int(self._stand_in.compare(a.request, b.request))

    def _compare(self, a: Request, b: Request) -> int:
        there, back = number(self._policy.compare(a, b)), number(self._policy.compare(b, a))
        if _sign(there) != -_sign(back):
            raise Nonsense(f"gave {there:g} for (a, b) and {back:g} for (b, a)")
        return _sign(there)


def _by_key(a: Any, b: Any) -> int:
    if (order := bool(a > b) - bool(a < b)) or a == b:
        return order
    raise nonsense((a, b), "a pair of keys that can be put in order")


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


# MERGED pool:
# MERGED The guards of a gate and of a picker.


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


_GUARDS: dict[type[PolicyRef[Any]], type[PolicyGuard]] = {
    FairnessRef: GuardedFairness,
    OrderingRef: GuardedOrdering,
    SaturationRef: GuardedGate,
    PickerRef: GuardedPicker,
}


def guarded(ref: PolicyRef[Plugin], faults: Faults) -> Plugin:
    """A built-in policy comes back as it is, and so pays nothing."""
    return ref.policy if ref.is_built_in else cast(Plugin, _GUARDS[type(ref)](ref, faults))


class GuardedScaling(PolicyGuard):
    """Where the policy fails, the count stays: another policy's guess could cost GPUs."""

    def desired(self, states: States, load: Load, now: float) -> float:
        wish = self._ask("desired", amount, states, load, now)
        return load.current if wish is None else wish

    def figures(self, states: States) -> dict[str, float]:
        """They are saved as JSON, which has no place for nan or infinity."""
        figures = self._ask("figures", partial(by_name, check=_figure), states) or {}
        return {name: value for name, value in figures.items() if math.isfinite(value)}


def _figure(answer: Any) -> float:
    return float(answer) if isinstance(answer, numbers.Real) else number(answer)
