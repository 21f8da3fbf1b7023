"""The `flowControl` section, and how a band's settings follow from it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from policies import FairnessPolicy, OrderingPolicy
from policies.faults import Faults
from policies.guards import guarded
from policies.registry import FairnessRef, OrderingRef, PickerRef, SaturationRef
from policies.settings import (
    Limit,
    Positive,
    Problem,
    Settings,
    TimeLimit,
    Written,
    entries,
    repeats,
)

# MERGED settings:
# MERGED A tenant's `limits`, and a model's `tokenWeights`.


MOST = 10**15  # below this, sums of tokens are exact


def _countable(limit: float) -> float:
    if MOST < limit < math.inf:
        raise ValueError("should be at most 1P; for no limit, write none")
    return limit


Amount = Annotated[Limit, AfterValidator(_countable)]
Weight = Annotated[float, Field(strict=True, ge=0, le=10**6, allow_inf_nan=False)]


class Limits(Settings):
    concurrency: Amount = math.inf
    """Requests running at once. The excess waits."""
    requests_per_minute: Amount = math.inf
    """The excess gets 429."""
    tokens_per_minute: Amount = math.inf
    """The excess gets 429."""
    tokens_per_day: Amount = math.inf
    """A budget for each UTC day."""
    tokens_per_month: Amount = math.inf
    """A budget for each UTC month."""

    @property
    def any(self) -> bool:
        return any(getattr(self, name) < math.inf for name in Limits.model_fields)


class ObjectiveLimits(Limits):
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """The objective's."""


class TenantLimits(Limits):
    """A request must be within its tenant's limits, and within those of its objective here."""

    objectives: list[ObjectiveLimits] = []
    """Further limits, each on the requests of one objective."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        return repeats(written, "objectives")


class TokenWeights(Settings):
    """What one of a model's tokens counts for against a limit."""

    input: Weight = 1.0
    """For a token of the prompt."""
    output: Weight = 1.0
    """For a token of the answer."""

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        return self.input * input_tokens + self.output * output_tokens


Priority = Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)]
Share = Annotated[Positive, Field(le=1)]


@dataclass(frozen=True, slots=True)
class QueueCapacity:
    requests: float
    bytes: float

    def holds(self, size: Mapping[Any, int]) -> bool:
        return size["requests"] <= self.requests and size["bytes"] <= self.bytes


@dataclass(frozen=True, slots=True)
class BandRules:
    fairness: FairnessPolicy
    ordering: OrderingPolicy
    capacity: QueueCapacity
    flow_capacity: QueueCapacity
    ttl: float
    ceiling: float | None  # None follows the headroom
    min_share: float


class PriorityBand(Settings):
    """What is left unset follows `flowControl`."""

    priority: Priority
    """Which band this is."""
    fairness_policy: FairnessRef | None = None
    """Which tenant goes next."""
    ordering_policy: OrderingRef | None = None
    """Which of its requests."""
    max_requests: Limit = math.inf
    """Queued in this band. The overall bound applies as well."""
    max_bytes: Limit = math.inf
    """The same, in body bytes."""
    max_requests_per_flow: Limit | None = None
    """Queued by one tenant."""
    max_bytes_per_flow: Limit | None = None
    """The same, in body bytes."""
    default_request_ttl: TimeLimit | None = Field(default=None, alias="defaultRequestTTL")
    """The longest wait in the queue."""
    ceiling: Share | None = None
    """Of a replica's [saturation](admission.md#headroom-and-minshare). Unset, it follows
    `headroom`."""
    min_share: Share | None = None
    """Of the tokens served while it has requests waiting."""


class FlowControl(Settings):
    saturation_controller: SaturationRef = SaturationRef.named("token-budget")
    """When a request may go. [Flow control](flow-control.md) explains each policy."""
    fairness_policy: FairnessRef = FairnessRef.named("virtual-token-count")
    """Which tenant goes next."""
    ordering_policy: OrderingRef = OrderingRef.named("earliest-deadline-first")
    """Which of its requests."""
    replica_picker: PickerRef = PickerRef.named("least-work")
    """To which replica."""
    # The two shared bounds cap the router's memory. A flood that reaches them only displaces
    # itself, so a flow needs no bound of its own.
    max_requests: Limit = 10_000
    """Queued, over all bands."""
    max_bytes: Limit = 2**30
    """The same, in body bytes."""
    max_requests_per_flow: Limit = math.inf
    """Queued by one tenant in one band."""
    max_bytes_per_flow: Limit = math.inf
    """The same, in body bytes."""
    default_request_ttl: TimeLimit = Field(default=60.0, alias="defaultRequestTTL")
    """The longest wait in the queue."""
    headroom: bool = True
    """[Keep room](admission.md#headroom-and-minshare) for higher bands while they are in use."""
    preemption: bool = True
    """[Pause](admission.md#preemption) sheddable work for a higher band."""
    max_pause: TimeLimit = 600.0
    """The longest that one pause may last."""
    unlisted_bands: Literal["default", "floor", "ceiling"] = "default"
    """With `floor` or `ceiling`, an unlisted priority takes the settings of the nearest listed band
    below or above."""
    priority_bands: list[PriorityBand] = []
    """Where a band differs."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        yield from repeats(written, "priorityBands", "priority")
        shares = [band.get("minShare") for _, band in entries(written, "priorityBands")]
        if math.fsum(share for share in shares if isinstance(share, int | float)) > 1:
            yield ("priorityBands",), "the minShare values add up to more than 1"

    def rules_for(self, priority: int, faults: Faults | None = None) -> BandRules:
        """With `faults`, a user's policies come guarded."""
        band = self.nearest_listed(priority) or PriorityBand(priority=priority)
        fairness = band.fairness_policy or self.fairness_policy
        ordering = band.ordering_policy or self.ordering_policy
        return BandRules(
            fairness=guarded(fairness, faults) if faults else fairness.policy,
            ordering=guarded(ordering, faults) if faults else ordering.policy,
            capacity=QueueCapacity(band.max_requests, band.max_bytes),
            flow_capacity=QueueCapacity(
                band.max_requests_per_flow or self.max_requests_per_flow,
                band.max_bytes_per_flow or self.max_bytes_per_flow,
            ),
            ttl=band.default_request_ttl or self.default_request_ttl,
            ceiling=band.ceiling or (None if self.headroom else 1.0),
            min_share=band.min_share or 0.0,
        )

    def nearest_listed(self, priority: int) -> PriorityBand | None:
        low = -math.inf if self.unlisted_bands == "floor" else priority
        high = math.inf if self.unlisted_bands == "ceiling" else priority
        within = [band for band in self.priority_bands if low <= band.priority <= high]
        return min(within, key=lambda band: abs(band.priority - priority), default=None)


@dataclass(frozen=True, slots=True)
class PoolSettings:
    flow_control: FlowControl
    priorities: frozenset[int] = frozenset()  # those that the model's objectives name
    token_weights: TokenWeights = field(default_factory=TokenWeights)
