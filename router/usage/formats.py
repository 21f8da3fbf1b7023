"""The formats of usage.db, and the steps from each to the next.

Users keep these files. So any change to the tables needs a new `VERSION`, and a step up to it. A
new file takes the same steps as an old one.
"""

import sqlite3

from router.flow.config import DEFAULT_TARIFF, Tariff
from router.usage.billing import Tariffs

VERSION = 2
APPLICATION_ID = int.from_bytes(b"SLUI")

_FORMAT_1 = f"""
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
);
CREATE TABLE days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
CREATE TABLE listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID}
"""
# Format 2 only adds. So its step rewrites no request, and the Router that a deploy is replacing can
# go on writing as it did.
_COLUMNS_OF_2 = """
ALTER TABLE requests ADD COLUMN key TEXT;
ALTER TABLE requests ADD COLUMN batch TEXT;
ALTER TABLE requests ADD COLUMN asked_for TEXT;
ALTER TABLE requests ADD COLUMN weighted_tokens INTEGER;
ALTER TABLE requests ADD COLUMN cost_nanos INTEGER DEFAULT 0;
ALTER TABLE days ADD COLUMN weighted_tokens INTEGER DEFAULT 0;
ALTER TABLE days ADD COLUMN cost_nanos INTEGER DEFAULT 0
"""
# The order of `key_days` lets a month be summed by key with no sorting.
_TABLES_OF_2 = """
CREATE TABLE key_days (
    month TEXT, day TEXT, tenant TEXT, model TEXT, objective TEXT, key TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER, weighted_tokens INTEGER, cost_nanos INTEGER,
    PRIMARY KEY (month, tenant, key, model, objective, day)
) WITHOUT ROWID;
CREATE TABLE keys (tenant TEXT, key TEXT, last_used REAL, PRIMARY KEY (tenant, key)) WITHOUT ROWID;
CREATE TABLE gpu_days (
    day TEXT, model TEXT, gpu_seconds REAL, until REAL, PRIMARY KEY (day, model)
) WITHOUT ROWID
"""


def step_up(db: sqlite3.Connection, version: int, tariffs: Tariffs) -> None:
    """Take a file from its format, or from 0 if it is empty, to the current one."""
    scripts = [_FORMAT_1, f"{_COLUMNS_OF_2};{_TABLES_OF_2}"][version:]
    for statement in ";".join(scripts).split(";"):  # `executescript` would commit
        db.execute(statement)
    if version == 1:
        _weigh_format_1(db, tariffs)
    db.execute(f"PRAGMA user_version = {VERSION}")


def _weigh_format_1(db: sqlite3.Connection, tariffs: Tariffs) -> None:
    """Fix the weighted tokens of the old totals, and of whatever the old Router has yet to add."""
    db.execute(f"UPDATE days SET weighted_tokens = {weighted_sql('days', tariffs)}")
    db.execute(
        f"""
        CREATE TRIGGER weigh_format_1 AFTER INSERT ON requests WHEN new.weighted_tokens IS NULL
        BEGIN
            UPDATE days SET weighted_tokens = weighted_tokens + {weighted_sql("new", tariffs)}
            WHERE day = date(CAST(new.ended AS INTEGER), 'unixepoch')
            AND (tenant, model, objective) = (new.tenant, new.model, new.objective);
        END
        """
    )


def show_as_format_2(db: sqlite3.Connection, tariffs: Tariffs) -> None:
    """Lay views and empty tables over a file of format 1. They last as long as the connection."""
    db.executescript(
        f"""
        PRAGMA temp_store = MEMORY;
        CREATE TEMP VIEW days AS SELECT *, {weighted_sql("old", tariffs)} AS weighted_tokens,
            0 AS cost_nanos FROM main.days AS old;
        CREATE TEMP VIEW requests AS SELECT *, NULL AS key, NULL AS batch, NULL AS asked_for,
            NULL AS weighted_tokens, 0 AS cost_nanos FROM main.requests;
        {_TABLES_OF_2.replace("CREATE", "CREATE TEMP")}
        """
    )


def weighted_sql(row: str, tariffs: Tariffs) -> str:
    """Return SQL for the weighted tokens of a row. A view or a trigger can take no parameters."""

    def weighed(tariff: Tariff) -> str:
        weights = tariff.weights
        return f"{weights.input} * {row}.input_tokens + {weights.output} * {row}.output_tokens"

    cases = [
        f"WHEN hex({row}.model) = '{model.encode().hex().upper()}' THEN {weighed(tariff)}"
        for model, tariff in tariffs.items()
        if tariff.weights != DEFAULT_TARIFF.weights
    ]
    return (
        f"CAST(round(CASE {' '.join(cases)} WHEN 1 THEN {weighed(DEFAULT_TARIFF)} END) AS INTEGER)"
    )
