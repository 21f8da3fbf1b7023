"""What the guards of all families share."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from policies.faults import Faults, Nonsense
from policies.registry import PolicyRef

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
