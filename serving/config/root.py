"""The top level of the config, which is the Serve application's `args`."""

import importlib.metadata
import math
import re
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
from router.config.key_list import KnownKey, keys_in_force, listed_keys
from router.config.keys import KeyRecord
from router.config.routing import (
    Access,
    Alias,
    Monitoring,
    Objective,
    Origin,
    Retention,
    RoutedModel,
    RouterConfig,
    Tenant,
)
from router.division import Division
from router.flow.config import FlowControl
from router.request.access import MediaHost
from serving.config.model import Model
from serving.config.role import Device
from serving.plugins.interface import Text

DEFAULT_STATE_DIR = "~/.local/state/sluice"
MAX_GATEWAYS = 256  # each has a connection to every Router
MAX_ROUTERS = 32  # each is a process on the head node
MAX_NAME_PROBLEMS = 50  # each one costs a search of every known name for a suggestion

_ON_LOOPBACK = re.compile(r"\s*https?://(localhost|127\.[\d.]+|\[::1\])([:/]|$)", re.IGNORECASE)


def _require_finite(seconds: float) -> float:
    if seconds == math.inf:
        raise ValueError("should be a duration, or the app might never stop")
    return seconds


class _Sections(Settings):
    """The keys of `Config` other than the bounds. As a base class, they are listed first."""

    device: Literal["auto", "gpu", "cpu"] = "auto"
    """Chooses what vLLM runs on. `auto` means `gpu` if any vLLM role asks for `gpus` or an
    `acceleratorType`, or if the head node has the GPU build of vLLM. Otherwise it means `cpu`."""
    models: Annotated[list[Model], Field(min_length=1)]
    """Lists the models to serve. Each has its own engines and queues."""
    aliases: list[Alias] = []
    """Adds more names that clients may send as `model`."""
    flow_control: FlowControl = FlowControl()
    """Sets how requests are queued and dispatched. It applies to each model separately."""
    objectives: list[Objective] = []
    """Lists the classes of service, such as a priority, that a request may ask for by name."""
    tenants: list[Tenant] = []
    """Gives tenants their weights, keys and limits. A tenant that is not listed has weight 1, no
    key and no limit."""
    auth: Literal["auto", "keys", "none"] = "auto"
    """Sets when requests need an [API key](tenants.md#keys): with `auto`, once the app has ever had
    a key; with `keys`, always; with `none`, never. An app that listens beyond loopback starts only
    with keys or with `none`."""
    allowed_media_domains: list[MediaHost] = []
    """Lists the hosts that an engine may [fetch media](tenants.md#media-urls) from."""
    allowed_origins: list[Origin] = []
    """Lists the origins whose pages may [call the API from a browser](api.md#browsers)."""
    isolate_prefix_caches: bool | None = None
    """Keeps tenants from sharing an engine's [prefix cache](tenants.md#prefix-caches). By default
    it does so whenever requests need a key."""
    gateways: Annotated[Count, Field(le=MAX_GATEWAYS)] = 1
    """Runs this many [gateways](deploying.md#gateways) to take clients' requests. There is always
    at least one."""
    max_gateways: Annotated[Count, Field(ge=1, le=MAX_GATEWAYS)] | None = None
    """Lets the number of gateways follow their load, from `gateways` up to this."""
    gateway_node_labels: dict[str, Text] | None = None
    """Runs the gateways on the Ray nodes that have these labels, or with `{}` on any node, where
    each reserves a CPU. By default they run on the head."""
    routers: Annotated[Count, Field(ge=1, le=MAX_ROUTERS)] = 1
    """Divides the models among this many [Routers](deploying.md#several-routers)."""
    shutdown_timeout: Annotated[TimeLimit, AfterValidator(_require_finite)] = 20.0
    """Limits how long running requests may go on once the app is
    [stopped or deleted](operations.md#shutdown)."""
    monitoring: Monitoring = Monitoring()
    """Controls the request log, and whether metrics are also served under EPP's names."""
    usage: Retention = Retention()
    """Sets how much the [usage ledger](tenants.md#usage) keeps."""
    state_dir: Annotated[str, Field(min_length=1)] = DEFAULT_STATE_DIR
    """Names the folder on the head node that holds each app's admin token, record of keys, live
    changes and usage ledger."""


