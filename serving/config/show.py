"""Shows a config, or what differs between two, with defaults filled in and secrets hidden."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

from router.config.keys import short_hash
from router.config.routing import RoutedModel
from serving.config.model import KEYS_FOR_ENDPOINTS, Model
from serving.config.root import Config
from serving.config.secrets import without_secrets

MAX_VALUE_WIDTH = 80  # characters of one value in a list of differences
# Of a longer value, only the places that differ are shown.
MAX_PLACES = 4
CONTEXT_WORDS = 2
MAX_WORDS_COMPARED = 500  # from the first difference on, as comparing takes quadratic time
_WORD = re.compile(r"[^\s,]{1,24}[\s,]{0,2}|[\s,]")

Json = dict[str, Any]


class Change(NamedTuple):
    """One setting that differs between two configs."""

    path: tuple[str, ...]  # an item of a list goes by its name
    line: str  # such as `tenants.a.weight: 1.0 -> 2.0`


def effective(config: Config) -> Any:
    """Return every setting that is in force, as JSON data, and none that does not apply."""
    shown = _settings(config)
    if config.isolate_prefix_caches is None and not shown["isolatePrefixCaches"]:
        del shown["isolatePrefixCaches"]  # or a copy that later gains keys would share caches
    return without_secrets(shown)


def differences(old: Config, new: Config) -> list[str]:
    """Return a line for each setting that differs."""
    return [change.line for change in changes(old, new)]


def changes(old: Config, new: Config) -> list[Change]:
    return list(_changes((), _settings(old), _settings(new)))


def distance(old: Json, new: Json) -> int:
    """Return in how many places two configs differ, as they were written."""
    return sum(1 for _ in _changes((), old, new))


def abridged(lines: list[str], most: int) -> list[str]:
    """Return the first lines, and a count of the rest."""
    rest = len(lines) - most
    return [*lines[:most], f"and {rest:,} more"] if rest > 0 else lines


def _settings(config: Config) -> Json:
    shown = config.model_dump(mode="json", exclude_none=True)
    shown["device"] = config.resolve_device()
    routing = config.routing()
    shown["isolatePrefixCaches"] = routing.access.isolate_prefix_caches
    shown["models"] = [_model_settings(each, routing.models[each.name]) for each in config.models]
    for tenant in shown["tenants"]:
        if not tenant["keys"]:
            del tenant["keys"]
    return shown


def _model_settings(model: Model, routed: RoutedModel) -> Json:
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


def _changes(path: tuple[str, ...], old: Any, new: Any) -> Iterator[Change]:
    """Yield the changes at and below `path`."""
    if old == new:
        return
    if len(path) == 3 and path[::2] == ("tenants", "keys"):
        yield from _key_changes(path, _by_hash(old), _by_hash(new))
        return
    if path[-1:] != ("plugins",):  # the order of plugins matters
        old, new = _by_name(old), _by_name(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes((*path, str(name)), old.get(name), new.get(name))
    else:
        yield Change(path, f"{'.'.join(path)}: {_describe(old, new, path[-1])}")


def _key_changes(path: tuple[str, ...], old: Json, new: Json) -> Iterator[Change]:
    """Yield the changes to a tenant's keys, each of which is named and not shown."""
    for key_hash in new | old:
        key = new.get(key_hash) or old[key_hash]
        name = key.get("name") or short_hash(key_hash)
        if key_hash in old and key_hash in new:
            yield from _changes((*path, name), old[key_hash], new[key_hash])
        else:
            verb = "added" if key_hash in new else "removed"
            yield Change((*path, name), f"{'.'.join(path)}: {verb} {name}")


def _by_hash(keys: list[Any] | None) -> Json:
    entries = (key if isinstance(key, dict) else {"hash": key} for key in keys or ())
    return {entry["hash"]: entry for entry in entries}


def _by_name(value: Any) -> Any:
    """Key a list of named items by name, so that inserting one does not change all that follow."""
    if isinstance(value, list) and all(isinstance(item, dict) and "name" in item for item in value):
        return {item["name"]: item for item in value}
    return value


def _describe(old: Any, new: Any, key: str) -> str:
    if new is None:
        return "removed"
    before, after = (json.dumps(without_secrets(v, key), ensure_ascii=False) for v in (old, new))
    if old is None:
        return f"added {_shortened(after)}"
    if max(len(before), len(after)) <= MAX_VALUE_WIDTH:
        return f"{before} -> {after}"
    return "; ".join(_differing_parts(before, after)) or "a secret in it differs"


def _differing_parts(before: str, after: str) -> Iterator[str]:
    """Yield the first few places where two long texts differ, each with a little on both sides."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    first_to_differ = next((i for i, (a, b) in enumerate(zip_longest(old, new)) if a != b), 0)
    start = max(first_to_differ - CONTEXT_WORDS, 0)
    end = start + MAX_WORDS_COMPARED
    matcher = SequenceMatcher(None, old[start:end], new[start:end], autojunk=False)

    def part(words: list[str], first: int, last: int) -> str:
        first, last = start + first, start + last
        text = _shortened("".join(words[first:last]).strip())
        return f"{'...' if first else ''}{text}{'...' if last < len(words) else ''}"

    places = list(matcher.get_grouped_opcodes(CONTEXT_WORDS))
    for place in places[:MAX_PLACES]:
        (_, old_first, _, new_first, _), (_, _, old_last, _, new_last) = place[0], place[-1]
        yield f"{part(old, old_first, old_last)} -> {part(new, new_first, new_last)}"
    if places[MAX_PLACES:] or old[end:] != new[end:]:
        yield "and more"


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_VALUE_WIDTH else text[: MAX_VALUE_WIDTH - 3] + "..."
