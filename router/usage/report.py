"""A query for usage, and the report that `/admin/usage` and `sluice usage` answer it with.

SQLite adds the report up and writes its JSON. It does so without the GIL, so a bill of very many
rows holds up none of the Router's decisions.
"""

import re
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Self

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from policies.settings import suggest
from router.flow.config import NANOS
from router.usage.billing import DailyTotals, Selection, Totals, TotalsKey
from router.usage.dates import DateRange

DEFAULT_GROUPS = "day,tenant,model"
IDLE = "(idle)"  # stands for nobody, as the user of GPUs that served no token
MAX_ROWS = 500_000  # of a report, which then takes about 130 MB
_GROUPS = ("month", *TotalsKey._fields)
_FILTERS = ("tenant", "model", "key")
_PARAMETERS = ("on", "since", "until", *_FILTERS, "by")

_Names = tuple[str, ...]


class ReportTooLong(ValueError):
    """A report would have more than `MAX_ROWS` rows."""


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
        tenant, model, key = map(asked.get, _FILTERS)
        return cls(Selection(since, until, tenant, model, key), by)

    def parameters(self) -> dict[str, str]:
        """Return the query as URL parameters of `/admin/usage`."""
        given = asdict(self.selection) | {"by": ",".join(self.by)}
        return {name: str(given[name]) for name in _PARAMETERS if given.get(name) is not None}

    def report(
        self, db: sqlite3.Connection, unwritten: Iterable[DailyTotals] = ()
    ) -> dict[str, Raw]:
        """Return each part of the report as JSON. Call it inside a transaction, so that they agree.

        It covers the file's totals and the `unwritten`.
        """
        selection = self.selection
        lines = [(*line, *astuple(totals)) for line, totals in unwritten]
        values = asdict(selection) | {"since": str(selection.since), "until": str(selection.until)}
        values["unwritten"] = msgspec.json.encode(lines).decode()
        # Unused GPUs are nobody's, so they show only in a report on everybody.
        everybody = selection.tenant is None and selection.key is None

        def part(json: str, by: _Names, with_idle: bool = everybody) -> Raw:
            groups = _groups_sql(selection, by, with_idle)
            query = f"SELECT count(*), CAST({json} AS BLOB) FROM ({groups} LIMIT {MAX_ROWS + 1})"
            count, found = db.execute(query, values).fetchone()
            if count > MAX_ROWS:
                raise ReportTooLong(
                    f"that report has over {MAX_ROWS:,} rows; choose fewer days, or one tenant"
                )
            return Raw(found)

        def each(name: str, with_idle: bool = everybody) -> Raw:
            return part(f"json_group_object({name}, json_object({_FIGURES}))", (name,), with_idle)

        names = "".join(f"'{name}', {name}, " for name in self.by)
        rows = part(f"json_group_array(json_object({names}{_FIGURES}))", self.by)
        return {
            "total": part(f"json_object({_FIGURES})", ()),
            "tenants": each("tenant", with_idle=False),
            "models": each("model"),
            "days": each("day"),
            "rows": rows,
        }


def _parse_groups(text: str) -> _Names:
    """Read a list such as "Day, tenants" as attributes of `TotalsKey`, each once."""
    names = [name.removesuffix("s") for name in re.findall(r"[^\s,]+", text.lower())]
    for name in names or [""]:
        if name not in _GROUPS:
            raise ValueError(f"cannot group by {name[:60]!r}; {suggest(name, _GROUPS)}")
    if "key" in names and "tenant" not in names:  # two tenants may have keys of one name
        names.insert(names.index("key"), "tenant")
    return tuple(dict.fromkeys(names))


# The SQL of a report. Only the names in `_GROUPS` and `_FILTERS` go into its text.

_SUMMED = Totals.__struct_fields__
_LINE = ", ".join((*TotalsKey._fields, *_SUMMED))
_SUMMED_COLUMNS = ", ".join(_SUMMED)
# Where `sum` would fail, `total` only rounds. It is exact up to 9e15.
_TOTALS = ", ".join(f"total({column}) AS {column}" for column in _SUMMED)
_FIGURES = ", ".join(
    [
        *(
            f"'{field.encode_name}', CAST({field.name} AS INTEGER)"
            for field in msgspec.structs.fields(Totals)
            if field.name != "cost_nanos"
        ),
        f"'cost', json(printf('%.9f', cost_nanos / {NANOS}))",
        "'gpuHours', round(max(gpu_seconds, 0.0) / 3600, 6)",
    ]
)
_IN_PERIOD = "day BETWEEN :since AND :until"
_UNWRITTEN = "SELECT {} FROM json_each(:unwritten)".format(
    ", ".join(f"json_extract(value, '$[{n}]')" for n in range(len(TotalsKey._fields + _SUMMED)))
)


