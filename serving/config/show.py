"""Shows a config, or what differs between two, with defaults filled in and secrets hidden."""

import json
from collections.abc import Iterator
from typing import Any

from router.config.keys import short_hash
from router.config.routing import RoutedModel
from router.config.secrets import HIDDEN, SECRET_NAME
from serving.config.model import KEYS_FOR_ENDPOINTS, Model
from serving.config.root import Config

MAX_VALUE_WIDTH = 80  # characters of one value in a list of differences


def effective(config: Config) -> Any:
    """Return every setting that is in force, as JSON data, and none that does not apply."""
    shown = _settings(config)
    if config.isolate_prefix_caches is None and not shown["isolatePrefixCaches"]:
        del shown["isolatePrefixCaches"]  # or a copy that later gains keys would share caches
    return _hide_secrets(shown)


def differences(old: Config, new: Config) -> list[str]:
    """Return a line for each setting that differs, such as `tenants.a.weight: 1.0 -> 2.0`."""
    return list(_differences("", _settings(old), _settings(new)))


def _settings(config: Config) -> dict[str, Any]:
    shown = config.model_dump(mode="json", exclude_none=True)
    shown["device"] = config.resolve_device()
    routing = config.routing()
    shown["isolatePrefixCaches"] = routing.access.isolate_prefix_caches
    shown["models"] = [_model_settings(each, routing.models[each.name]) for each in config.models]
    for tenant in shown["tenants"]:
        if not tenant["keys"]:
            del tenant["keys"]
    return shown


def _model_settings(model: Model, routed: RoutedModel) -> dict[str, Any]:
    """Return one model's settings, less the keys that have no effect on it."""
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
    if model.endpoints:
        return {key: value for key, value in shown.items() if key in KEYS_FOR_ENDPOINTS}
    return shown


def _hide_secrets(value: Any, key: str = "") -> Any:
    """Return the value with `<hidden>` in place of whatever is under a key named like a secret."""
    if isinstance(value, dict):  # a reference, such as {fromEnv: NAME}, is not itself a secret
        return {name: _hide_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_hide_secrets(item) for item in value]
    return HIDDEN if value and SECRET_NAME.search(key) else value


def _differences(path: str, old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yield the differences at and below `path`, which starts with a dot and ends with `key`."""
    if key != "plugins":  # the order of plugins matters
        old, new = _by_name(old), _by_name(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{path}.{name}", old.get(name), new.get(name), name)
    elif key == "keys" and path.startswith(".tenants."):  # hashes are too long to show side by side
        old_keys = set(old or ())
        new_keys = set(new or ())
        yield from (f"{path[1:]}: added {short_hash(each)}" for each in sorted(new_keys - old_keys))
        yield from (
            f"{path[1:]}: removed {short_hash(each)}" for each in sorted(old_keys - new_keys)
        )
    elif old != new:
        yield f"{path[1:]}: {_describe_change(old, new, key)}"


def _describe_change(old: Any, new: Any, key: str) -> str:
    if new is None:
        return "removed"
    after = _shortened(_hide_secrets(new, key))
    if old is None:
        return f"added {after}"
    return f"{_shortened(_hide_secrets(old, key))} -> {after}"


def _by_name(value: Any) -> Any:
    """Key a list of named items by name, so that inserting one does not change all that follow."""
    if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
        return {item["name"]: item for item in value}
    return value


def _shortened(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_WIDTH else text[: MAX_VALUE_WIDTH - 3] + "..."
