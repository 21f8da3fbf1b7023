"""What a caller may ask for, once it is known who it is."""

import math

from policies.fairness.round_robin import RoundRobin
from policies.fairness.virtual_token_count import VirtualTokenCount
from policies.settings import suggest
from router.access.media import check_media
from router.catalog import Catalog
from router.config import Objective, RouterConfig
from router.errors import ApiError
from router.relay.body import Body
from router.relay.call import Caller

NO_OBJECTIVE = Objective(name="none")

# Any other policy may compare the deadlines of different tenants.
_BLIND_TO_DEADLINES = (VirtualTokenCount, RoundRobin)


class Rights:
    def __init__(self, config: RouterConfig, catalog: Catalog) -> None:
        self._access = config.access
        self._models = config.models
        self._catalog = catalog

    def admit(self, body: Body, caller: Caller) -> None:
        """Raises if the body asks for what the caller may not have; else marks it as its own."""
        owners = self._access.owners or {}
        if self._needs_key(caller) and owners.get(caller.key_hash) != caller.tenant:
            # Or a caller could keep connections waiting, to use after its key is revoked.
            message = "The keys changed while the body was being read."
            raise ApiError.unauthorised("invalid_api_key", message)
        self.check_model(caller.tenant, body.model)
        check_media(body.media_urls, self._access.media_hosts)
        if self._access.isolate_prefix_caches:
            body.salt_with(caller.tenant)

    def models(self, tenant: str) -> list[str]:
        listed = self._access.models.get(tenant)
        return [name for name in self._catalog.names if listed is None or name in listed]

    def check_model(self, tenant: str, name: str) -> None:
        """By the name sent: a model does not bring its adapters, nor an alias its targets."""
        listed = self._access.models.get(tenant)
        if listed is None or name in listed:
            return
        choice = f"Tenant {tenant!r} may use: {', '.join(listed) or 'none'}."
        if name in self._catalog.names:
            message = f"The model {name!r} is not allowed. {choice}"
            raise ApiError.of(403, "model_not_allowed", message, param="model")
        message = f"The model {name[:200]!r} does not exist. {choice}"
        raise ApiError.of(404, "model_not_found", message, param="model")

    def objective(self, model: str, caller: Caller) -> Objective:
        objectives, asked = self._models[model].objectives, caller.objective
        listed = self._access.objectives.get(caller.tenant)
        if listed is None and not self._needs_key(caller):
            allowed = list(objectives)
        else:
            allowed = [name for name in listed or () if name in objectives]
        if asked in allowed:
            return objectives[asked]
        if asked in objectives:
            raise _objective_refusal(f"The objective {asked!r} is not allowed", caller, allowed)
        if asked is not None and caller.objective_must_exist:
            hint = suggest(asked, allowed) if allowed else "none is configured for this tenant"
            raise ApiError.bad_request(f"Unknown objective {asked!r}; {hint}")
        if not listed:
            return NO_OBJECTIVE
        if not allowed:  # priority 0 could be above all that it has been given
            raise _objective_refusal("This model has none of the tenant's objectives", caller, [])
        return objectives[allowed[0]]

    def ttft(self, model: str, objective: Objective, caller: Caller) -> float | None:
        """A caller may reorder its own requests, but never overtake another tenant's."""
        target = objective.ttft if objective.ttft != math.inf else None
        if caller.ttft is None or not self._needs_key(caller):
            return caller.ttft or target
        rules = self._models[model].flow_control.rules_for(objective.priority)
        if type(rules.fairness) in _BLIND_TO_DEADLINES:
            return caller.ttft
        return caller.ttft if caller.ttft > (target or objective.ttl or rules.ttl) else target

    def _needs_key(self, caller: Caller) -> bool:
        """Any other caller is trusted, or could simply name another tenant."""
        return self._access.owners is not None and not caller.in_cluster


def _objective_refusal(what: str, caller: Caller, allowed: list[str]) -> ApiError:
    message = f"{what}. Tenant {caller.tenant!r} may use: {', '.join(allowed) or 'none'}."
    return ApiError.of(403, "objective_not_allowed", message)
