"""Wrappers that keep a user's policy from stopping Sluice when it raises or answers wrongly.

The flow core trusts its policies: an exception in the middle of a dispatch, or a replica that was
never offered, would corrupt its counts. So a user's policy is wrapped in a guard, which has the
same methods and never raises. For each decision, the guard

1. gives the policy copies of the core's collections, so that it cannot change them;
2. checks the answer, and records any failure in `Faults`, where operators see it;
3. on a failure, has the family's fallback, a built-in policy, make that one decision.

The fallback has a state of its own and hears every hook, so it is always ready to take over.

Two families need more. A gate can fail by never opening, so its guard overrules one that keeps
requests from idle replicas. A scaling policy's guard uses no fallback, and keeps the count as is.

A guard is no sandbox. It cannot stop a policy that blocks, or one that assigns to a view.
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

from policies.faults import Faults, UnusableAnswer
from policies.interfaces import OrderingPolicy
from policies.registry import FairnessRef, OrderingRef, PickerRef, Policy, PolicyRef, SaturationRef
from policies.views import Attempt, Flow, Load, Replica, Request, paired

MAX_AMOUNT = 1e9  # a saturation or a count of replicas above this is a mistake
# The seconds for which a gate may keep a request from replicas that are all idle. No request is
# running whose end could open it.
STUCK_GATE_SECONDS = 10.0
# For this long, a reading can show that other clients are using an engine, so that it is not idle.
FRESH_SECONDS = 5.0

Answer = TypeVar("Answer")


def guarded(ref: PolicyRef[Policy], faults: Faults) -> Policy:
    """Return the policy that `ref` names, in a guard if it is a user's.

    A built-in policy is returned as it is, and so pays nothing for the checks.
    """
    if ref.is_built_in:
        return ref.policy
    return cast(Policy, _GUARDS[type(ref)](ref, faults))


@dataclass(slots=True)
class GuardState:
    """A guard's state, which holds the states of the user's policy and of the fallback."""

    policy: Any
    fallback: Any
    # The step that failed, and its error, if the policy's state could not be made.
    setup_failure: tuple[str, BaseException] | None = None
    hook_failed: bool = False  # if so, the policy's state may have missed an event


class PolicyGuard:
    """The base of every family's guard: calls the user's policy, and records its failures."""

    def __init__(self, ref: PolicyRef[Any], faults: Faults) -> None:
        self._ref = ref
        self._faults = faults
        self._policy = ref.policy
        self._fallback: Any = ref.family.fallback()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PolicyGuard) and self._identity == other._identity

    @property
    def _identity(self) -> object:
        """What makes two guards equal. It leaves out the policy, whose `__eq__` is user code."""
        return self._ref.plugin_ref, self._ref.parameters, self._ref.load_error is None

    def new_state(self) -> GuardState:
        state = GuardState(policy=None, fallback=self._fallback.new_state())
        if error := self._ref.load_error:
            state.setup_failure = "load", error
            return state
        try:
            state.policy = self._policy.new_state()
        except BaseException as error:
            self._record_failure("new_state", error)
            state.setup_failure = "new_state", error
        return state

    def _ask(
        self, method: str, check: Callable[[Any], Answer], state: GuardState, *arguments: Any
    ) -> Answer | None:
        """Call a method of the policy, and return its answer after `check`, or None on failure."""
        if state.setup_failure:
            self._record_failure(*state.setup_failure)
            return None
        try:
            return check(getattr(self._policy, method)(state.policy, *arguments))
        except BaseException as error:
            self._record_failure(method, error)
            return None

    def _notify(self, hook: str, state: GuardState, *arguments: Any) -> None:
        """Call an `on_` hook of both the fallback and the policy."""
        getattr(self._fallback, hook)(state.fallback, *arguments)
        if not state.setup_failure:
            try:
                getattr(self._policy, hook)(state.policy, *arguments)
            except BaseException as error:
                self._record_failure(hook, error)
                state.hook_failed = True

    def _record_failure(self, method: str, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):  # the one exception that is not the policy's doing
            raise error
        self._faults.note(self._ref.plugin_ref, method, error)


class GuardedFairness(PolicyGuard):
    """The guard of a `FairnessPolicy`."""

    def select_queue(self, state: GuardState, flows: Mapping[str, Flow]) -> Flow:
        check = partial(_check_flow, flows)
        chosen = self._ask("select_queue", check, state, MappingProxyType(flows))
        return chosen or self._fallback.select_queue(state.fallback, flows)

    def share(self, state: GuardState, flow: Flow) -> float:
        share = self._ask("share", _check_amount, state, flow)
        return flow.weight if share is None else share

    def on_enqueued(self, state: GuardState, flow: Flow, request: Request) -> None:
        self._notify("on_enqueued", state, flow, request)

    def on_dequeued(self, state: GuardState, flow: Flow, request: Request) -> None:
        self._notify("on_dequeued", state, flow, request)

    def on_dispatched(self, state: GuardState, flow: Flow, request: Request) -> None:
        self._notify("on_dispatched", state, flow, request)

    def on_tokens(
        self, state: GuardState, flow: Flow, input_tokens: int, output_tokens: int
    ) -> None:
        self._notify("on_tokens", state, flow, input_tokens, output_tokens)

    def on_finished(self, state: GuardState, flow: Flow, request: Request) -> None:
        self._notify("on_finished", state, flow, request)


_FAILED_KEY = object()  # takes the place of a key when the policy's `sort_key` has raised


@functools.total_ordering
@dataclass(eq=False, slots=True)
class GuardedKey:
    """A request's sort key under a user's ordering policy.

    Keys are compared inside heaps, long after they are made, so each one carries its guard.
    """

    guard: "GuardedOrdering"
    request: Request
    policy_key: Any  # None if the policy defines only `compare`

    def __lt__(self, other: "GuardedKey") -> bool:
        if order := self.guard.compare_keys(self, other):
            return order < 0
        return (self.request.arrival, self.request.id) < (other.request.arrival, other.request.id)


class GuardedOrdering(PolicyGuard):
    """The guard of an `OrderingPolicy`."""

    @functools.cached_property
    def _has_sort_key(self) -> bool:
        return type(self._policy).sort_key is not OrderingPolicy.sort_key

    def sort_key(self, request: Request) -> GuardedKey:
        if error := self._ref.load_error:
            self._record_failure("load", error)
        try:
            key = self._policy.sort_key(request) if self._has_sort_key else None
        except BaseException as error:
            self._record_failure("sort_key", error)
            key = _FAILED_KEY
        return GuardedKey(self, request, key)

    def compare_keys(self, a: GuardedKey, b: GuardedKey) -> int:
        """Return -1 if `a` goes first, 1 if `b` does, or else 0."""
        if a.policy_key is not _FAILED_KEY and b.policy_key is not _FAILED_KEY:
            try:
                if self._has_sort_key:
                    return _check_order(a.policy_key, b.policy_key)
                return self._compare_both_ways(a.request, b.request)
            except BaseException as error:
                self._record_failure("sort_key" if self._has_sort_key else "compare", error)
        return int(self._fallback.compare(a.request, b.request))

    def _compare_both_ways(self, a: Request, b: Request) -> int:
        """Return the sign of the policy's `compare`, which must flip when `a` and `b` swap."""
        forward = _check_number(self._policy.compare(a, b))
        backward = _check_number(self._policy.compare(b, a))
        if _sign(forward) != -_sign(backward):
            raise UnusableAnswer(f"gave {forward:g} for (a, b) and {backward:g} for (b, a)")
        return _sign(forward)