class Config(Bounds, _Sections):
    """The top level of the application's `args`."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from repeats(written, "objectives")
        yield from repeats(written, "tenants")
        yield from _gateway_problems(written)
        name_problems = chain(_model_name_problems(written), _tenant_problems(written))
        yield from islice(name_problems, MAX_NAME_PROBLEMS)
        if next(name_problems, None):
            yield (), f"only the first {MAX_NAME_PROBLEMS} errors in names and keys are listed"

    @property
    def division(self) -> Division:
        """The models, divided among the Routers by the most engines that each can have."""
        sizes = {
            model.name: len(model.endpoints or ())
            or model.replica_range.most * sum(role.replica_range.most for role in model.roles)
            for model in self.models
        }
        return Division.balanced(self.routers, sizes)

    @property
    def listed_keys(self) -> dict[str, str]:
        """The hash of each API key in this config, mapped to its tenant's name."""
        return {key.hash: key.tenant for key in listed_keys(self.tenants)}

    def keys_after(self, record: KeyRecord) -> KeyRecord:
        """Return what the record of keys becomes once this config is in force."""
        listed = self.listed_keys
        return record.after(listed, keys_required=self.auth == "keys" or bool(listed))

    def needs_keys(self, record: KeyRecord) -> bool:
        """Return whether requests must carry an API key, given the app's record of keys."""
        return self.auth != "none" and record.keys_required

    def resolve_device(self) -> Device:
        """Return `device`, with `auto` decided by the roles, or else by this machine's vLLM."""
        if self.device != "auto":
            return self.device
        if any(model.asks_for_gpus for model in self.models):
            return "gpu"
        # The community CPU build is a distribution of another name; the official one has `+cpu`.
        official = next(iter(importlib.metadata.distributions(name="vllm")), None)
        return "gpu" if official and "cpu" not in official.version else "cpu"

    def routing(self, keys: KeyRecord | None = None) -> RouterConfig:
        """Return the part of this config that the Router needs, less any key that was revoked."""
        record = self.keys_after(keys or KeyRecord.empty())
        keyed = self.needs_keys(record)
        in_force = keys_in_force(self.tenants, record) if keyed else []
        return RouterConfig(
            models={model.name: self._routed_model(model) for model in self.models},
            aliases={alias.name: alias for alias in self.aliases},
            tenant_weights={tenant.name: tenant.weight for tenant in self.tenants},
            limits={tenant.name: tenant.limits for tenant in self.tenants if tenant.limits},
            key_limits={(key.tenant, key.name): key.limits for key in in_force if key.limits},
            bounds=Bounds.model_construct(**vars(self)),
            usage=self.usage,
            monitoring=self.monitoring,
            access=self._access(keyed, in_force),
        )

    def _access(self, keyed: bool, keys: list[KnownKey]) -> Access:
        isolated = self.isolate_prefix_caches
        return Access(
            owners={key.hash: key.tenant for key in keys} if keyed else None,
            key_names={key.hash: key.name for key in keys},
            expiries={key.hash: key.expires.timestamp() for key in keys if key.expires},
            objectives={t.name: t.objectives for t in self.tenants if t.objectives is not None},
            models={t.name: t.models for t in self.tenants if t.models is not None},
            media_hosts=frozenset(self.allowed_media_domains),
            origins=frozenset(self.allowed_origins),
            isolate_prefix_caches=keyed if isolated is None else isolated,
        )

    def _routed_model(self, model: Model) -> RoutedModel:
        """Return a model's settings for the Router, with its own laid over the top level's."""
        return RoutedModel(
            flow_control=self.flow_control.overridden_by(model.flow_control),
            objectives={o.name: o for o in (*self.objectives, *model.objectives)},
            adapters=tuple(adapter.name for adapter in model.adapters),
            stall_timeout=model.stall_timeout,
            fallbacks=tuple(model.fallbacks),
            token_weights=model.token_weights,
            prices=model.prices,
            own_keys=frozenset(model.flow_control.model_dump(exclude_unset=True)),
            own_objectives=frozenset(objective.name for objective in model.objectives),
        )


# The rules below read the keys as they were written, before validation, so that one run reports
# every error. They skip a value of the wrong shape, which its own field reports.


def _gateway_problems(written: Written) -> Iterator[Problem]:
    """Report gateways whose bounds cross, or that could not reach an endpoint from other nodes."""
    least, most = written.get("gateways"), written.get("maxGateways")
    if type(least) is int and type(most) is int and most < least:
        yield ("maxGateways",), f"should be at least gateways, which is {least}"
    if written.get("gatewayNodeLabels") is not None:
        for index, model in entries(written, "models"):
            for position, url in _scalars(model, "endpoints"):
                if _ON_LOOPBACK.match(url):
                    problem = "is on loopback, which gateways on other nodes cannot reach"
                    yield ("models", index, "endpoints", position), problem


