"""What a known caller may ask for: which models, objectives, deadlines and media URLs."""

import contextlib
import fnmatch
import glob
import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from policies.fairness import RoundRobin, VirtualTokenCount
from policies.settings import suggest
from router.config.routing import Objective, RouterConfig
from router.errors import ApiError
from router.flow.events import Trouble
from router.request.body import Body
from router.request.caller import Caller
from router.request.media import MediaHost as MediaHost
from router.request.media import check_media

NO_OBJECTIVE = Objective(name="none")

# These never compare the deadlines of different tenants. Any other fairness policy may.
_BLIND_TO_DEADLINES = (VirtualTokenCount, RoundRobin)


@dataclass(frozen=True, slots=True)
class Target:
    """The model, and perhaps the adapter, that a request is to run on."""

    model: str
    adapter: str | None = None
    endpoint: str | None = None  # set if only this one may answer
    # How the request came to it: as one of several targets of this alias, or as a fallback.
    alias: str | None = field(default=None, compare=False)
    is_fallback: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return self.adapter or self.model


class Catalog:
    """The names that clients may send as `model`: models, adapters and aliases."""

    def __init__(self, config: RouterConfig) -> None:
        served = {name: Target(name) for name in config.models} | {
            adapter: Target(name, adapter)
            for name, model in config.models.items()
            for adapter in model.adapters
        }
        # For each name, its targets and their weights.
        self._choices = {name: ([target], [1]) for name, target in served.items()}
        for name, alias in config.aliases.items():
            drawn = [target for target in alias.targets if target.weight]
            shared = name if len(drawn) > 1 else None
            targets = [replace(served[target.model], alias=shared) for target in drawn]
            self._choices[name] = targets, [target.weight for target in drawn]
        self._fallbacks = {
            name: [(replace(served[f.model], is_fallback=True), f.when) for f in model.fallbacks]
            for name, model in config.models.items()
            if model.fallbacks
        }
        self._patterns = {name: _compile(name) for name in config.aliases if "*" in name}

    @property
    def names(self) -> list[str]:
        return list(self._choices)

    def listed_as(self, name: str) -> str:
        """Return the pattern that a name falls under, or else the name itself."""
        if name in self._choices:
            return name
        return next((listed for listed, each in self._patterns.items() if each.match(name)), name)

    def targets(self, name: str) -> list[Target]:
        """Return all that a name may stand for. Raise a 404 if it is unknown."""
        name = self.listed_as(name)
        if name not in self._choices:
            message = f"The model {name[:200]!r} does not exist. Known: {', '.join(self.names)}."
            raise ApiError.of(404, "model_not_found", message, param="model")
        return self._choices[name][0]

    def draw(self, name: str) -> Target:
        """Return one of a name's targets, drawn by weight."""
        targets = self.targets(name)
        if len(targets) == 1:
            return targets[0]
        return random.choices(targets, self._choices[self.listed_as(name)][1])[0]

    def has_alternatives(self, target: Target) -> bool:
        """Return whether a request that is sent to a target might end up on another."""
        return not target.endpoint and bool(target.alias or target.name in self._fallbacks)

    def siblings(self, target: Target) -> list[Target]:
        """Return the other targets of a target's alias, in an order that is drawn by weight."""
        weights = dict(zip(*self._choices.get(target.alias or "", ([], [])), strict=True))
        weights.pop(target, None)
        return sorted(weights, key=lambda each: random.expovariate(weights[each]))

    def fallbacks(self, target: Target, trouble: Trouble | None = None) -> list[Target]:
        """Return a target's fallbacks for one trouble, or for any. An adapter has none."""
        listed = self._fallbacks.get(target.name, ())
        return [each for each, when in listed if not trouble or trouble in when]

    def is_ready(self, name: str, can_serve: Callable[[Target], bool]) -> bool:
        """Return whether a request for this name would find a replica, on any model."""
        targets = self.targets(name)
        fallbacks = (each for target in targets for each in self.fallbacks(target, "down"))
        return any(map(can_serve, (*targets, *fallbacks)))


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a name in which only `*` is special."""
    return re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*")))))


class Rights:
    """Checks each request against what its tenant is allowed. A check fails by `ApiError`."""

    def __init__(self, config: RouterConfig, catalog: Catalog) -> None:
        self._access = config.access
        self._models = config.models
        self.catalog = catalog

    def authorise(self, body: Body, caller: Caller) -> None:
        """Check a body's key, model and media, and salt it if prefix caches are to be isolated."""
        owners = self._access.owners or {}
        if self._needs_key(caller) and owners.get(caller.key_hash) != caller.tenant:
            # Checked again, or a caller could hold uploads open to use after its key is revoked.
            message = "The keys changed while the body was being read."
            raise ApiError.unauthorised("invalid_api_key", message)
        body.model = body.model or self._only_model(caller.tenant)
        self.check_model(caller.tenant, body.model)
        check_media(body.media_hosts, self._access.media_hosts)
        if self._access.isolate_prefix_caches:
            body.salt_with(caller.tenant)

    def models(self, tenant: str) -> list[str]:
        """Return the names that a tenant may send as `model`."""
        listed = self._access.models.get(tenant)
        return [name for name in self.catalog.names if listed is None or name in listed]

    def check_model(self, tenant: str, name: str) -> None:
        """Raise unless a tenant may send this name as `model`.

        Only the name counts: a model does not bring its adapters, nor an alias its targets.
        """
        listed = self._access.models.get(tenant)
        if listed is None or self.catalog.listed_as(name) in listed:
            return
        choice = f"Tenant {tenant!r} may use: {', '.join(listed) or 'none'}."
        if self.catalog.listed_as(name) in self.catalog.names:
            message = f"The model {name[:200]!r} is not allowed. {choice}"
            raise ApiError.of(403, "model_not_allowed", message, param="model")
        message = f"The model {name[:200]!r} does not exist. {choice}"
        raise ApiError.of(404, "model_not_found", message, param="model")

    def allows(self, caller: Caller, target: Target) -> bool:
        """Return whether a request may go on to another target.

        An alias brings all its targets, but a fallback takes the right to its own name.
        """
        try:
            self.catalog.targets(target.name)  # it may have left the config
            if target.is_fallback:
                self.check_model(caller.tenant, target.name)
            self.objective(target.model, caller)
        except ApiError:
            return False
        return True

    def reachable(self, caller: Caller, name: str) -> list[Target]:
        """Return all that may have answered an earlier request for this name."""
        targets = self.catalog.targets(name)
        fallbacks = (each for target in targets for each in self.catalog.fallbacks(target))
        return [*targets, *(each for each in fallbacks if self.allows(caller, each))]

    def objective(self, model: str, caller: Caller) -> Objective:
        """Return the objective that a request runs under. Raise if it may not have it."""
        objectives = self._models[model].objectives
        asked = caller.objective
        listed = self._access.objectives.get(caller.tenant)
        if listed is None and not self._needs_key(caller):
            allowed = list(objectives)
        else:
            allowed = [name for name in listed or () if name in objectives]
        if asked not in allowed:
            _check_default(objectives, caller, listed, allowed)
        chosen = choose_objective(objectives, asked, listed or ())
        return _for_a_line(objectives, allowed, chosen) if caller.batch else chosen

    def sure_objective(self, caller: Caller) -> str | None:
        """Return the objective that a caller's request will have whatever its model, if any."""
        names = set()
        for model in self._models:
            with contextlib.suppress(ApiError):
                objective = self.objective(model, caller)
                names.add(None if objective is NO_OBJECTIVE else objective.name)
        return names.pop() if len(names) == 1 else None

    def ttft(self, model: str, objective: Objective, caller: Caller) -> float | None:
        """Return a request's target for its first token.

        A caller's own target may reorder its tenant's requests, but never overtake another's. So
        where deadlines are compared between tenants, it may only be later than the objective's.
        """
        if caller.ttft is None or not self._needs_key(caller):
            return choose_ttft(objective, caller.ttft)
        rules = self._models[model].flow_control.rules_for(objective.priority)
        if type(rules.fairness) in _BLIND_TO_DEADLINES:
            return caller.ttft
        target = choose_ttft(objective, None)
        return caller.ttft if caller.ttft > (target or objective.ttl or rules.ttl) else target

    def _only_model(self, tenant: str) -> str:
        """Return the name that a body without one means. As in vLLM, adapters do not compete."""
        names = self.models(tenant)
        choice = [name for name in names if name in self._models] or names
        if len(choice) != 1:
            message = (
                f"The body needs `model`. Tenant {tenant!r} may use: {', '.join(names) or 'none'}."
            )
            raise ApiError.bad_request(message, param="model")
        return choice[0]

    def _needs_key(self, caller: Caller) -> bool:
        """Return whether this caller had to give a key.

        A caller that needs none can claim to be any tenant, so limiting its rights is pointless.
        """
        return self._access.owners is not None and not caller.in_cluster


