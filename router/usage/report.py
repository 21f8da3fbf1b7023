"""Totals as `/admin/usage` and `sluice usage` give them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec
from msgspec.structs import astuple

from policies.settings import suggest
from router.usage.database import Line, Selection, Totals, TotalsKey
from router.usage.dates import DateRange

DEFAULT_GROUPS = "day,tenant,model"
_PARAMETERS = ("on", "since", "until", "tenant", "model", "by")


@dataclass(frozen=True)
class UsageQuery:
    selection: Selection
    by: tuple[str, ...]

    @classmethod
    def parse(cls, asked: Mapping[str, str | None]) -> Self:
        """A misspelt filter is an error, or it would bill one month for all of them."""
        for name in asked.keys() - _PARAMETERS:
            raise ValueError(f"there is no parameter {name[:60]!r}; {suggest(name, _PARAMETERS)}")
        days = DateRange.chosen(asked.get("on"), asked.get("since"), asked.get("until")).days()
        selection = Selection(*days, asked.get("tenant"), asked.get("model"))
        return cls(selection, _groups(asked.get("by") or DEFAULT_GROUPS))

    def parameters(self) -> dict[str, str]:
        given = asdict(self.selection) | {"by": ",".join(self.by)}
        return {name: str(value) for name, value in given.items() if value is not None}

    def report(self, lines: list[Line]) -> dict[str, Any]:
        def each(name: str) -> dict[str, Any]:
            return {key: _json(totals) for (key,), totals in group(lines, [name]).items()}

        rows = group(lines, self.by).items()
        return {
            "total": _json(group(lines, ()).get((), Totals())),
            "tenants": each("tenant"),
            "models": each("model"),
            "days": each("day"),
            "rows": [dict(zip(self.by, key, strict=True)) | _json(sums) for key, sums in rows],
        }


def group(lines: Iterable[Line], by: Sequence[str]) -> dict[tuple[str, ...], Totals]:
    places = [TotalsKey._fields.index(name) for name in by]
    members = defaultdict(list)
    for key, totals in lines:
        members[tuple(key[place] for place in places)].append(astuple(totals))
    return {key: Totals(*map(sum, zip(*members[key], strict=True))) for key in sorted(members)}


def _groups(text: str) -> tuple[str, ...]:
    names = [name.removesuffix("s") for name in re.findall(r"[^\s,]+", text.lower())]
    for name in names or [""]:
        if name not in TotalsKey._fields:
            raise ValueError(f"cannot group by {name[:60]!r}; {suggest(name, TotalsKey._fields)}")
    return tuple(dict.fromkeys(names))


def _json(totals: Totals) -> dict[str, int]:
    fields: dict[str, int] = msgspec.to_builtins(totals)
    return fields
