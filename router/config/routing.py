"""The router's part of the config.

The `Settings` classes are what a user writes. `RouterConfig` is what the fleet makes of them, and
sends to the Router.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator

from policies.settings import (
    Count,
    Limit,
    Positive,
    Problem,
    Settings,
    TimeLimit,
    Written,
    entries,
    repeats,
    text_or_number,
)
from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.config.keys import PLAIN_KEY, Expiry, KeyHash, parse_hash
from router.flow.config import (
    FlowControl,
    Limits,
    PoolSettings,
    Prices,
    Priority,
    TenantLimits,
    TokenWeights,
)
from router.flow.events import Trouble

MAX_NAME_LENGTH = 128


def check_name(name: str, longest: float = MAX_NAME_LENGTH) -> str:
    """Check a name, and return it with its accents composed, so that look-alikes are equal."""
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


def _check_origin(written: str) -> str:
    """Return an origin as a browser sends it: in lower case, with no last slash or usual port."""
    origin = written.strip().lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise ValueError(
            "should be a scheme and a host in ASCII, such as https://chat.example.com or "
            'http://localhost:3000, with no path; or "*" alone, for any origin'
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


Origin = Annotated[str, AfterValidator(_check_origin)]  # an entry of `allowedOrigins`


class Objective(Settings):
    """A class of service that a request can ask for by name."""

    name: Name
    """The name by which a request asks for it."""
    priority: Priority = 0
    """An int32. Higher goes first, and below 0 is sheddable."""
    ttft: TimeLimit | None = None
    """The target for the time to the first token."""
    ttl: TimeLimit | None = None
    """The longest wait in the queue, in place of the band's."""
    on_miss: Literal["serve", "shed"] = "serve"
    """With `serve`, the target only orders the queue. With `shed`, a request that would miss it is
    [rejected early](scheduling.md#early-shedding)."""


