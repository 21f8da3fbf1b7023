"""Turns a request's error into the `Rejection` that `sluice explain` shows.

A rejection names the setting that caused it, by its path in the config, and gives its value.
"""

import math

from pydantic.alias_generators import to_snake

from policies.settings import format_duration
from router.config.bounds import BOUND_BY_ERROR_CODE
from router.config.routing import RouterConfig
from router.errors import ApiError
from router.flow.events import Outcome, Rule
from router.request.caller import TTL_HEADER
from router.request.record import Rejection, RequestRecord

MAX_MESSAGE_LENGTH = 400

_DURATION_KEYS = {"ttl", "defaultRequestTTL", "maxPause"}
_BAND_FIELDS = {
    key: to_snake(key)
    for key in (
        "maxRequests",
        "maxBytes",
        "maxRequestsPerFlow",
        "maxBytesPerFlow",
        "defaultRequestTTL",
    )
}

Setting = tuple[str, int | str | list[str]]  # its path in the config, and its value


class LimitReached(ApiError):
    """A refusal by one of a tenant's limits, of a request whose body has not been parsed."""

    objective: str | None = None


def of_admitted(error: ApiError, record: RequestRecord, config: RouterConfig) -> Rejection:
    """Describe the error of a request that reached a queue.

    An engine's own message is left out, since it may quote the prompt.
    """
    if error.reason in (Outcome.INVALID, Outcome.ENGINE_ERROR):
        return Rejection(error.status, error.reason, "")
    rejection = Rejection(error.status, error.reason, error.message[:MAX_MESSAGE_LENGTH])
    if error.rule and record.model in config.models:
        rejection.setting = _rule_path(error.rule, record, config)
        rejection.value = _rule_value(error.rule)
    return rejection


def of_early_rejection(error: ApiError, tenant: str | None, config: RouterConfig) -> Rejection:
    """Describe the error of a request that was rejected before it reached a queue."""
    setting = _access_setting(error.reason, tenant or "", config) or (None, None)
    if isinstance(error, LimitReached) and error.rule:
        setting = _limit_path(error.rule, tenant, error.objective), _rule_value(error.rule)
    return Rejection(error.status, error.reason, error.message[:MAX_MESSAGE_LENGTH], *setting)


def _access_setting(code: str, tenant: str, config: RouterConfig) -> Setting | None:
    """Return the bound or the access setting that gives the error `code`, if there is one."""
    if key := BOUND_BY_ERROR_CODE.get(code):
        return key, config.bounds.shown(key)
    access = config.access
    tenant_path = f"tenants[name={tenant}]"
    match code:
        case "invalid_api_key":
            return "tenants[].keys", f"{len(access.owners or ())} in force"
        case "model_not_allowed":
            return f"{tenant_path}.models", access.models.get(tenant, [])
        case "objective_not_allowed":
            return f"{tenant_path}.objectives", access.objectives.get(tenant, [])
        case "media_not_allowed":
            return "allowedMediaDomains", sorted(access.media_hosts)
        case "model_not_found":  # a team can read this, so it names only what the team may use
            return "models[].name", access.models.get(tenant, list(config.models))
    return None


def _rule_path(rule: Rule, record: RequestRecord, config: RouterConfig) -> str:
    """Return where in the config the rule that rejected a request is written."""
    model = config.models[record.model]
    key = rule.key
    objective = f"objectives[name={record.objective}]"

    def located(path: str, overridden: bool) -> str:
        """Put a path under the model's entry, if the model overrides the shared setting."""
        return f"models[name={record.model}].{path}" if overridden else path

    match rule.scope:
        case "model" if key == "fallbacks":
            return located(key, overridden=True)
        case "caller":
            return f"header {TTL_HEADER}"
        case "key":
            return f"tenants[name={record.tenant}].keys[name={record.key}].limits.{key}"
        case "tenant-model":
            return f"tenants[name={record.tenant}].limits.models[name={record.model}].{key}"
        case "tenant" | "tenant-objective":
            return _limit_path(rule, record.tenant, record.objective)
        case "objective":
            return located(f"{objective}.{key}", (record.objective or "") in model.own_objectives)
        case "band":
            band = model.flow_control.nearest_listed(record.priority)
            if band and _BAND_FIELDS[key] in band.model_fields_set:
                path = f"flowControl.priorityBands[priority={band.priority}].{key}"
                return located(path, "priorityBands" in model.own_keys)
    return located(f"flowControl.{key}", key in model.own_keys)


def _limit_path(rule: Rule, tenant: str | None, objective: str | None) -> str:
    within = f"objectives[name={objective}]." if rule.scope == "tenant-objective" else ""
    return f"tenants[name={tenant}].limits.{within}{rule.key}"


def _rule_value(rule: Rule) -> int | str:
    if isinstance(rule.value, str):
        return rule.value
    if rule.key in _DURATION_KEYS or rule.value == math.inf:
        return format_duration(rule.value)
    return int(rule.value)
