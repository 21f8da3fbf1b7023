"""The router's part of the config."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from policies.settings import (
    Count,
    Limit,
    Positive,
    Problem,
    Settings,
    TimeLimit,
    Written,
    entries,
    text_or_number,
)
from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.config.keys import KeyHash
from router.flow.config import FlowControl, PoolSettings, Priority, TenantLimits, TokenWeights

# MERGED settings:
# MERGED The config's `usage`.


class Retention(Settings):
    """How long a request keeps its own row. It stays in its day's totals for good."""

    keep_days: Limit = 31
    """Whole UTC days."""
    max_rows: Limit = 2_000_000
    """Past this, the oldest go sooner."""


MAX_NAME_LENGTH = 128


def check_name(name: str, longest: float = MAX_NAME_LENGTH) -> str:
    """Gives it with its accents composed, so that names that look the same are the same."""
    if not (0 < len(name) <= longest and name.isprintable() and name == name.strip()):
        raise ValueError(
            f"should be 1 to {longest} printable characters, with no space at either end"
        )
    return unicodedata.normalize("NFC", name)


def _already_composed(name: str) -> str:
    if check_name(name) != name:  # the rules between keys compare names as they are written
        raise ValueError("has an accent saved apart from its letter (not NFC); type it again")
    return name


Name = Annotated[
    str,
    AfterValidator(_already_composed),
    Field(coerce_numbers_to_str=True),
    text_or_number("text"),
]


class Objective(Settings):
    name: Name
    """What a request names."""
    priority: Priority = 0
    """An int32. Higher goes first, and below 0 is sheddable."""
    ttft: TimeLimit | None = None
    """The target for the first token."""
    ttl: TimeLimit | None = None
    """The longest wait in the queue, in place of the band's."""
    on_miss: Literal["serve", "shed"] = "serve"
    """With `serve` the target only orders; `shed` [refuses what would miss
    it](admission.md#early-shedding)."""


class Tenant(Settings):
    name: Name
    """As in the header, the metrics and the ledger."""
    weight: Positive = 1.0
    """Its share under `virtual-token-count`."""
    keys: list[KeyHash] = []
    """Hashes from `sluice key`. One key under two tenants is an error."""
    objectives: list[Name] | None = None
    """[What it may ask for](keys.md#objectives). The first is its default."""
    models: list[Name] | None = None
    """Names that it may send as `model`. Default: all."""
    limits: TenantLimits | None = None
    """Over all models and gateways; see [limits](limits.md)."""


class AliasTarget(Settings):
    model: Name
    """A model or an adapter."""
    weight: Count = 100
    """Relative to the others'."""


class Alias(Settings):
    name: Name
    """What clients send as `model`."""
    targets: Annotated[list[AliasTarget], Field(min_length=1)]
    """Each request draws one by weight."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        weights = [target.get("weight") for _, target in entries(written, "targets")]
        if weights and all(weight == 0 for weight in weights):
            yield ("targets",), "needs at least one weight above 0"


class Monitoring(Settings):
    """What is reported besides Sluice's own [metrics](metrics.md)."""

    epp_metrics: Literal["none", "llm_d_epp", "inference_extension"] = "none"
    """Also serves [EPP's flow-control metrics](metrics.md#epps-names), with this prefix."""
    request_log: bool = False
    """Prints [a line of JSON](explain.md#the-request-log) for each request that ends."""


@dataclass(frozen=True)
class RoutedModel:
    """A model with the top-level settings merged in."""

    flow_control: FlowControl
    objectives: dict[str, Objective]
    adapters: tuple[str, ...]
    stall_timeout: float
    token_weights: TokenWeights = field(default_factory=TokenWeights)
    # The keys of `flowControl`, and the objectives, that it does not take from the top level.
    own_keys: frozenset[str] = frozenset()
    own_objectives: frozenset[str] = frozenset()

    @property
    def pool_settings(self) -> PoolSettings:
        priorities = frozenset(objective.priority for objective in self.objectives.values())
        return PoolSettings(self.flow_control, priorities, self.token_weights)


@dataclass(frozen=True)
class Access:
    # Each key's tenant, by its hash. Only None lets a caller in without one.
    owners: dict[str, str] | None = field(default=None, repr=False)
    objectives: dict[str, list[str]] = field(default_factory=dict)  # of tenants that list them
    models: dict[str, list[str]] = field(default_factory=dict)  # likewise
    media_hosts: frozenset[str] = frozenset()
    isolate_prefix_caches: bool = False


@dataclass(frozen=True)
class RouterConfig:
    models: dict[str, RoutedModel]
    aliases: dict[str, Alias]
    weights: dict[str, float]
    bounds: Bounds = DEFAULT_BOUNDS
    access: Access = field(default_factory=Access)
    limits: dict[str, TenantLimits] = field(default_factory=dict, kw_only=True)  # by tenant
    usage: Retention = field(default_factory=Retention)
    monitoring: Monitoring = field(default_factory=Monitoring)