def _groups_sql(selection: Selection, by: _Names, with_idle: bool) -> str:
    """Return SQL for each group's totals and its share of its models' GPU time, in order.

    A model's time is shared out by weighted tokens: within each day or month if `by` has one, and
    otherwise over the whole period. Each of those is a pool.
    """
    period = f"substr(day, 1, {10 if 'day' in by else 7 if 'month' in by else 0})"
    names = "".join(f"{'substr(day, 1, 7) AS ' * (name == 'month')}{name}, " for name in by)
    order = ", ".join(by)
    # Lines that cancel out may leave a rounding error in their seconds.
    is_used = "total(requests) > 0 OR total(seconds) > 0.001"
    grouping = f"GROUP BY {order} HAVING {is_used} ORDER BY {order}"
    idle = f"""
        UNION ALL SELECT first_day, '{IDLE}', model, '', '', {"0, " * len(_SUMMED)} held
        FROM pools WHERE NOT tokens AND model = ifnull(:model, model)
    """
    return f"""
        WITH unwritten({_LINE}) AS ({_UNWRITTEN}), {_lines_sql(selection, by)},
        pools AS (
            SELECT model, {period} AS period, min(day) AS first_day, total(gpu_seconds) AS held,
                total(weighted) AS weighted, total(tokens) AS tokens
            FROM (
                SELECT day, model, gpu_seconds, 0 AS weighted, 0 AS tokens FROM gpu_days UNION ALL
                SELECT day, model, 0, weighted_tokens, input_tokens + output_tokens FROM days
                UNION ALL
                SELECT day, model, 0, weighted_tokens, input_tokens + output_tokens FROM unwritten
            )
            WHERE {_IN_PERIOD} GROUP BY model, period
        ),
        shares AS (
            SELECT lines.*, ifnull(CASE WHEN weighted THEN held * weighted_tokens / weighted
                ELSE held * (input_tokens + output_tokens) / tokens END, 0) AS seconds
            FROM lines LEFT JOIN pools ON (pools.model, period) = (lines.model, {period})
            {idle if with_idle else ""}
        )
        SELECT {names}{_TOTALS}, total(seconds) AS gpu_seconds FROM shares {grouping if by else ""}
    """


def _lines_sql(selection: Selection, by: _Names) -> str:
    """Return SQL that defines `lines`, which add up to the selected totals. Some are negative."""
    filters = [f"{name} = :{name}" for name in _FILTERS if getattr(selection, name) is not None]
    chosen = " AND ".join([_IN_PERIOD, *filters])
    keyed = (
        f"key_days WHERE {chosen} AND month BETWEEN substr(:since, 1, 7) AND substr(:until, 1, 7)"
    )
    if "day" in by:
        keyed = f"SELECT {_LINE} FROM {keyed}"
    else:  # this follows the table's order, so it needs no sorting
        keyed = f"""
            SELECT min(day), tenant, model, objective, key, {_TOTALS} FROM {keyed}
            GROUP BY month, tenant, key, model, objective
        """
    keyless = "day, tenant, model, objective, ''"
    sources = [f"SELECT * FROM unwritten WHERE {chosen}"]
    if selection.key is not None or "key" in by:
        sources.append("SELECT * FROM keyed")
    if selection.key is None:
        sources.append(f"SELECT {keyless}, {_SUMMED_COLUMNS} FROM days WHERE {chosen}")
    if selection.key is None and "key" in by:  # `days` has what the keys used, too
        less = ", ".join(f"-total({column})" for column in _SUMMED)
        sources.append(f"SELECT {keyless}, {less} FROM keyed GROUP BY 1, 2, 3, 4")
    return f"keyed({_LINE}) AS ({keyed}), lines({_LINE}) AS ({' UNION ALL '.join(sources)})"
