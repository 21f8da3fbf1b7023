"""Totals as `/admin/usage` and `sluice usage` give them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from policies.settings import suggest
from router.usage.rows import Key, Line, Totals

DEFAULT_GROUPS = "day,tenant,model"


def parse_groups(text: str) -> tuple[str, ...]:
    names = [name.removesuffix("s") for name in re.findall(r"[^\s,]+", text.lower())]
    for name in names or [""]:
        if name not in Key._fields:
            raise ValueError(f"cannot group by {name[:60]!r}; {suggest(name, Key._fields)}")
    return tuple(dict.fromkeys(names))


def group(lines: Iterable[Line], by: Sequence[str]) -> dict[tuple[str, ...], Totals]:
    places = [Key._fields.index(name) for name in by]
    members = defaultdict(list)
    for key, totals in lines:
        members[tuple(key[place] for place in places)].append(astuple(totals))
    return {key: Totals(*map(sum, zip(*members[key], strict=True))) for key in sorted(members)}


def report(lines: list[Line], by: Sequence[str]) -> dict[str, Any]:
    def each(name: str) -> dict[str, Any]:
        return {key: _json(totals) for (key,), totals in group(lines, [name]).items()}

    grouped = group(lines, by).items()
    return {
        "total": _json(group(lines, ()).get((), Totals())),
        "tenants": each("tenant"),
        "models": each("model"),
        "days": each("day"),
        "rows": [dict(zip(by, key, strict=True)) | _json(totals) for key, totals in grouped],
    }


def _json(totals: Totals) -> dict[str, int]:
    fields: dict[str, int] = msgspec.to_builtins(totals)
    return fields
