"""The application's `args`."""

import importlib.metadata
import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from policies.settings import (
    Count,
    KeyPath,
    Problem,
    Settings,
    TimeLimit,
    Written,
    entries,
    repeats,
    suggest,
)
from router.config.bounds import Bounds
from router.config.keys import KeyRecord
from router.config.routing import (
    Access,
    Alias,
    Monitoring,
    Objective,
    Retention,
    RoutedModel,
    RouterConfig,
    Tenant,
)
from router.flow.config import FlowControl
from router.request.access import MediaHost
from serving.config.model import Model
from serving.config.role import Device

# MERGED access:
# MERGED The rules between `auth`, `tenants` and what they name.


def access_conflicts(written: Written) -> Iterator[Problem]:
    models = [model for _, model in entries(written, "models")]
    objectives = _names("objectives", written, *models)
    served = _names("models", written) | _names("adapters", *models) | _names("aliases", written)
    owners: dict[str, int] = {}
    for index, tenant in entries(written, "tenants"):
        for key, noun, known in (
            ("objectives", "objective", objectives),
            ("models", "model", served),
        ):
            for position, name in _items(tenant, key):
                if name not in known:
                    problem = f"there is no {noun} {name!r}; {suggest(name, known)}"
                    yield ("tenants", index, key, position), problem
        limits = tenant.get("limits")
        for position, own in entries(limits if isinstance(limits, Mapping) else {}, "objectives"):
            if (name := str(own.get("name"))) not in objectives and "name" in own:
                problem = f"there is no objective {name!r}; {suggest(name, objectives)}"
                yield ("tenants", index, "limits", "objectives", position, "name"), problem
        for position, key in _items(tenant, "keys"):
            if (owner := owners.setdefault(key.strip().lower(), index)) != index:
                problem = f"is also a key of tenants[{owner}]; a key decides one tenant"
                yield ("tenants", index, "keys", position), problem
    if owners and written.get("auth") == "none":
        yield ("auth",), "is none, but tenants have keys; remove one or the other"


def _names(key: str, *sections: Written) -> dict[str, None]:
    return {str(item.get("name")): None for each in sections for _, item in entries(each, key)}


def _items(tenant: Written, key: str) -> Iterator[tuple[int, str]]:
    """The well-formed items of a list; its field reports the others."""
    items = tenant.get(key)
    for position, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, str | int | float):
            yield position, str(item)


DEFAULT_STATE_DIR = "~/.local/state/sluice"
MAX_GATEWAYS = 64  # each is a process on the head node
MAX_NAME_PROBLEMS = 50  # for each, every known name is searched for the nearest


def _finite(seconds: float) -> float:
    if seconds == math.inf:
        raise ValueError("should be a duration, or a Router that hangs would never be stopped")
    return seconds


