"""Validates a job's input, puts its lines in the order in which they run, and reads them back.

The order is kept in an index, which has each line's place in the input. Lines that begin alike are
next to each other in it, so that an engine computes their prefix once. A large file is validated by
a child process, which is this module run as a program, and whose memory does not grow with it.
"""

import asyncio
import contextlib
import io
import json
import os
import sqlite3
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct
from xxhash import xxh3_64_digest, xxh3_128_digest

from router.batches.records import Plan, Problem
from router.batches.store import StoreError, as_store_errors, open_private, sync
from router.request.body import (
    JSON_ERRORS,
    MAX_MODEL_LENGTH,
    Fields,
    mend_half_characters,
)

MAX_PROBLEMS = 100  # validation stops here
MAX_CUSTOM_ID_LENGTH = 1024
QUICK_BYTES = 2**17  # a file this small is validated in less time than a process takes to start

_ENTRY = struct.Struct("<QQQ")  # a line's number, offset and size
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "input")
_PREFIX_LENGTHS = tuple(2**power for power in range(7, 18))  # in bytes
_BOM = b"\xef\xbb\xbf"


class Line(Struct):
    """One request of a batch."""

    custom_id: Annotated[str, Meta(min_length=1, max_length=MAX_CUSTOM_ID_LENGTH)]
    body: Fields
    method: Literal["POST", "post"] = "POST"
    url: str | None = None


class Rules(NamedTuple):
    """What a job's input is checked against."""

    endpoint: str
    max_lines: float
    max_line_bytes: float


class Entry(NamedTuple):
    """Where a line is in the input."""

    number: int
    offset: int
    size: int


_decode_line = msgspec.json.Decoder(Line).decode
_decode_model = msgspec.json.Decoder(
    Annotated[str, Meta(max_length=MAX_MODEL_LENGTH)] | None
).decode


class DamagedInput(StoreError):
    """A job's input or its index has been changed or removed behind the store's back."""

    def __init__(self) -> None:
        super().__init__("The server's copy of the input is missing or damaged.")


class LineReader:
    """Reads the lines of a valid input by their places in its index."""

    def __init__(self, source: Path, index: Path, encoding: str) -> None:
        with contextlib.ExitStack() as files, as_store_errors():
            if not (source.exists() and index.exists()):
                raise DamagedInput
            self._source = files.enter_context(source.open("rb", buffering=0))
            self._index = files.enter_context(index.open("rb", buffering=0))
            self.close = files.pop_all().close
        self._encoding = encoding

    def read(self, place: int) -> tuple[Entry, Line]:
        with as_store_errors():
            packed = os.pread(self._index.fileno(), _ENTRY.size, place * _ENTRY.size)
            try:
                entry = Entry(*_ENTRY.unpack(packed))
                data = os.pread(self._source.fileno(), entry.size, entry.offset)
                return entry, _parse(_as_utf8(data, self._encoding))
            except (struct.error, *JSON_ERRORS) as error:
                raise DamagedInput from error


async def make_plan(source: Path, index: Path, rules: Rules) -> Plan:
    """Validate an input and write its index. Raises `StoreError` if the disk fails."""
    with as_store_errors():
        if not source.exists():
            raise DamagedInput
        index.unlink(missing_ok=True)  # the child of a runner that was killed may still write to it
        with open_private(index) as written:
            if source.stat().st_size <= QUICK_BYTES:
                plan = _plan(source, written, rules)
            else:
                plan = await _plan_apart(source, written, rules)
            await asyncio.to_thread(sync, written)
            return plan


async def _plan_apart(source: Path, index: BinaryIO, rules: Rules) -> Plan:
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "SQLITE_TMPDIR": str(source.parent.parent)}
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        *(source, str(index.fileno()), json.dumps(rules)),
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[index.fileno()],
        env=os.environ | paths,
    )
    try:
        said, _ = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode:
        raise StoreError("Validation was cut short on the server, and will start again.")
    outcome: Plan | str = msgspec.json.decode(said, type=Plan | str)
    if isinstance(outcome, str):
        raise StoreError(outcome)
    return outcome


def _plan(source: Path, index: BinaryIO, rules: Rules) -> Plan:
    # A database with no name is a scratch file. It gets only hashes.
    with source.open("rb") as file, contextlib.closing(sqlite3.connect("")) as db:
        check = _Validation(file, rules)
        db.execute("CREATE TABLE lines (custom_id, prefix, number, offset, size)")
        db.executemany("INSERT INTO lines VALUES (?,?,?,?,?)", check.rows())
        problems = check.problems + _repeated_ids(db)
        if not (problems or check.lines):
            problems = [Problem("empty_file", "The file has no requests in it.")]
        if problems:
            return Plan(sorted(problems, key=lambda each: each.line or 0)[:MAX_PROBLEMS])
        for entry in db.execute("SELECT number, offset, size FROM lines ORDER BY prefix, number"):
            index.write(_ENTRY.pack(*entry))
    return Plan([], check.lines, check.model, check.encoding)


