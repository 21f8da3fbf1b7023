"""The ledger's file: its format, and how it is opened."""

import contextlib
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

FILE_NAME = "usage.db"
VERSION = 1
APPLICATION = int.from_bytes(b"SLUI")
LOCK_WAIT = 0.5

# Users keep these files. Any change needs a new VERSION, and a step up to it from this one.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
);
CREATE TABLE IF NOT EXISTS days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""

# A commit then outlives the process at once, and the machine from the next checkpoint.
_WRITING = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 8388608;
"""


class LedgerError(Exception):
    """The file cannot be used, for the reason given."""


class Corrupt(LedgerError):
    pass


def ledger_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / FILE_NAME


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorname", "")
        corrupt = code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        raise (Corrupt if corrupt else LedgerError)(f"{path}: {error}") from error
    except OSError as error:
        raise LedgerError(f"{path}: {error.strerror}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Safe beside a running app, and after one that was killed."""
    with explained(path):
        if stat.S_ISDIR(path.stat().st_mode):
            raise LedgerError(f"{path} is a folder; name the {FILE_NAME} of an app")
        with contextlib.closing(connect(path, "ro")) as db:
            if not _has_tables(db, path):
                raise LedgerError(f"{path} is empty")
            yield db


def open_for_writing(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    # A file that is not ours to write is never opened for it, as even that may change it. But
    # only a writer can undo the journal of a first start that was killed.
    interrupted = Path(f"{path}-journal").exists()
    with contextlib.closing(connect(path, "rw" if interrupted else "ro")) as db:
        script = _WRITING if _has_tables(db, path) else _SCHEMA + _WRITING
    with contextlib.ExitStack() as on_error:
        db = on_error.enter_context(contextlib.closing(connect(path, "rw")))
        db.executescript(script)
        on_error.pop_all()
    return db


def connect(path: Path, mode: str) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(address, timeout=LOCK_WAIT, uri=True, check_same_thread=False)


def _has_tables(db: sqlite3.Connection, path: Path) -> bool:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION and (tables or application or version):
        raise LedgerError(f"{path} is a database, but not a usage ledger")
    if version > VERSION:
        raise LedgerError(
            f"{path} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade Sluice, or move the file away"
        )
    return bool(tables)
