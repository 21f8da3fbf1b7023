"""The setting behind a refusal: where it is written in the config, and its value."""

import math

from pydantic.alias_generators import to_snake

from policies.settings import format_duration
from router.config.bounds import KEYS_BY_CODE
from router.config.routing import RouterConfig
from router.errors import ApiError
from router.flow.events import Outcome, Rule
from router.request.record import Rejection, RequestRecord

TTL_HEADER = "x-llm-d-inference-ttl"
LONGEST_MESSAGE = 400

_DURATIONS = {"ttl", "defaultRequestTTL", "maxPause"}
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

Setting = tuple[str, int | str | list[str]]


def of_admitted(error: ApiError, record: RequestRecord, config: RouterConfig) -> Rejection:
    """An engine's own message is left out, since it may quote the prompt."""
    if error.reason in (Outcome.INVALID, Outcome.ENGINE_ERROR):
        return Rejection(error.status, error.reason, "")
    refusal = Rejection(error.status, error.reason, error.message[:LONGEST_MESSAGE])
    if error.rule and record.model in config.models:
        refusal.setting, refusal.value = _path(error.rule, record, config), _value(error.rule)
    return refusal


def of_turned_away(error: ApiError, tenant: str | None, config: RouterConfig) -> Rejection:
    setting = _access_setting(error.reason, tenant or "", config) or (None, None)
    return Rejection(error.status, error.reason, error.message[:LONGEST_MESSAGE], *setting)


def _access_setting(code: str, tenant: str, config: RouterConfig) -> Setting | None:
    access, whose = config.access, f"tenants[name={tenant}]"
    if key := KEYS_BY_CODE.get(code):
        return key, config.bounds.shown(key)
    match code:
        case "invalid_api_key":
            return "tenants[].keys", f"{len(access.owners or ())} in force"
        case "model_not_allowed":
            return f"{whose}.models", access.models.get(tenant, [])
        case "objective_not_allowed":
            return f"{whose}.objectives", access.objectives.get(tenant, [])
        case "media_not_allowed":
            return "allowedMediaDomains", sorted(access.media_hosts)
        case "model_not_found":
            return "models[].name", list(config.models)
    return None


def _path(rule: Rule, record: RequestRecord, config: RouterConfig) -> str:
    model, key = config.models[record.model], rule.key

    def under(written: str, overrides: frozenset[str], path: str) -> str:
        return f"models[name={record.model}].{path}" if written in overrides else path

    objective, limits = f"objectives[name={record.objective}]", f"tenants[name={record.tenant}]"
    match rule.scope:
        case "caller":
            return f"header {TTL_HEADER}"
        case "tenant":
            return f"{limits}.limits.{key}"
        case "tenant-objective":
            return f"{limits}.limits.{objective}.{key}"
        case "objective":
            return under(record.objective or "", model.own_objectives, f"{objective}.{key}")
        case "band":
            band = model.flow_control.nearest_listed(record.priority)
            if band and _BAND_FIELDS[key] in band.model_fields_set:
                path = f"flowControl.priorityBands[priority={band.priority}].{key}"
                return under("priorityBands", model.own_keys, path)
    return under(key, model.own_keys, f"flowControl.{key}")


def _value(rule: Rule) -> int | str:
    if isinstance(rule.value, str):
        return rule.value
    if rule.key in _DURATIONS or rule.value == math.inf:
        return format_duration(rule.value)
    return int(rule.value)
