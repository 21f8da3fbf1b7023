"""The config that the flow core reads: `flowControl`, `limits`, `tokenWeights` and `prices`."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator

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
    parse_quantity,
    repeats,
    text_or_number,
)

MAX_AMOUNT = 10**15  # below this, sums of tokens are exact
NANOS = 10**9  # in one unit of money. Every cost is a whole number of them.
MILLION = 10**6


def _countable(limit: float) -> float:
    if MAX_AMOUNT < limit < math.inf:
        raise ValueError("should be at most 1P; for no limit, write none")
    return limit


@functools.lru_cache(maxsize=256)  # thousands of keys may have the same budget
def to_nanos(money: float) -> int:
    return round(Decimal(str(money)) * NANOS)


def format_money(nanos: float) -> str:
    """Return a cost exactly, with at least two decimals, as in 12.50 or 0.000315."""
    whole, part = divmod(int(nanos), NANOS)
    return f"{whole}.{f'{part:09}'.rstrip('0'):0<2}"


def _parse_budget(value: object) -> float:
    """Read an amount of money such as `12.50`, `10k` or `none`."""
    is_decimal = isinstance(value, float) or re.fullmatch(r"\d*\.\d+", str(value).strip())
    try:
        amount = float(str(value)) if is_decimal else parse_quantity(value)
    except ValueError:
        advice = "write one like 500, 12.50 or 10k, with no currency"
        raise ValueError(f"{value!r:.60} is not an amount of money; {advice}") from None
    if not (1 / NANOS <= amount <= NANOS or amount == math.inf):
        raise ValueError("should be above 0 and at most 1G; for no limit, write none")
    return amount


Priority = Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)]
Share = Annotated[Positive, Field(le=1)]
Amount = Annotated[Limit, AfterValidator(_countable)]
Weight = Annotated[float, Field(strict=True, ge=0, le=10**6, allow_inf_nan=False)]
Price = Weight
Money = Annotated[
    float,
    PlainValidator(_parse_budget),
    PlainSerializer(lambda amount: "none" if amount == math.inf else amount),
    text_or_number("money"),
]


@dataclass(frozen=True, slots=True)
class QueueCapacity:
    """A number of queued requests, and of the bytes in their bodies."""

    requests: float
    bytes: float

    def holds(self, size: Mapping[Any, int]) -> bool:
        return size["requests"] <= self.requests and size["bytes"] <= self.bytes


@dataclass(frozen=True, slots=True)
class BandRules:
    """The settings of one band, with whatever it left unset filled in from `flowControl`."""

    fairness: FairnessPolicy
    ordering: OrderingPolicy
    capacity: QueueCapacity
    flow_capacity: QueueCapacity
    ttl: float
    ceiling: float | None  # None follows the headroom
    min_share: float


class PriorityBand(Settings):
    """The settings of one priority band. What is left unset follows `flowControl`."""

    priority: Priority
    """The priority of the band that these settings apply to."""
    fairness_policy: FairnessRef | None = None
    """Which tenant goes next."""
    ordering_policy: OrderingRef | None = None
    """Which of a tenant's requests goes next."""
    max_requests: Limit = math.inf
    """The most requests that may be queued in this band. The model's capacity applies as well."""
    max_bytes: Limit = math.inf
    """The most bytes of request bodies that may be queued in this band."""
    max_requests_per_flow: Limit | None = None
    """The most requests that one tenant may have queued in this band."""
    max_bytes_per_flow: Limit | None = None
    """The most bytes of request bodies that one tenant may have queued in this band."""
    default_request_ttl: TimeLimit | None = Field(default=None, alias="defaultRequestTTL")
    """The longest that a request may wait in the queue, unless its objective has a `ttl`."""
    ceiling: Share | None = None
    """The [saturation](scheduling.md#headroom-and-minshare) at which a replica stops taking this
    band's requests. Unset, it follows `headroom`."""
    min_share: Share | None = None
    """The least share of the tokens served that this band gets while it has requests waiting."""


