"""Loads the policy that a config names in a `pluginRef`, and lists the built-in ones.

A `pluginRef` is a built-in name, the name of an installed entry point, or `module:Class`.
"""

import contextlib
import inspect
import math
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from pydantic import Field, ValidationError, ValidationInfo, field_serializer, field_validator

from policies.fairness import GlobalStrict, RoundRobin, VirtualTokenCount
from policies.faults import summarise
from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.ordering import EarliestDeadlineFirst, FirstComeFirstServed
from policies.picking import FewestInFlight, LeastWork, RoundRobinPicker
from policies.saturation import ConcurrencyLimit, NoGate, StaticThreshold
from policies.scaling import OfferedWork, TargetMetric
from policies.settings import Settings, suggest
from policies.token_budget import TokenBudget

Policy = TypeVar("Policy", bound=Settings)

# Pass this as pydantic's validation context to read a config again without loading its policies
# and plugins. One may have been uninstalled since it was checked, which must not stop the fleet.
ALREADY_CHECKED = {"already_checked": True}


@dataclass(frozen=True)
class Family:
    """One kind of policy or plugin: its base class, and the places to look for one by name."""

    base: type[Settings]
    entry_point_group: str
    built_in: dict[str, type[Settings]]
    fallback: type[Settings] = Settings  # the built-in that decides when a user's policy fails

    def find(self, ref: str) -> type[Settings]:
        """Return the class that `ref` names. Raise ValueError if there is none that can be used."""
        if ref in self.built_in:
            return self.built_in[ref]
        points = () if ":" in ref else entry_points(group=self.entry_point_group)
        installed = {point.name: point.value for point in points}
        path = installed.get(ref, ref)
        if ":" not in path:
            hint = suggest(ref, [*self.built_in, *installed])
            raise ValueError(f"unknown plugin {ref!r}; {hint}")
        with _as_load_error(ref):
            found = pkgutil.resolve_name(path)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise ValueError(f"{ref!r} is not a subclass of {self.base.__name__}")
        if inspect.isabstract(found):
            raise ValueError(f"{ref!r} does not define {', '.join(found.__abstractmethods__)}")
        for name, _ in inspect.getmembers(self.base, inspect.isfunction):
            if inspect.iscoroutinefunction(getattr(found, name)):
                raise ValueError(f"{ref!r} has an async {name}, which would never be awaited")
        return found

    def build(self, ref: str, settings: dict[str, Any]) -> Any:
        """Return an instance of the class that `ref` names, with these settings."""
        found = self.find(ref)
        with _as_load_error(ref, unless=ValidationError):
            return found.model_validate(settings)


@contextlib.contextmanager
def _as_load_error(ref: str, unless: type[BaseException] = KeyboardInterrupt) -> Iterator[None]:
    """Turn any exception but `unless` into a ValueError that names `ref`.

    A user's module or constructor can raise anything, or even exit.
    """
    try:
        yield
    except (KeyboardInterrupt, unless):
        raise
    except BaseException as error:
        raise ValueError(f"cannot load {ref!r}: {summarise(error)}") from error


class PolicyRef(Settings, Generic[Policy]):
    """A config's choice of a policy, with its parameters. Validating it loads the policy."""

    family: ClassVar[Family]

    plugin_ref: str
    """A built-in name, an entry point's name, or `module:Class`."""
    parameters: dict[str, Any] = Field(default={}, validate_default=True)
    """The policy's own settings."""

    @classmethod
    def named(cls, ref: str) -> Self:
        """Return a reference to a policy with its default parameters."""
        return cls.model_validate({"pluginRef": ref})

    @field_validator("plugin_ref")
    @classmethod
    def _check_exists(cls, ref: str, info: ValidationInfo) -> str:
        if info.context != ALREADY_CHECKED:
            cls.family.find(ref)
        return ref

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, parameters: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        ref = info.data.get("plugin_ref")  # absent if it was invalid
        if ref and info.context != ALREADY_CHECKED:
            policy = cls.family.build(ref, parameters)
            with _as_load_error(ref):
                _check_constants(policy)
        return parameters

    @field_serializer("parameters")
    def _with_defaults(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Write the parameters out with the policy's defaults filled in."""
        return parameters if self.load_error else _as_json(self.policy)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the reference without the loaded policy, since a user's may not survive that."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return super().__getstate__() | {"__dict__": fields}

    @property
    def is_built_in(self) -> bool:
        return self.plugin_ref in self.family.built_in

    @property
    def policy(self) -> Policy:
        """The policy, or the family's fallback if the policy can no longer be loaded."""
        return self._loaded[0]

    @property
    def load_error(self) -> ValueError | None:
        """Why the policy can no longer be loaded, or None if it can."""
        return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[Policy, ValueError | None]:
        try:
            return self.family.build(self.plugin_ref, self.parameters), None
        except ValueError as error:
            return cast(Policy, self.family.fallback()), error


def _as_json(policy: Settings) -> dict[str, Any]:
    return policy.model_dump(mode="json", exclude_none=True)


def _check_constants(policy: Settings) -> None:
    """Check that a policy's settings can be written as JSON, and a gate's `metrics_interval`.

    A policy is frozen, so if these are right once they need no guard later.
    """
    _as_json(policy)
    if isinstance(policy, SaturationController) and not 0 < policy.metrics_interval < math.inf:
        raise ValueError("metrics_interval must be a number above 0")


class FairnessRef(PolicyRef[FairnessPolicy]):
    """The choice of a fairness policy, which says which tenant goes next."""

    family = Family(
        FairnessPolicy,
        "sluice.fairness",
        {
            "virtual-token-count": VirtualTokenCount,
            "round-robin": RoundRobin,
            "global-strict": GlobalStrict,
        },
        fallback=VirtualTokenCount,
    )


class OrderingRef(PolicyRef[OrderingPolicy]):
    """The choice of an ordering policy, which says which of a tenant's requests goes first."""

    family = Family(
        OrderingPolicy,
        "sluice.ordering",
        {"earliest-deadline-first": EarliestDeadlineFirst, "fcfs": FirstComeFirstServed},
        fallback=EarliestDeadlineFirst,
    )


class SaturationRef(PolicyRef[SaturationController]):
    """The choice of a gate, which says whether a replica has room for a request."""

    family = Family(
        SaturationController,
        "sluice.saturation",
        {
            "token-budget": TokenBudget,
            "concurrency-limit": ConcurrencyLimit,
            "static-threshold": StaticThreshold,
            "none": NoGate,
        },
        fallback=ConcurrencyLimit,  # it is a hard limit, even for an engine with no metrics
    )


class PickerRef(PolicyRef[ReplicaPicker]):
    """The choice of a picker, which says which of the replicas with room takes a request."""

    family = Family(
        ReplicaPicker,
        "sluice.pickers",
        {
            "least-work": LeastWork,
            "fewest-in-flight": FewestInFlight,
            "round-robin": RoundRobinPicker,
        },
        fallback=LeastWork,
    )


class ScalingRef(PolicyRef[ScalingPolicy]):
    """The choice of a scaling policy, which says how many replicas a role should have."""

    family = Family(
        ScalingPolicy,
        "sluice.scaling",
        {"offered-work": OfferedWork, "target-metric": TargetMetric},
        fallback=OfferedWork,
    )
