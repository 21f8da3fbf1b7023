"""Turns a `pluginRef` into a policy: a built-in name, an entry point's name, or `module:Class`."""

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

Plugin = TypeVar("Plugin", bound=Settings)

# The validation context for a config that was checked when it came in. A policy or plugin in it may
# have been uninstalled since, and that must not stop the fleet.
ALREADY_CHECKED = {"already_checked": True}


@dataclass(frozen=True)
class Family:
    base: type[Settings]
    entry_point_group: str
    built_in: dict[str, type[Settings]]
    stand_in: type[Settings] = Settings  # decides where a user's policy has failed to

    def find(self, ref: str) -> type[Settings]:
        if ref in self.built_in:
            return self.built_in[ref]
        points = () if ":" in ref else entry_points(group=self.entry_point_group)
        installed = {point.name: point.value for point in points}
        if ":" not in (path := installed.get(ref, ref)):
            raise ValueError(
                f"unknown plugin {ref!r}; {suggest(ref, [*self.built_in, *installed])}"
            )
        with _loading(ref):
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
        found = self.find(ref)
        with _loading(ref, unless=ValidationError):
            return found.model_validate(settings)


@contextlib.contextmanager
def _loading(ref: str, unless: type[BaseException] = KeyboardInterrupt) -> Iterator[None]:
    """A user's module or constructor can raise anything, or exit."""
    try:
        yield
    except (KeyboardInterrupt, unless):
        raise
    except BaseException as error:
        raise ValueError(f"cannot load {ref!r}: {summarise(error)}") from error


class PolicyRef(Settings, Generic[Plugin]):
    family: ClassVar[Family]

    plugin_ref: str
    """A built-in name, an entry point's name, or `module:Class`."""
    parameters: dict[str, Any] = Field(default={}, validate_default=True)
    """The policy's own settings."""

    @classmethod
    def named(cls, ref: str) -> Self:
        return cls.model_validate({"pluginRef": ref})

    @field_validator("plugin_ref")
    @classmethod
    def _exists(cls, ref: str, info: ValidationInfo) -> str:
        if info.context != ALREADY_CHECKED:
            cls.family.find(ref)
        return ref

    @field_validator("parameters")
    @classmethod
    def _accepted(cls, parameters: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.context != ALREADY_CHECKED and (ref := info.data.get("plugin_ref")):
            policy = cls.family.build(ref, parameters)
            with _loading(ref):
                _check_constants(policy)
        return parameters

    @field_serializer("parameters")
    def _with_defaults(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters if self.load_error else _as_json(self.policy)

    def __getstate__(self) -> dict[str, Any]:
        """Each process loads the policy for itself, since a user's may not survive pickling."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return super().__getstate__() | {"__dict__": fields}

    @property
    def is_built_in(self) -> bool:
        return self.plugin_ref in self.family.built_in

    @property
    def policy(self) -> Plugin:
        """The family's stand-in, if it could be loaded when it was checked but cannot be now."""
        return self._loaded[0]

    @property
    def load_error(self) -> ValueError | None:
        return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[Plugin, ValueError | None]:
        try:
            return self.family.build(self.plugin_ref, self.parameters), None
        except ValueError as error:
            return cast(Plugin, self.family.stand_in()), error


def _as_json(policy: Settings) -> dict[str, Any]:
    return policy.model_dump(mode="json", exclude_none=True)


def _check_constants(policy: Settings) -> None:
    """A policy is frozen, so these need no guard if they are right once."""
    _as_json(policy)
    if isinstance(policy, SaturationController) and not 0 < policy.metrics_interval < math.inf:
        raise ValueError("metrics_interval must be a number above 0")


class FairnessRef(PolicyRef[FairnessPolicy]):
    family = Family(
        FairnessPolicy,
        "sluice.fairness",
        {
            "virtual-token-count": VirtualTokenCount,
            "round-robin": RoundRobin,
            "global-strict": GlobalStrict,
        },
        VirtualTokenCount,
    )


class OrderingRef(PolicyRef[OrderingPolicy]):
    family = Family(
        OrderingPolicy,
        "sluice.ordering",
        {"earliest-deadline-first": EarliestDeadlineFirst, "fcfs": FirstComeFirstServed},
        EarliestDeadlineFirst,
    )


class SaturationRef(PolicyRef[SaturationController]):
    family = Family(
        SaturationController,
        "sluice.saturation",
        {
            "token-budget": TokenBudget,
            "concurrency-limit": ConcurrencyLimit,
            "static-threshold": StaticThreshold,
            "none": NoGate,
        },
        ConcurrencyLimit,  # a hard limit, even for an engine with no metrics
    )


class PickerRef(PolicyRef[ReplicaPicker]):
    family = Family(
        ReplicaPicker,
        "sluice.pickers",
        {
            "least-work": LeastWork,
            "fewest-in-flight": FewestInFlight,
            "round-robin": RoundRobinPicker,
        },
        LeastWork,
    )


class ScalingRef(PolicyRef[ScalingPolicy]):
    family = Family(
        ScalingPolicy,
        "sluice.scaling",
        {"offered-work": OfferedWork, "target-metric": TargetMetric},
        OfferedWork,
    )
