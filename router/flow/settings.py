"""The `flowControl` section, and how a band's settings follow from it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from policies import FairnessPolicy, OrderingPolicy
from policies.registry import FairnessRef, OrderingRef, PickerRef, SaturationRef
from policies.settings import Positive, Problem, Settings, Written, entries, repeats
from policies.units import Limit, TimeLimit
from router.flow.limits.settings import TokenWeights

Priority = Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)]
Share = Annotated[Positive, Field(le=1)]


@dataclass(frozen=True, slots=True)
class Bound:
    requests: float
    bytes: float

    def holds(self, size: Mapping[Any, int]) -> bool:
        return size["requests"] <= self.requests and size["bytes"] <= self.bytes


@dataclass(frozen=True, slots=True)
class BandRules:
    fairness: FairnessPolicy
    ordering: OrderingPolicy
    bound: Bound
    flow_bound: Bound
    ttl: float
    ceiling: float | None
    min_share: float


class PriorityBand(Settings):
    """What is left unset follows `flowControl`."""

    priority: Priority
    fairness_policy: FairnessRef | None = None
    ordering_policy: OrderingRef | None = None
    max_requests: Limit = math.inf
    max_bytes: Limit = math.inf
    max_requests_per_flow: Limit | None = None
    max_bytes_per_flow: Limit | None = None
    default_request_ttl: TimeLimit | None = Field(default=None, alias="defaultRequestTTL")
    ceiling: Share | None = None  # of a replica's saturation; unset, it follows `headroom`
    min_share: Share | None = None  # of the tokens served while it has requests waiting


class FlowControl(Settings):
    saturation_controller: SaturationRef = SaturationRef.named("token-budget")
    fairness_policy: FairnessRef = FairnessRef.named("virtual-token-count")
    ordering_policy: OrderingRef = OrderingRef.named("earliest-deadline-first")
    replica_picker: PickerRef = PickerRef.named("least-work")
    # The two shared bounds cap the router's memory. A flood that reaches them only displaces
    # itself, so a flow needs no bound of its own.
    max_requests: Limit = 10_000
    max_bytes: Limit = 2**30
    max_requests_per_flow: Limit = math.inf
    max_bytes_per_flow: Limit = math.inf
    default_request_ttl: TimeLimit = Field(default=60.0, alias="defaultRequestTTL")
    headroom: bool = True
    preemption: bool = True
    max_pause: TimeLimit = 600.0
    unlisted_bands: Literal["default", "floor", "ceiling"] = "default"
    priority_bands: list[PriorityBand] = []

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        yield from repeats(written, "priorityBands", "priority")
        shares = [band.get("minShare") for _, band in entries(written, "priorityBands")]
        if math.fsum(share for share in shares if isinstance(share, int | float)) > 1:
            yield ("priorityBands",), "the minShare values add up to more than 1"

    def overridden_by(self, other: Self) -> Self:
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})

    def rules_for(self, priority: int) -> BandRules:
        band = self._nearest_listed(priority) or PriorityBand(priority=priority)
        return BandRules(
            fairness=(band.fairness_policy or self.fairness_policy).policy,
            ordering=(band.ordering_policy or self.ordering_policy).policy,
            bound=Bound(band.max_requests, band.max_bytes),
            flow_bound=Bound(
                band.max_requests_per_flow or self.max_requests_per_flow,
                band.max_bytes_per_flow or self.max_bytes_per_flow,
            ),
            ttl=band.default_request_ttl or self.default_request_ttl,
            ceiling=band.ceiling,
            min_share=band.min_share or 0.0,
        )

    def _nearest_listed(self, priority: int) -> PriorityBand | None:
        low = -math.inf if self.unlisted_bands == "floor" else priority
        high = math.inf if self.unlisted_bands == "ceiling" else priority
        within = [band for band in self.priority_bands if low <= band.priority <= high]
        return min(within, key=lambda band: abs(band.priority - priority), default=None)


@dataclass(frozen=True, slots=True)
class PoolSettings:
    flow_control: FlowControl
    priorities: frozenset[int] = frozenset()  # those that the model's objectives name
    token_weights: TokenWeights = field(default_factory=TokenWeights)