class Key(Settings):
    """An API key that stands for one person or program of a tenant."""

    name: Name
    """Its name in usage and explanations, which is unique within its tenant."""
    hash: KeyHash
    """Its hash, from `sluice key`."""
    expires: Expiry | None = None
    """When it stops working. A date alone means the start of that day in UTC."""
    limits: Limits | None = None
    """Its own [limits](tenants.md#limits), which apply as well as its tenant's."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        if PLAIN_KEY.search(str(written.get("name"))):
            yield ("name",), "should say whose key it is, and not be the key itself"


def _parse_key(value: object) -> str | Key:
    return Key.model_validate(value) if isinstance(value, dict | Key) else parse_hash(value)


def _dump_key(key: str | Key) -> Any:
    return key if isinstance(key, str) else key.model_dump(mode="json", exclude_none=True)


ListedKey = Annotated[
    str | Key,
    PlainValidator(_parse_key, json_schema_input_type=str | Key),
    PlainSerializer(_dump_key),
]


class Tenant(Settings):
    """A team or an application that is given its own share, keys, limits and bill."""

    name: Name
    """Its name in the tenant header, the metrics and the usage ledger."""
    weight: Positive = 1.0
    """Its share relative to other tenants, under `virtual-token-count`."""
    keys: list[ListedKey] = []
    """Its API keys, besides those from `sluice key add`. Each is a bare hash from `sluice key`, or
    has a name. One key under two tenants is an error."""
    objectives: list[Name] | None = None
    """The [objectives that it may ask for](tenants.md#objectives). The first is its default."""
    models: list[Name] | None = None
    """The names that it may send as `model`. Default: all."""
    limits: TenantLimits | None = None
    """Its [limits](tenants.md#limits), which hold over all models and gateways."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        return repeats(written, "keys")


class AliasTarget(Settings):
    """One of the models that an alias stands for."""

    model: Name
    """A model or an adapter."""
    weight: Count = 100
    """Its share of the alias's requests, relative to the other targets'."""


class Alias(Settings):
    """A model name that stands for one or more models or adapters."""

    name: Name
    """What clients send as `model`. A `*` in it stands for any text, as in `claude-*`. A name that
    is written out wins over a pattern, and an earlier pattern over a later one."""
    targets: Annotated[list[AliasTarget], Field(min_length=1)]
    """Each request goes to one of these, drawn by weight. Those that are down are skipped."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        weights = [target.get("weight") for _, target in entries(written, "targets")]
        if weights and all(weight == 0 for weight in weights):
            yield ("targets",), "needs at least one weight above 0"


class Fallback(Settings):
    """A model that takes another's requests when that one cannot."""

    model: Name
    """A model or an adapter. Its own `fallbacks` are not followed."""
    when: Annotated[list[Trouble], Field(min_length=1)] = ["down", "cold", "late"]
    """The [cases](fleet.md#fallbacks) in which it takes them."""


class Retention(Settings):
    """How long the usage ledger keeps each request's row. A day's totals are kept for good."""

    keep_days: Limit = 31
    """How many days a row is kept after its request ends."""
    max_rows: Limit = 2_000_000
    """The most rows to keep. Past this, the oldest are deleted early."""


class Monitoring(Settings):
    """What is reported besides Sluice's own [metrics](operations.md#metrics)."""

    epp_metrics: Literal["none", "llm_d_epp", "inference_extension"] = "none"
    """Also serves [EPP's flow-control metrics](operations.md#epps-names), with this prefix."""
    request_log: bool = False
    """Prints [a line of JSON](operations.md#explaining-a-request) for each request that ends."""


@dataclass(frozen=True)
class RoutedModel:
    """What the Router needs of one model's config, with the top-level defaults merged in."""

    flow_control: FlowControl
    objectives: dict[str, Objective]
    adapters: tuple[str, ...]
    stall_timeout: float  # how long a busy engine may do no work before it is taken for hung
    token_weights: TokenWeights = field(default_factory=TokenWeights)
    prices: Prices | None = field(default=None, kw_only=True)
    # The keys of `flowControl`, and the objectives, that it does not take from the top level.
    own_keys: frozenset[str] = frozenset()
    own_objectives: frozenset[str] = frozenset()
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def pool_settings(self) -> PoolSettings:
        """The part of this that the flow core needs."""
        priorities = frozenset(objective.priority for objective in self.objectives.values())
        return PoolSettings(self.flow_control, priorities, self.token_weights, self.prices)


@dataclass(frozen=True)
class Access:
    """Who may call, and what each tenant may ask for."""

    # Each key's tenant, by its hash. If this is None, callers need no key.
    owners: dict[str, str] | None = field(default=None, repr=False)
    # By hash, the names of the keys that have one, and the Unix times at which keys expire.
    key_names: dict[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    expiries: dict[str, float] = field(default_factory=dict, repr=False, kw_only=True)
    # What each tenant may use. A tenant whose config has no such list is absent.
    objectives: dict[str, list[str]] = field(default_factory=dict)
    models: dict[str, list[str]] = field(default_factory=dict)
    media_hosts: frozenset[str] = frozenset()
    isolate_prefix_caches: bool = False
    origins: frozenset[str] = frozenset()  # of the pages that may call from a browser


@dataclass(frozen=True)
class RouterConfig:
    """All of the config that the Router and its gateways go by."""

    models: dict[str, RoutedModel]
    aliases: dict[str, Alias]
    tenant_weights: dict[str, float]  # of every tenant that the config lists
    bounds: Bounds = DEFAULT_BOUNDS
    access: Access = field(default_factory=Access)
    limits: dict[str, TenantLimits] = field(default_factory=dict, kw_only=True)  # by tenant
    # By tenant and key's name, for the keys that have limits.
    key_limits: dict[tuple[str, str], Limits] = field(default_factory=dict, kw_only=True)
    usage: Retention = field(default_factory=Retention)
    monitoring: Monitoring = field(default_factory=Monitoring)
