"""The router's part of the config."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from policies.settings import Count, Positive, Problem, Settings, Written, entries
from policies.units import TimeLimit
from router.access.keys import KeyHash
from router.flow.limits.settings import TenantLimits, TokenWeights
from router.flow.settings import FlowControl, PoolSettings, Priority
from router.usage.settings import Retention

MAX_NAME_LENGTH = 128


def check_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise ValueError(
            f"should be 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        )
    return name


Name = Annotated[str, AfterValidator(check_name), Field(coerce_numbers_to_str=True)]


class Objective(Settings):
    name: Name
    priority: Priority = 0
    ttft: TimeLimit | None = None
    ttl: TimeLimit | None = None
    on_miss: Literal["serve", "shed"] = "serve"


class Tenant(Settings):
    name: Name
    weight: Positive = 1.0
    keys: list[KeyHash] = []
    objectives: list[Name] | None = None  # the first is its default
    models: list[Name] | None = None
    limits: TenantLimits | None = None


class AliasTarget(Settings):
    model: Name
    weight: Count = 100


class Alias(Settings):
    name: Name
    targets: Annotated[list[AliasTarget], Field(min_length=1)]

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        weights = [target.get("weight") for _, target in entries(written, "targets")]
        if weights and all(weight == 0 for weight in weights):
            yield ("targets",), "needs at least one weight above 0"


@dataclass(frozen=True)
class RoutedModel:
    """A model with the top-level settings merged in."""

    flow_control: FlowControl
    objectives: dict[str, Objective]
    adapters: tuple[str, ...]
    stall_timeout: float
    token_weights: TokenWeights = field(default_factory=TokenWeights)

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
    max_body_bytes: float
    access: Access = field(default_factory=Access)
    limits: dict[str, TenantLimits] = field(default_factory=dict, kw_only=True)  # by tenant
    usage: Retention = field(default_factory=Retention)