class _Sections(Settings):
    """A class of its own, so that these keys are shown before the bounds."""

    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` is `gpu` if the head node has the GPU build of vLLM."""
    models: Annotated[list[Model], Field(min_length=1)]
    """Each has its own engines and queues."""
    aliases: list[Alias] = []
    """More names that clients may send as `model`."""
    flow_control: FlowControl = FlowControl()
    """Applies to each model on its own."""
    objectives: list[Objective] = []
    """What a request may ask for by name."""
    tenants: list[Tenant] = []
    """One that is not listed has weight 1, no key and no limit."""
    auth: Literal["auto", "keys", "none"] = "auto"
    """`auto` needs [keys](keys.md) once the app has had any, and `keys` from the start."""
    allowed_media_domains: list[MediaHost] = []
    """Hosts that an engine may [fetch media](keys.md#media-urls) from."""
    isolate_prefix_caches: bool = False
    """[Keeps tenants' prefix caches apart](keys.md#prefix-caches)."""
    gateways: Annotated[Count, Field(le=MAX_GATEWAYS)] = 0
    """Above 0, that many [front ends](gateways.md) take the ingress from the Router."""
    shutdown_timeout: Annotated[TimeLimit, AfterValidator(_finite)] = 20.0
    """How long running requests may go on in a [shutdown or deploy](operations.md#shutdown)."""
    monitoring: Monitoring = Monitoring()
    """EPP's metric names, and the request log."""
    usage: Retention = Retention()
    """How much the [usage ledger](usage.md) keeps."""
    state_dir: Annotated[str, Field(min_length=1)] = DEFAULT_STATE_DIR
    """On the head node. Holds each app's admin token, record of keys and usage ledger."""


class Config(Bounds, _Sections):
    """The top level of `args`."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from repeats(written, "objectives")
        yield from repeats(written, "tenants")
        about_names = chain(_model_names(written), access_conflicts(written))
        yield from islice(about_names, MAX_NAME_PROBLEMS)
        if next(about_names, None):
            yield (), f"only the first {MAX_NAME_PROBLEMS} errors in names and keys are listed"

    @property
    def listed_keys(self) -> dict[str, str]:
        """The tenant of each listed hash."""
        return {key: tenant.name for tenant in self.tenants for key in tenant.keys}

    def keys_after(self, record: KeyRecord) -> KeyRecord:
        return record.after(self.listed_keys, self.auth == "keys" or bool(self.listed_keys))

    def needs_keys(self, record: KeyRecord) -> bool:
        return self.auth != "none" and record.keys_required

    def resolve_device(self) -> Device:
        if self.device != "auto":
            return self.device
        # The community CPU build is a distribution of another name; the official one has `+cpu`.
        official = next(iter(importlib.metadata.distributions(name="vllm")), None)
        return "gpu" if official and "cpu" not in official.version else "cpu"

    def routing(self, keys: KeyRecord | None = None) -> RouterConfig:
        return RouterConfig(
            models={model.name: self._routed(model) for model in self.models},
            aliases={alias.name: alias for alias in self.aliases},
            weights={tenant.name: tenant.weight for tenant in self.tenants},
            limits={t.name: t.limits for t in self.tenants if t.limits},
            bounds=Bounds.model_construct(**vars(self)),
            usage=self.usage,
            monitoring=self.monitoring,
            access=self._access(self.keys_after(keys or KeyRecord.empty())),
        )

    def _access(self, record: KeyRecord) -> Access:
        return Access(
            owners=record.in_force if self.needs_keys(record) else None,
            objectives={t.name: t.objectives for t in self.tenants if t.objectives is not None},
            models={t.name: t.models for t in self.tenants if t.models is not None},
            media_hosts=frozenset(self.allowed_media_domains),
            isolate_prefix_caches=self.isolate_prefix_caches,
        )

    def _routed(self, model: Model) -> RoutedModel:
        return RoutedModel(
            flow_control=self.flow_control.overridden_by(model.flow_control),
            objectives={o.name: o for o in (*self.objectives, *model.objectives)},
            adapters=tuple(adapter.name for adapter in model.adapters),
            stall_timeout=model.stall_timeout,
            token_weights=model.token_weights,
            own_keys=frozenset(model.flow_control.model_dump(exclude_unset=True)),
            own_objectives=frozenset(objective.name for objective in model.objectives),
        )


def _model_names(written: Written) -> Iterator[Problem]:
    """Models, adapters and aliases are all sent as `model`, so they share one set of names."""
    served: list[tuple[KeyPath, Any]] = []
    for index, model in entries(written, "models"):
        served.append((("models", index), model.get("name")))
        for position, adapter in entries(model, "adapters"):
            served.append((("models", index, "adapters", position), adapter.get("name")))
    aliases = [(("aliases", i), alias.get("name")) for i, alias in entries(written, "aliases")]
    seen = set()
    for path, name in [*served, *aliases]:
        if name is not None and str(name) in seen:
            yield (*path, "name"), f"{name!r} already names a model, an adapter or an alias"
        seen.add(str(name))
    known = dict.fromkeys(str(name) for _, name in served)
    for index, alias in entries(written, "aliases"):
        for position, target in entries(alias, "targets"):
            if (name := target.get("model")) is not None and str(name) not in known:
                path = ("aliases", index, "targets", position, "model")
                yield path, f"there is no model or adapter {name!r}; {suggest(name, known)}"