class FlowControl(Settings):
    """How a model's requests are queued, admitted and sent to replicas."""

    saturation_controller: SaturationRef = SaturationRef.named("token-budget")
    """When a request may go. [Scheduling](scheduling.md) explains each policy."""
    fairness_policy: FairnessRef = FairnessRef.named("virtual-token-count")
    """Which tenant goes next."""
    ordering_policy: OrderingRef = OrderingRef.named("earliest-deadline-first")
    """Which of a tenant's requests goes next."""
    replica_picker: PickerRef = PickerRef.named("least-work")
    """Which replica a request goes to."""
    # The two shared capacities cap the router's memory. A flood that reaches them only displaces
    # itself, so a flow needs no capacity of its own.
    max_requests: Limit = 10_000
    """The most requests that may be queued, over all bands."""
    max_bytes: Limit = 2**30
    """The most bytes of request bodies that may be queued, over all bands."""
    max_requests_per_flow: Limit = math.inf
    """The most requests that one tenant may have queued in one band."""
    max_bytes_per_flow: Limit = math.inf
    """The most bytes of request bodies that one tenant may have queued in one band."""
    default_request_ttl: TimeLimit = Field(default=60.0, alias="defaultRequestTTL")
    """The longest that a request may wait in the queue, unless its objective has a `ttl`."""
    headroom: bool = True
    """[Keep room](scheduling.md#headroom-and-minshare) for higher bands while they are in use."""
    preemption: bool = True
    """[Take room back](scheduling.md#preemption) for a higher band, or a tenant that is owed it."""
    max_pause: TimeLimit = 600.0
    """The longest that one pause may last."""
    unlisted_bands: Literal["default", "floor", "ceiling"] = "default"
    """With `floor` or `ceiling`, an unlisted priority takes the settings of the nearest listed band
    below or above."""
    priority_bands: list[PriorityBand] = []
    """The bands whose settings differ from these."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        yield from repeats(written, "priorityBands", "priority")
        shares = [band.get("minShare") for _, band in entries(written, "priorityBands")]
        if math.fsum(share for share in shares if isinstance(share, int | float)) > 1:
            yield ("priorityBands",), "the minShare values add up to more than 1"

    def rules_for(self, priority: int, faults: Faults | None = None) -> BandRules:
        """Return a band's settings. With `faults`, users' policies are guarded and report there."""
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
        """Return the entry of `priorityBands` that applies to a priority, if any does."""
        low = -math.inf if self.unlisted_bands == "floor" else priority
        high = math.inf if self.unlisted_bands == "ceiling" else priority
        within = [band for band in self.priority_bands if low <= band.priority <= high]
        return min(within, key=lambda band: abs(band.priority - priority), default=None)


class Limits(Settings):
    """Limits on the requests of a tenant, or on a part of them."""

    concurrency: Amount = math.inf
    """The most requests that may run at once. Any more wait."""
    requests_per_minute: Amount = math.inf
    """The most requests in a minute. Any more get 429."""
    tokens_per_minute: Amount = math.inf
    """The most tokens in a minute. A request that needs more gets 429."""
    tokens_per_day: Amount = math.inf
    """A budget of tokens for each UTC day."""
    tokens_per_month: Amount = math.inf
    """A budget of tokens for each UTC month."""
    cost_per_day: Money = math.inf
    """A budget of money for each UTC day, at the models' `prices`."""
    cost_per_month: Money = math.inf
    """A budget of money for each UTC month."""

    @property
    def any(self) -> bool:
        """Whether any limit is set."""
        return any(getattr(self, name) < math.inf for name in Limits.model_fields)


class ObjectiveLimits(Limits):
    """Limits on those of a tenant's requests that have one objective."""

    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """The name of the objective that these limits apply to."""


class ModelLimits(Limits):
    """Limits on those of a tenant's requests that one model serves."""

    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """The name of the model. Its adapters, and aliases that lead to it, count as well."""


class TenantLimits(Limits):
    """A request must be within its tenant's limits, and those of its objective and model here."""

    objectives: list[ObjectiveLimits] = []
    """Further limits, each on the requests of one objective."""
    models: list[ModelLimits] = []
    """Further limits, each on the requests for one model."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        yield from repeats(written, "objectives")
        yield from repeats(written, "models")


class TokenWeights(Settings):
    """What one of a model's tokens counts for against a limit."""

    input: Weight = 1.0
    """The weight of a token of the prompt."""
    output: Weight = 1.0
    """The weight of a token of the answer."""

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        return self.input * input_tokens + self.output * output_tokens


class Prices(Settings):
    """What a million of a model's tokens cost. Use one currency for all prices and budgets."""

    input: Price
    """The price of a million tokens of prompts."""
    cached_input: Price | None = None
    """The price of those that the engine had in its cache. Default: that of `input`."""
    output: Price
    """The price of a million tokens of answers."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        # A budget is shared out before anyone knows which tokens are cached.
        full, cached = written.get("input"), written.get("cachedInput")
        if isinstance(full, int | float) and isinstance(cached, int | float) and cached > full:
            yield ("cachedInput",), "should be no more than input"


Charge = tuple[int, int]  # weighted tokens, and a cost in nanos
TOKENS, COST = 0, 1  # a limit's unit, which is its place in a `Charge`


@dataclass(frozen=True, slots=True)
class Tariff:
    """What a model's tokens count for and cost. Both the limits and the bill are reckoned by it."""

    weights: TokenWeights = field(default_factory=TokenWeights)
    # In nanos for a million tokens.
    input: int = 0
    cached: int = 0
    output: int = 0

    @classmethod
    def of(cls, weights: TokenWeights, prices: Prices | None) -> Self:
        if not prices:
            return cls(weights)
        cached = prices.input if prices.cached_input is None else prices.cached_input
        return cls(weights, *map(to_nanos, (prices.input, cached, prices.output)))

    @property
    def is_free(self) -> bool:
        return not (self.input or self.output)

    @property
    def per_token(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """For each part of a `Charge`, what one input token and one output token add to it."""
        weights = self.weights
        return (weights.input, weights.output), (self.input / MILLION, self.output / MILLION)

    def charge(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> Charge:
        """Return what one request comes to. Each part is rounded once, and only here."""
        cost = self.input * input_tokens + self.output * output_tokens
        if cached_tokens:
            cost -= (self.input - self.cached) * min(cached_tokens, input_tokens)
        weighted = round(self.weights.cost(input_tokens, output_tokens))
        return weighted, (cost + MILLION // 2) // MILLION


DEFAULT_TARIFF = Tariff()


@dataclass(frozen=True, slots=True)
class PoolSettings:
    """All of one model's config that the flow core needs."""

    flow_control: FlowControl
    priorities: frozenset[int] = frozenset()  # those that the model's objectives name
    token_weights: TokenWeights = field(default_factory=TokenWeights)
    prices: Prices | None = None

    @property
    def tariff(self) -> Tariff:
        return Tariff.of(self.token_weights, self.prices)