def choose_objective(
    objectives: Mapping[str, Objective], asked: str | None, tenants_own: Sequence[str]
) -> Objective:
    """Return the objective that was asked for, or else the tenant's first that the model has."""
    for name in (asked, *tenants_own):
        if name and name in objectives:
            return objectives[name]
    return NO_OBJECTIVE


def _for_a_line(
    objectives: Mapping[str, Objective], allowed: list[str], default: Objective
) -> Objective:
    """Return the objective of a batch's line, which waits without limit in the lowest band.

    All jobs share that band, so that tenants take fair turns. The name, by which the line is
    limited and billed, is that of the tenant's lowest sheddable objective, or else its default.
    """
    band = min([-1, *(each.priority for each in objectives.values())])
    sheddable = [objectives[name] for name in allowed if objectives[name].priority < 0]
    named = min(sheddable, key=lambda each: each.priority, default=default)
    name = "batch" if named is NO_OBJECTIVE else named.name
    return Objective.model_construct(name=name, priority=band, ttl=math.inf)


def choose_ttft(objective: Objective, asked: float | None) -> float | None:
    """Return the target for the first token: the one that was asked for, or the objective's."""
    return asked or (None if objective.ttft == math.inf else objective.ttft)


def _check_default(
    objectives: Mapping[str, Objective],
    caller: Caller,
    listed: list[str] | None,
    allowed: list[str],
) -> None:
    """Raise unless a request that names no allowed objective may take its tenant's default."""
    asked = caller.objective
    if asked in objectives:
        raise _objective_rejection(f"The objective {asked!r} is not allowed", caller, allowed)
    if asked is not None and caller.objective_must_exist:
        hint = suggest(asked, allowed) if allowed else "none is configured for this tenant"
        raise ApiError.bad_request(f"Unknown objective {asked!r}; {hint}")
    if listed and not allowed:  # priority 0 could be above all that it has been given
        raise _objective_rejection("This model has none of the tenant's objectives", caller, [])


def _objective_rejection(what: str, caller: Caller, allowed: list[str]) -> ApiError:
    message = f"{what}. Tenant {caller.tenant!r} may use: {', '.join(allowed) or 'none'}."
    return ApiError.of(403, "objective_not_allowed", message)
