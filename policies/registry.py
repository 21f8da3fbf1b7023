"""Turns a `pluginRef` into a policy: a built-in name, an entry point's name, or `module:Class`."""

import inspect
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from pydantic import Field, ValidationInfo, field_serializer, field_validator

from policies.fairness.global_strict import GlobalStrict
from policies.fairness.round_robin import RoundRobin
from policies.fairness.virtual_token_count import VirtualTokenCount
from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.ordering.earliest_deadline_first import EarliestDeadlineFirst
from policies.ordering.fcfs import FirstComeFirstServed
from policies.picking.fewest_in_flight import FewestInFlight
from policies.picking.least_work import LeastWork
from policies.picking.round_robin import RoundRobinPicker
from policies.saturation.concurrency_limit import ConcurrencyLimit
from policies.saturation.none import NoGate
from policies.saturation.static_threshold import StaticThreshold
from policies.saturation.token_budget import TokenBudget
from policies.scaling.offered_work import OfferedWork
from policies.scaling.target_metric import TargetMetric
from policies.settings import Settings, suggest

Plugin = TypeVar("Plugin", bound=Settings)


@dataclass(frozen=True)
class Family:
    base: type[Settings]
    entry_point_group: str
    built_in: dict[str, type[Settings]]

    def find(self, ref: str) -> type[Settings]:
        if ref in self.built_in:
            return self.built_in[ref]
        installed = {
            point.name: point.value for point in entry_points(group=self.entry_point_group)
        }
        if ":" not in (path := installed.get(ref, ref)):
            raise ValueError(
                f"unknown plugin {ref!r}; {suggest(ref, [*self.built_in, *installed])}"
            )
        try:
            found = pkgutil.resolve_name(path)
        except Exception as error:  # a user's module can raise anything as it loads
            raise ValueError(f"cannot load {ref!r}: {type(error).__name__}: {error}") from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise ValueError(f"{ref!r} is not a subclass of {self.base.__name__}")
        if inspect.isabstract(found):
            raise ValueError(f"{ref!r} does not define {', '.join(found.__abstractmethods__)}")
        return found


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
    def _exists(cls, ref: str) -> str:
        cls.family.find(ref)
        return ref

    @field_validator("parameters")
    @classmethod
    def _accepted(cls, parameters: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if ref := info.data.get("plugin_ref"):
            cls.family.find(ref).model_validate(parameters)
        return parameters

    @field_serializer("parameters")
    def _with_defaults(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return self.policy.model_dump(mode="json", exclude_none=True)

    @cached_property
    def policy(self) -> Plugin:
        return cast(Plugin, self.family.find(self.plugin_ref).model_validate(self.parameters))


class FairnessRef(PolicyRef[FairnessPolicy]):
    family = Family(
        FairnessPolicy,
        "sluice.fairness",
        {
            "virtual-token-count": VirtualTokenCount,
            "round-robin": RoundRobin,
            "global-strict": GlobalStrict,
        },
    )


class OrderingRef(PolicyRef[OrderingPolicy]):
    family = Family(
        OrderingPolicy,
        "sluice.ordering",
        {"earliest-deadline-first": EarliestDeadlineFirst, "fcfs": FirstComeFirstServed},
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
    )


class ScalingRef(PolicyRef[ScalingPolicy]):
    family = Family(
        ScalingPolicy,
        "sluice.scaling",
        {"offered-work": OfferedWork, "target-metric": TargetMetric},
    )