def _model_name_problems(written: Written) -> Iterator[Problem]:
    """Report a name that is used twice, and an alias's target or a fallback that does not exist.

    Clients send models, adapters and aliases alike as `model`, so they share one set of names.
    """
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
    for section, key in (("aliases", "targets"), ("models", "fallbacks")):
        for index, owner in entries(written, section):
            for position, target in entries(owner, key):
                name = target.get("model")
                path = (section, index, key, position, "model")
                if name is not None and str(name) not in known:
                    yield path, f"there is no model or adapter {name!r}; {suggest(name, known)}"
                elif name is not None and section == "models" and name == owner.get("name"):
                    yield path, "a model cannot fall back on itself"


def _tenant_problems(written: Written) -> Iterator[Problem]:
    """Report tenants that name what does not exist, share a key, or have keys with `auth: none`."""
    models = [model for _, model in entries(written, "models")]
    objectives = _names("objectives", written, *models)
    served = _names("models", written) | _names("adapters", *models) | _names("aliases", written)
    owners: dict[str, tuple[int, object]] = {}  # by key, its first tenant's index, and its name
    for index, tenant in entries(written, "tenants"):
        for path, problem in _unknown_names(tenant, objectives, served):
            yield ("tenants", index, *path), problem
        for path, problem in _model_limit_problems(tenant, models):
            yield ("tenants", index, *path), problem
        for position, key, name in _written_keys(tenant):
            owner, first_name = owners.setdefault(key.strip().lower(), (index, name))
            if owner != index:
                problem = f"is also a key of tenants[{owner}]; a key decides one tenant"
                yield ("tenants", index, "keys", position), problem
            elif first_name != name:
                yield ("tenants", index, "keys", position), "is listed already, by another name"
    if owners and written.get("auth") == "none":
        yield ("auth",), "is none, but tenants have keys; remove one or the other"


def _written_keys(tenant: Written) -> Iterator[tuple[int, str, object]]:
    """Yield the position, hash and name of each of a tenant's keys. A bare hash has no name."""
    for position, key in _scalars(tenant, "keys"):
        yield position, key, None
    for position, named in entries(tenant, "keys"):
        if isinstance(named.get("hash"), str):
            yield position, named["hash"], named.get("name")


def _unknown_names(
    tenant: Written, objectives: Mapping[str, None], models: Mapping[str, None]
) -> Iterator[Problem]:
    """Report each objective or model that one tenant names and the config does not have."""
    for key, noun, known in (("objectives", "objective", objectives), ("models", "model", models)):
        for position, name in _scalars(tenant, key):
            if name not in known:
                yield (key, position), f"there is no {noun} {name!r}; {suggest(name, known)}"
    limits = tenant.get("limits")
    if not isinstance(limits, Mapping):
        return
    for position, objective_limits in entries(limits, "objectives"):
        name = str(objective_limits.get("name"))
        if "name" in objective_limits and name not in objectives:
            problem = f"there is no objective {name!r}; {suggest(name, objectives)}"
            yield ("limits", "objectives", position, "name"), problem


def _model_limit_problems(tenant: Written, models: list[Written]) -> Iterator[Problem]:
    """Report limits for a model that does not exist, and budgets of money that nothing spends."""
    priced = {str(model.get("name")): bool(model.get("prices")) for model in models}
    holders: list[tuple[KeyPath, Written]] = [((), tenant)]
    holders += [(("keys", position), key) for position, key in entries(tenant, "keys")]
    for path, holder in holders:
        if not isinstance(limits := holder.get("limits"), Mapping):
            continue
        scopes = [((*path, "limits"), limits, None)] + [
            ((*path, "limits", kind, position), own, own.get("name") if kind == "models" else None)
            for kind in ("objectives", "models")
            for position, own in entries(limits, kind)
        ]
        for where, own, model in scopes:
            if model is not None and str(model) not in priced:
                yield (*where, "name"), f"there is no model {model!r}; {suggest(model, priced)}"
            elif not (any(priced.values()) if model is None else priced[str(model)]):
                for budget in ("costPerDay", "costPerMonth"):
                    if str(own.get(budget)).lower() != "none":
                        yield (*where, budget), "would never be spent; give a model `prices`"


def _names(key: str, *sections: Written) -> dict[str, None]:
    """Return, as an ordered set, the names of the items that these sections list under `key`."""
    return {str(item.get("name")): None for each in sections for _, item in entries(each, key)}


def _scalars(section: Written, key: str) -> Iterator[tuple[int, str]]:
    """Yield the position and text of each string or number in the list under `key`."""
    items = section.get(key)
    for position, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, str | int | float):
            yield position, str(item)