class _GuardedPoolPolicy(PolicyGuard):
    """The hooks that the guards of a gate and of a picker share."""

    def on_dispatched(self, state: GuardState, attempt: Attempt) -> None:
        self._notify("on_dispatched", state, attempt)

    def on_tokens(self, state: GuardState, attempt: Attempt, now: float) -> None:
        self._notify("on_tokens", state, attempt, now)

    def on_finished(self, state: GuardState, attempt: Attempt, now: float) -> None:
        self._notify("on_finished", state, attempt, now)

    def on_reading(self, state: GuardState, replica: Replica) -> None:
        self._notify("on_reading", state, replica)

    def on_replica_gone(self, state: GuardState, replica: Replica) -> None:
        self._notify("on_replica_gone", state, replica)


class GuardedPicker(_GuardedPoolPolicy):
    """The guard of a `ReplicaPicker`."""

    def pick(self, state: GuardState, request: Request, replicas: Sequence[Replica]) -> Replica:
        check = partial(_check_replica, replicas)
        chosen = self._ask("pick", check, state, request, list(replicas))
        return chosen or self._fallback.pick(state.fallback, request, replicas)

    def shortlist(
        self, state: GuardState, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        check = partial(_check_replicas, replicas)
        return self._ask("shortlist", check, state, request, list(replicas)) or replicas


@dataclass(slots=True)
class GateGuardState(GuardState):
    """The state of a gate's guard, which also tracks whether the gate is stuck shut."""

    shut_since: float = math.inf  # since when it has let nothing in, though every replica was idle
    stuck: bool = False  # that has lasted too long, and it has let nothing in since


class GuardedGate(_GuardedPoolPolicy):
    """The guard of a `SaturationController`, which also overrules a gate that never opens."""

    @property
    def admits_by_session(self) -> bool:
        return type(self._policy).admits_by_session is True

    def new_state(self) -> GateGuardState:
        state = super().new_state()
        return GateGuardState(state.policy, state.fallback, state.setup_failure)

    def should_dispatch(
        self, state: GateGuardState, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        check = partial(_check_replicas, replicas)
        permitted = self._ask("should_dispatch", check, state, request, list(replicas), now)
        # A question about one stage alone starts no request, so says nothing about being stuck.
        if paired(replicas):
            if permitted is not None and not paired(permitted):
                return self._overrule_if_stuck(state, replicas, now)
            state.shut_since = math.inf
            state.stuck = False
        if permitted is None:
            return list(self._fallback.should_dispatch(state.fallback, request, replicas, now))
        if permitted and state.hook_failed:
            # A gate that has missed an event may count too little, so the fallback must agree.
            return list(self._fallback.should_dispatch(state.fallback, request, permitted, now))
        return permitted

    def recheck_after(
        self, state: GateGuardState, replicas: Sequence[Replica], now: float
    ) -> float:
        """Return the gate's own delay, or the time until it counts as stuck if that is sooner."""
        check = partial(_check_number, least=0)
        delay = self._ask("recheck_after", check, state, list(replicas), now)
        if delay is None:
            delay = math.inf
        until_stuck = state.shut_since + STUCK_GATE_SECONDS - now
        return min(delay, until_stuck) if until_stuck > 0 else delay

    def saturation(self, state: GuardState, replica: Replica, now: float) -> float:
        saturation = self._ask("saturation", _check_amount, state, replica, now)
        if saturation is None:
            return float(self._fallback.saturation(state.fallback, replica, now))
        return saturation

    def pressures(
        self, state: GuardState, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        check = partial(_check_dict, check_value=_check_amount)
        pressures = self._ask("pressures", check, state, replica, waiting, now)
        if pressures is None:
            return dict(self._fallback.pressures(state.fallback, replica, waiting, now))
        return pressures

    def _overrule_if_stuck(
        self, state: GateGuardState, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        """Return the replicas to use though the gate let nothing in: none, unless it is stuck.

        A stuck gate is overruled for idle replicas only, so each runs one request at a time.
        """
        idle = [replica for replica in replicas if _is_idle(replica, now)]
        if not state.stuck:
            all_idle = len(idle) == len(replicas)
            state.shut_since = min(state.shut_since, now) if all_idle else math.inf
            state.stuck = now >= state.shut_since + STUCK_GATE_SECONDS
        if not (state.stuck and paired(idle)):
            return []
        error = UnusableAnswer(
            f"has let nothing in for {STUCK_GATE_SECONDS:g} s, though the replicas were idle"
        )
        self._record_failure("should_dispatch", error)
        return idle


def _is_idle(replica: Replica, now: float) -> bool:
    """Return whether a replica has no work, from Sluice or from any other client."""
    reading = replica.reading
    if reading and (reading.waiting or reading.kv_usage) and now - reading.at < FRESH_SECONDS:
        return False
    # Look at the attempts themselves, since the totals leave some out while preemption is planned.
    return not any(True for _ in replica.attempts)


class GuardedScaling(PolicyGuard):
    """The guard of a `ScalingPolicy`.

    If the policy fails, the count of replicas stays, since another policy's guess could cost GPUs.
    """

    def desired(self, state: GuardState, load: Load, now: float) -> float:
        count = self._ask("desired", _check_amount, state, load, now)
        return load.current if count is None else count

    def reserve(self, state: GuardState, load: Load, now: float) -> float:
        if state.setup_failure:  # `desired` has reported it
            return 0.0
        return self._ask("reserve", _check_amount, state, load, now) or 0.0

    def figures(self, state: GuardState) -> dict[str, float]:
        """Return the policy's finite figures. They are saved as JSON, which has no nan or inf."""
        figures = self._ask("figures", partial(_check_dict, check_value=_check_figure), state) or {}
        return {name: value for name, value in figures.items() if math.isfinite(value)}


_GUARDS: dict[type[PolicyRef[Any]], type[PolicyGuard]] = {
    FairnessRef: GuardedFairness,
    OrderingRef: GuardedOrdering,
    SaturationRef: GuardedGate,
    PickerRef: GuardedPicker,
}


# Each check below returns a policy's answer in a safe form, or raises `UnusableAnswer`.


def _check_flow(offered: Mapping[str, Flow], answer: Any) -> Flow:
    flow = offered.get(getattr(answer, "tenant", ""))
    if flow and flow is answer:
        return flow
    raise _unexpected(answer, "one of the flows that it was offered")


def _check_replica(offered: Sequence[Replica], answer: object) -> Replica:
    for replica in offered:
        if replica is answer:
            return replica
    raise _unexpected(answer, "one of the replicas that it was offered")


def _check_replicas(offered: Sequence[Replica], answer: Any) -> list[Replica]:
    """Accept a list or tuple of offered replicas, and drop any repeats."""
    if isinstance(answer, list | tuple):
        chosen = {id(replica): replica for replica in answer}
        if chosen.keys() <= set(map(id, offered)):
            return list(chosen.values())
    raise _unexpected(answer, "a list of replicas that it was offered")


def _check_order(a: Any, b: Any) -> int:
    """Accept two sort keys that have an order, and return it as -1, 0 or 1."""
    after, before = bool(a > b), bool(a < b)
    if after != before:
        return 1 if after else -1
    if a == b:
        return 0
    raise _unexpected((a, b), "a pair of keys that can be put in order")


def _check_number(answer: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Accept a real number in a range. That includes numpy's numbers, but not a bool or nan."""
    if not isinstance(answer, numbers.Real) or isinstance(answer, bool):
        raise _unexpected(answer, "a number")
    value = float(answer)
    if not least <= value <= most:
        raise _unexpected(answer, f"a number from {least:g} to {most:g}")
    return value


def _check_amount(answer: Any) -> float:
    return _check_number(answer, 0, MAX_AMOUNT)


def _check_figure(answer: Any) -> float:
    """Accept any real number, even nan."""
    if isinstance(answer, numbers.Real):
        return float(answer)
    raise _unexpected(answer, "a number")


def _check_dict(answer: Any, check_value: Callable[[Any], float]) -> dict[str, float]:
    """Accept a mapping from printable names to values that pass `check_value`."""
    if isinstance(answer, Mapping) and all(isinstance(k, str) and k.isprintable() for k in answer):
        return {str(name): check_value(value) for name, value in answer.items()}
    raise _unexpected(answer, "a dict of numbers by name")


def _unexpected(answer: object, expected: str) -> UnusableAnswer:
    return UnusableAnswer(f"gave {reprlib.repr(answer)}, which is not {expected}")


def _sign(value: float) -> int:
    if value == 0:
        return 0
    return 1 if value > 0 else -1
