"""A query for usage, and the report that `/admin/usage` and `sluice usage` answer it with."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from typing import Any, Self

import msgspec

from policies.settings import suggest
from router.flow.config import NANOS
from router.usage.billing import (
    DailyTotals,
    GpuDay,
    Selection,
    Totals,
    TotalsKey,
    sum_by,
    without_keys,
)
from router.usage.dates import DateRange

DEFAULT_GROUPS = "day,tenant,model"
IDLE = "(idle)"  # stands for nobody, as the user of GPUs that served no token
_GROUPS = ("month", *TotalsKey._fields)
_FILTERS = ("tenant", "model", "key")
_PARAMETERS = ("on", "since", "until", *_FILTERS, "by")
_SECONDS_PER_HOUR = 3600

_Names = tuple[str, ...]
_Json = dict[str, Any]


@dataclass(frozen=True)
class UsageQuery:
    """Which totals a user asks for, and which attributes of `TotalsKey` to group them by."""

    selection: Selection
    by: _Names

    @classmethod
    def parse(cls, asked: Mapping[str, str | None]) -> Self:
        """Read a query from URL parameters or command options. Raises `ValueError` for a mistake.

        An unknown name is a mistake: ignoring a misspelt `since` would bill all months as one.
        """
        for name in asked.keys() - _PARAMETERS:
            raise ValueError(f"there is no parameter {name[:60]!r}; {suggest(name, _PARAMETERS)}")
        since, until = DateRange.parse(
            asked.get("on"), asked.get("since"), asked.get("until")
        ).days()
        by = _parse_groups(asked.get("by") or DEFAULT_GROUPS)
        keys_daily_from = (since if "day" in by else date.max) if "key" in by else None
        tenant, model, key = map(asked.get, _FILTERS)
        return cls(Selection(since, until, tenant, model, key, keys_daily_from), by)

    def parameters(self) -> dict[str, str]:
        """Return the query as URL parameters of `/admin/usage`."""
        given = asdict(self.selection) | {"by": ",".join(self.by)}
        return {name: str(given[name]) for name in _PARAMETERS if given.get(name) is not None}

    def report(self, daily: list[DailyTotals], gpu_days: Sequence[GpuDay] = ()) -> _Json:
        """Return the JSON report of the totals and the GPU time that `selection` has found."""
        keyless = without_keys(daily)
        # Unused GPUs are nobody's, so they show only in a report on everybody.
        everybody = self.selection.tenant is None and self.selection.key is None

        def each(field: str, with_idle: bool) -> _Json:
            lines = _lines(keyless, gpu_days, (field,), with_idle)
            return {name: line for (name,), line in lines.items()}

        rows = _lines(daily if "key" in self.by else keyless, gpu_days, self.by, everybody)
        return {
            "total": _lines(keyless, gpu_days, (), everybody).get((), _json(Totals(), 0)),
            "tenants": each("tenant", with_idle=False),
            "models": each("model", everybody),
            "days": each("day", everybody),
            "rows": [dict(zip(self.by, names, strict=True)) | row for names, row in rows.items()],
        }


def _lines(
    daily: list[DailyTotals], gpu_days: Sequence[GpuDay], by: _Names, with_idle: bool
) -> dict[_Names, _Json]:
    """Add up each group, with its share of its models' GPU time.

    A model's time is shared out by weighted tokens: within each day or month if `by` has one, and
    otherwise over the whole period.
    """
    pool_by = ("model", *(name for name in ("month", "day") if name in by))
    pools = defaultdict[_Names, list[float]](lambda: [0, 0, 0])
    idle: dict[_Names, TotalsKey] = {}
    for day, model, *figures in gpu_days:
        nobody = TotalsKey(day, IDLE, model, "")
        pool = _names(nobody, pool_by)
        idle[pool] = nobody
        pools[pool] = [total + figure for total, figure in zip(pools[pool], figures, strict=True)]

    sums: dict[_Names, Totals] = {}
    seconds = defaultdict[_Names, float](float)
    for names, totals in sum_by(daily, (*by, *pool_by)).items():
        group, pool = names[: len(by)], names[len(by) :]
        sums[group] = sums[group] + totals if group in sums else totals
        held, weighted, tokens = pools[pool]
        if weighted:
            seconds[group] += held * totals.weighted_tokens / weighted
        elif tokens:  # its `tokenWeights` are 0
            seconds[group] += held * (totals.input_tokens + totals.output_tokens) / tokens
    for pool, (held, _, tokens) in pools.items():
        if with_idle and held and not tokens:
            group = _names(idle[pool], by)
            sums.setdefault(group, Totals())
            seconds[group] += held
    return {group: _json(sums[group], seconds[group]) for group in sorted(sums)}


def _names(line: TotalsKey, by: _Names) -> _Names:
    return tuple(getattr(line, name) for name in by)


def _parse_groups(text: str) -> _Names:
    """Read a list such as "Day, tenants" as attributes of `TotalsKey`, each once."""
    names = [name.removesuffix("s") for name in re.findall(r"[^\s,]+", text.lower())]
    for name in names or [""]:
        if name not in _GROUPS:
            raise ValueError(f"cannot group by {name[:60]!r}; {suggest(name, _GROUPS)}")
    if "key" in names and "tenant" not in names:  # two tenants may have keys of one name
        names.insert(names.index("key"), "tenant")
    return tuple(dict.fromkeys(names))


def _json(totals: Totals, gpu_seconds: float) -> _Json:
    fields: _Json = msgspec.to_builtins(totals)
    fields["cost"] = fields.pop("costNanos") / NANOS
    fields["gpuHours"] = round(gpu_seconds / _SECONDS_PER_HOUR, 6)
    return fields