def _repeated_ids(db: sqlite3.Connection) -> list[Problem]:
    repeats = db.execute(
        "SELECT number, first FROM"
        " (SELECT number, min(number) OVER (PARTITION BY custom_id) AS first FROM lines)"
        " WHERE number > first ORDER BY number LIMIT ?",
        [MAX_PROBLEMS],
    )
    message = "The custom_id is the same as that of line {}."
    return [Problem("duplicate_custom_id", message.format(f), n, "custom_id") for n, f in repeats]


class _Validation:
    """One pass over an input, which notes what is wrong with each line by itself."""

    def __init__(self, file: BinaryIO, rules: Rules) -> None:
        self.problems: list[Problem] = []
        self.lines = 0
        self.model = ""
        self.encoding = _encoding_of(file.read(4))
        file.seek(0)
        self._file = file
        self._rules = rules

    def rows(self) -> Iterator[tuple[bytes, bytes, int, int, int]]:
        """Yield each sound line's hashed id, the key by which it is sorted, and its `Entry`."""
        for entry, data in self._split():
            found = self._check(entry.number, data)
            if isinstance(found, Line):
                yield xxh3_128_digest(found.custom_id.encode()), _prefix_key(found.body), *entry
            elif found:
                self.problems.append(found)
                if len(self.problems) >= MAX_PROBLEMS or found.code.startswith("too_"):
                    return

    def _split(self) -> Iterator[tuple[Entry, bytes]]:
        """Yield the bytes of each line, however it ends. One that is too long is cut short."""
        codec = (
            "latin-1" if self.encoding == "utf-8" else self.encoding
        )  # the first changes nothing
        text = io.TextIOWrapper(self._file, codec, errors="surrogatepass", newline="")
        number = offset = 0
        try:
            while line := text.readline(int(min(self._rules.max_line_bytes + 1, 2**40))):
                data = line.encode(codec, errors="surrogatepass")
                number += 1
                yield Entry(number, offset, len(data)), data
                offset += len(data)
        except UnicodeError:
            self.problems.append(Problem("invalid_encoding", "Save the file as UTF-8."))

    def _check(self, number: int, data: bytes) -> Line | Problem | None:
        """Return a line, or what is wrong with it, or None if it is blank."""
        rules = self._rules
        if len(data) > rules.max_line_bytes:
            message = f"The line is over maxBodyBytes, {rules.max_line_bytes:,.0f}."
            return Problem("too_long_line", message, number)
        try:
            if not (data := _as_utf8(data, self.encoding)):
                return None
            line = _parse(data)
        except UnicodeDecodeError:
            return Problem("invalid_encoding", "The line is not UTF-8.", number)
        except msgspec.ValidationError as error:
            return Problem("invalid_request", f"{str(error)[:200]}.", number)
        except JSON_ERRORS as error:
            message = f"Each line should be one whole JSON object. {error}."
            return Problem("invalid_json_line", message, number)
        if line.url not in (None, rules.endpoint):
            message = f"The url should be the batch's endpoint, {rules.endpoint}."
            return Problem("mismatched_endpoint", message, number, "url")
        if self.lines >= rules.max_lines:
            message = f"The file has more requests than maxBatchLines, {rules.max_lines:,.0f}."
            return Problem("too_many_lines", message, number)
        return self._check_model(number, line) or line

    def _check_model(self, number: int, line: Line) -> Problem | None:
        try:
            model = _decode_model(line.body.get("model", b"null")) or ""
        except JSON_ERRORS:
            return Problem("invalid_request", "The model should be a name.", number, "body.model")
        if self.lines and model != self.model:
            message = f"A batch is for one model, and its first line names {self.model or None!r}."
            return Problem("mismatched_model", message, number, "body.model")
        self.model = model
        self.lines += 1
        return None


def _encoding_of(start: bytes) -> str:
    """Return a file's encoding, by a name that gives the byte order and keeps a BOM."""
    found = json.detect_encoding(start)
    if found in ("utf-16", "utf-32"):
        return f"{found}-le" if start.startswith(b"\xff\xfe") else f"{found}-be"
    return found.removesuffix("-sig")


def _as_utf8(data: bytes, encoding: str) -> bytes:
    """Return a line as checked UTF-8. Any may have a BOM, as when files have been joined."""
    if not (encoding == "utf-8" and data.isascii()):
        data = data.decode(encoding).encode().removeprefix(_BOM)
    return data.strip()


def _parse(data: bytes) -> Line:
    return _decode_line(mend_half_characters(data))


def _prefix_key(body: Fields) -> bytes:
    """Return hashes of ever longer starts of a prompt. The more two share, the closer they sort."""
    prompt = memoryview(b"".join([body.get(name, Raw()) for name in _PROMPT_FIELDS]))
    return b"".join([xxh3_64_digest(prompt[:n])[:4] for n in _PREFIX_LENGTHS if n <= len(prompt)])


def _main(source: str, descriptor: str, rules: str) -> Plan | str:
    os.nice(10)
    try:
        with as_store_errors(), os.fdopen(int(descriptor), "wb") as index:
            return _plan(Path(source), index, Rules(*json.loads(rules)))
    except StoreError as error:
        return str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_main(*sys.argv[1:])))
