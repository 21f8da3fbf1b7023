"""The folder that holds every file and job of an app: its format, and all that is written to it.

`batches.db` lists the files and the jobs, and holds the bills that the ledger has yet to confirm.
`files/` has their contents, and the index of each running job. Prompts and answers are only there,
so to unlink a file is to delete them.

Contents reach the disk before the transaction that counts them. Whatever no row accounts for is
left from a crash, and is removed or written over.
"""

import asyncio
import contextlib
import fcntl
import functools
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, ParamSpec, TypeVar

import msgspec

from router.batches.records import KEEP_SECONDS, File, Job
from router.request.record import RequestRecord

VERSION = 1
DISK_RESERVE = 256 * 2**20  # bytes left free, so that the ledger and the keys can still be written

# Users keep this file. Any change to these tables, or to a record but for a new field with a
# default, needs a new VERSION and a step up to it.
_SCHEMA = f"""
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE IF NOT EXISTS files (
    id TEXT PRIMARY KEY, tenant TEXT, filename TEXT, purpose TEXT, size INTEGER,
    created_at INTEGER, expires_at INTEGER
);
CREATE INDEX IF NOT EXISTS files_by_tenant ON files (tenant, id);
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, tenant TEXT, input_file_id TEXT, ended_at INTEGER, job BLOB
);
CREATE INDEX IF NOT EXISTS jobs_by_tenant ON jobs (tenant, id);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (ended_at);
CREATE TABLE IF NOT EXISTS bills (id INTEGER PRIMARY KEY AUTOINCREMENT, records BLOB);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_IN_USE = "SELECT input_file_id FROM jobs WHERE ended_at IS NULL"
_AFTER_EVERY_ID = "~"

_read_job = msgspec.json.Decoder(Job).decode
_read_records = msgspec.msgpack.Decoder(list[RequestRecord]).decode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class StoreError(Exception):
    """The folder cannot be used just now. The message says why, and names no path."""


def batches_folder(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "batches"


@contextlib.contextmanager
def as_store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The server's disk has failed: {error.strerror or error}.") from error
    except sqlite3.Error as error:
        raise StoreError(f"The server's batches.db has failed: {error}.") from error


def _in_thread(
    method: Callable[Concatenate["Store", Arguments], Result],
) -> Callable[Concatenate["Store", Arguments], Coroutine[Any, Any, Result]]:
    """Have a method run in the store's one thread, so that each call is a step by itself."""

    async def call(store: "Store", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        work = functools.partial(method, store, *args, **kwargs)
        with as_store_errors():
            return await asyncio.get_running_loop().run_in_executor(store._thread, work)

    return call


class Store:
    """An app's files and jobs. One process at a time has it open. A failure is a `StoreError`."""

    _db: sqlite3.Connection

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.used = Counter[str]()  # by tenant, the bytes of its files and of its jobs' results
        self._thread = ThreadPoolExecutor(1, "sluice-batches")
        self._held = contextlib.ExitStack()

    @_in_thread
    def open(self) -> bool:
        """Open the store, unless another process has it, as the old one does during a deploy."""
        for folder in (self.folder.parent, self.folder, self.folder / "files"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            lock = held.enter_context(open_private(self.folder / "lock"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            path = self.folder / "batches.db"
            open_private(path).close()
            self._db = held.enter_context(contextlib.closing(sqlite3.connect(path)))
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise StoreError(
                    f"The server's batches.db has format version {version}, and this release "
                    f"reads up to {VERSION}; upgrade Sluice."
                )
            self._db.executescript(_SCHEMA)
            self._take_stock()
            self._held = held.pop_all()
        return True

    @_in_thread
    def close(self) -> None:
        self._held.close()

    def path(self, name: str) -> Path:
        """Return where the contents of a file are, or by a job's id, its index."""
        return self.folder / "files" / name

    def check_room(self, more: float = 0, *, to_end_a_job: bool = False) -> None:
        """Raise unless the disk would keep its reserve with this many more bytes on it.

        Half of the reserve may go to end a job, since its files can then be deleted.
        """
        reserve = DISK_RESERVE / 2 if to_end_a_job else DISK_RESERVE
        with as_store_errors():
            if shutil.disk_usage(self.folder).free - more < reserve:
                raise StoreError("The server's disk is full.")

    # Files.

    @_in_thread
    def add_file(self, file: File) -> None:
        """List a file whose contents are on the disk."""
        self._sync_names()
        with self._db:
            self._insert_file(file)
        self.used[file.tenant] += file.size

    @_in_thread
    def file(self, tenant: str, file_id: str, now: float) -> File | None:
        found = self._files("tenant = ? AND id = ? AND expires_at > ?", tenant, file_id, now)
        return found[0] if found else None

    @_in_thread
    def files(
        self, tenant: str, purpose: str | None, after: str, limit: int, rising: bool, now: float
    ) -> list[File]:
        place = "id > ? ORDER BY id" if rising else "id < ? ORDER BY id DESC"
        return self._files(
            f"tenant = ? AND purpose = ifnull(?, purpose) AND expires_at > ? AND {place} LIMIT ?",
            *(tenant, purpose, now, after or ("" if rising else _AFTER_EVERY_ID), limit),
        )

    @_in_thread
    def count_uploads(self, tenant: str) -> int:
        query = "SELECT count(*) FROM files WHERE tenant = ? AND purpose = 'batch'"
        return int(self._db.execute(query, [tenant]).fetchone()[0])

    @_in_thread
    def delete_file(self, file_id: str) -> bool:
        """Delete a file, unless it is the input of a job that has not ended."""
        return bool(self._delete_files("id = ?", file_id))

    @_in_thread
    def delete_expired(self, now: float) -> None:
        self._delete_files("expires_at <= ?", now)
        with self._db:
            self._db.execute("DELETE FROM jobs WHERE ended_at <= ?", [now - KEEP_SECONDS])

    # Jobs.

    @_in_thread
    def add_job(self, job: Job) -> bool:
        """Store a new job, unless its input has just been deleted."""
        if not self._files("id = ?", job.input_file_id):
            return False
        with self._db:
            self._write_job(job)
        return True

    @_in_thread
    def job(self, tenant: str, job_id: str) -> Job | None:
        found = self._jobs("tenant = ? AND id = ?", tenant, job_id)
        return found[0] if found else None

    @_in_thread
    def jobs(self, tenant: str, after: str, limit: int) -> list[Job]:
        newest_first = "tenant = ? AND id < ? ORDER BY id DESC LIMIT ?"
        return self._jobs(newest_first, tenant, after or _AFTER_EVERY_ID, limit)

    @_in_thread
    def unfinished_jobs(self) -> list[Job]:
        return self._jobs("ended_at IS NULL ORDER BY id")

    @_in_thread
    def save(self, job: Job) -> None:
        self._sync_names()  # for its index
        with self._db:
            self._write_job(job)

    @_in_thread
    def save_results(
        self, job: Job, answers: bytes, errors: bytes, records: Sequence[RequestRecord]
    ) -> int | None:
        """Add results to a job that already counts them, with their bills: all of it or none.

        Returns the number by which to `forget_bills`, if there are any.
        """
        for output, data in ((job.answers, answers), (job.errors, errors)):
            if data:
                self._write_at(output.file_id, output.size - len(data), data)
        number = None
        with self._db:
            self._write_job(job)
            if records:
                query = "INSERT INTO bills (records) VALUES (?)"
                number = self._db.execute(query, [msgspec.msgpack.encode(records)]).lastrowid
        self.used[job.owner.tenant] += len(answers) + len(errors)
        return number

    @_in_thread
    def end(self, job: Job) -> None:
        """Store a job that has ended, and list its results as files."""
        assert job.ended_at is not None
        times = job.ended_at, job.ended_at + job.keep_output
        self.path(job.id).unlink(missing_ok=True)
        with self._db:
            for kind, output in (("output", job.answers), ("error", job.errors)):
                if output.lines:
                    os.truncate(self.path(output.file_id), output.size)
                    named = output.file_id, job.owner.tenant, f"{job.id}_{kind}.jsonl"
                    self._insert_file(File(*named, "batch_output", output.size, *times))
                else:
                    self.path(output.file_id).unlink(missing_ok=True)
            self._write_job(job)

    # Bills.

    @_in_thread
    def bills(self) -> dict[int, list[RequestRecord]]:
        rows = self._db.execute("SELECT id, records FROM bills")
        return {number: _read_records(records) for number, records in rows}

    @_in_thread
    def forget_bills(self, numbers: Sequence[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM bills WHERE id = ?", [(n,) for n in numbers])

    def _take_stock(self) -> None:
        """Count what each tenant holds, and remove the contents that nothing accounts for."""
        self.used.clear()
        known = set()
        for file_id, tenant, size in self._db.execute("SELECT id, tenant, size FROM files"):
            known.add(file_id)
            self.used[tenant] += size
        for job in self._jobs("ended_at IS NULL"):
            known |= {job.id, job.answers.file_id, job.errors.file_id}
            self.used[job.owner.tenant] += job.answers.size + job.errors.size
        for path in (self.folder / "files").iterdir():
            if path.name not in known:
                path.unlink()

    def _files(self, where: str, *values: object) -> list[File]:
        rows = self._db.execute(f"SELECT * FROM files WHERE {where}", values)
        return [File(*row) for row in rows]

    def _jobs(self, where: str, *values: object) -> list[Job]:
        rows = self._db.execute(f"SELECT job FROM jobs WHERE {where}", values)
        return [_read_job(job) for (job,) in rows]

    def _insert_file(self, file: File) -> None:
        self._db.execute("INSERT INTO files VALUES (?,?,?,?,?,?,?)", msgspec.structs.astuple(file))

    def _write_job(self, job: Job) -> None:
        row = job.id, job.owner.tenant, job.input_file_id, job.ended_at, msgspec.json.encode(job)
        self._db.execute("REPLACE INTO jobs VALUES (?,?,?,?,?)", row)

    def _delete_files(self, where: str, *values: object) -> list[File]:
        files = self._files(f"{where} AND id NOT IN ({_IN_USE})", *values)
        for file in files:
            self.path(file.id).unlink(missing_ok=True)  # first, which works on a full disk too
            with self._db:
                self._db.execute("DELETE FROM files WHERE id = ?", [file.id])
            self.used[file.tenant] -= file.size
        return files

    def _write_at(self, file_id: str, offset: int, data: bytes) -> None:
        with open_private(self.path(file_id)) as file:
            file.seek(offset)
            file.write(data)
            sync(file)
        if not offset:
            self._sync_names()

    def _sync_names(self) -> None:
        descriptor = os.open(self.folder / "files", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_private(path: Path) -> BinaryIO:
    """Open a file to write to, keeping what it has. A new one is for this user alone."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
