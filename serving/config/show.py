"""The config as it is shown to people: with its defaults, and without its secrets."""

import json
from collections.abc import Iterator
from typing import Any

from router.config.keys import brief
from router.config.routing import RoutedModel
from router.config.secrets import HIDDEN, SECRET_NAME
from serving.config.model import KEYS_FOR_ENDPOINTS, Model
from serving.config.root import Config


def effective(config: Config) -> Any:
    """Every setting in force, and none that does not apply."""
    return _hide_secrets(_settings(config))


def differences(old: Config, new: Config) -> list[str]:
    return list(_differences("", _settings(old), _settings(new)))


def _settings(config: Config) -> dict[str, Any]:
    shown = config.model_dump(mode="json", exclude_none=True)
    shown["device"] = config.resolve_device()
    routing = config.routing().models
    shown["models"] = [_model_settings(model, routing[model.name]) for model in config.models]
    for tenant in shown["tenants"]:
        if not tenant["keys"]:
            del tenant["keys"]
    return shown


def _model_settings(model: Model, routed: RoutedModel) -> dict[str, Any]:
    merged = model.model_copy(update={"flow_control": routed.flow_control})
    shown = merged.model_dump(mode="json", exclude_none=True)
    if not model.flow_control.model_fields_set:
        del shown["flowControl"]
    for role in shown["roles"]:
        if "command" in role:
            del role["engine"]
        if not role["workerReplicas"]:
            del role["worker"]
        if not model.rolls_by_role:
            del role["partition"]
    if model.rolls_by_role:
        del shown["rolloutStrategy"]["rollingUpdateConfiguration"]
    return {key: shown[key] for key in shown if not model.endpoints or key in KEYS_FOR_ENDPOINTS}


def _hide_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):  # a reference is not itself a secret
        return {name: _hide_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_hide_secrets(item) for item in value]
    return HIDDEN if value and SECRET_NAME.search(key) else value


def _differences(path: str, old: Any, new: Any, key: str = "") -> Iterator[str]:
    if key != "plugins":  # their order matters
        old, new = _by_name(old), _by_name(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{path}.{name}", old.get(name), new.get(name), name)
    elif key == "keys" and path.startswith(".tenants."):  # too long to show side by side
        was, now = set(old or ()), set(new or ())
        yield from (f"{path[1:]}: added {brief(each)}" for each in sorted(now - was))
        yield from (f"{path[1:]}: removed {brief(each)}" for each in sorted(was - now))
    elif old != new:
        before, after = (_brief(_hide_secrets(value, key)) for value in (old, new))
        change = f"{before} -> {after}"
        if old is None or new is None:
            change = f"added {after}" if old is None else "removed"
        yield f"{path[1:]}: {change}"


def _by_name(value: Any) -> Any:
    """So that inserting an item does not show as a change to all that follow it."""
    if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
        return {item["name"]: item for item in value}
    return value


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
