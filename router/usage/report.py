"""A query for usage, and the report that `/admin/usage` and `sluice usage` answer it with."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec

from policies.settings import suggest
from router.usage.billing import DailyTotals, Selection, Totals, TotalsKey, sum_by
from router.usage.dates import DateRange

DEFAULT_GROUPS = "day,tenant,model"
_PARAMETERS = ("on", "since", "until", "tenant", "model", "by")


@dataclass(frozen=True)
class UsageQuery:
    """Which totals a user asks for, and which fields of `TotalsKey` to group them by."""

    selection: Selection
    by: tuple[str, ...]

    @classmethod
    def parse(cls, asked: Mapping[str, str | None]) -> Self:
        """Read a query from URL parameters or command options. Raises `ValueError` for a mistake.

        An unknown name is a mistake: ignoring a misspelt `since` would bill all months as one.
        """
        for name in asked.keys() - _PARAMETERS:
            raise ValueError(f"there is no parameter {name[:60]!r}; {suggest(name, _PARAMETERS)}")
        period = DateRange.parse(asked.get("on"), asked.get("since"), asked.get("until"))
        selection = Selection(*period.days(), asked.get("tenant"), asked.get("model"))
        return cls(selection, _parse_groups(asked.get("by") or DEFAULT_GROUPS))

    def parameters(self) -> dict[str, str]:
        """Return the query as URL parameters of `/admin/usage`."""
        given = asdict(self.selection) | {"by": ",".join(self.by)}
        return {name: str(value) for name, value in given.items() if value is not None}

    def report(self, daily: list[DailyTotals]) -> dict[str, Any]:
        """Return the JSON report of the daily totals that `selection` has found."""

        def totals_by(field: str) -> dict[str, Any]:
            return {name: _json(totals) for (name,), totals in sum_by(daily, [field]).items()}

        rows = sum_by(daily, self.by).items()
        return {
            "total": _json(sum_by(daily, ()).get((), Totals())),
            "tenants": totals_by("tenant"),
            "models": totals_by("model"),
            "days": totals_by("day"),
            "rows": [dict(zip(self.by, key, strict=True)) | _json(sums) for key, sums in rows],
        }


def _parse_groups(text: str) -> tuple[str, ...]:
    """Read a list such as "Day, tenants" as fields of `TotalsKey`, each once."""
    names = [name.removesuffix("s") for name in re.findall(r"[^\s,]+", text.lower())]
    for name in names or [""]:
        if name not in TotalsKey._fields:
            raise ValueError(f"cannot group by {name[:60]!r}; {suggest(name, TotalsKey._fields)}")
    return tuple(dict.fromkeys(names))


def _json(totals: Totals) -> dict[str, int]:
    fields: dict[str, int] = msgspec.to_builtins(totals)
    return fields
