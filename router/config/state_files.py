"""Writes the small files in an app's state folder, so that each is private and outlasts a crash."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec


class StateError(Exception):
    """A file in the state folder cannot be read or written, so no config may be put in force."""


_Stored = TypeVar("_Stored")


class NewerFormatError(Exception):
    """A later release wrote the file. The message says so, and is to follow the file's name."""


class Versioned(msgspec.Struct):
    """The one field that every version of a stored JSON file has."""

    version: int


def read_json(path: Path, kind: type[_Stored], newest: int) -> _Stored:
    """Read a file whose format version is at most `newest`, or raise `NewerFormatError`.

    A file that is missing or damaged raises OSError or ValueError.
    """
    text = path.read_text(encoding="utf-8-sig")
    version = msgspec.json.decode(text, type=Versioned).version
    if version > newest:
        raise NewerFormatError(
            f"it has format version {version}, and this release reads up to {newest}; "
            "upgrade Sluice"
        )
    return msgspec.json.decode(text, type=kind)


def write_json(path: Path, value: object) -> None:
    """Replace a file atomically, and return once it is on the disk. Raises OSError."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(mode=0o600)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        _fsync(draft)
        draft.replace(path)
    _fsync(path.parent)


def remove(path: Path) -> None:
    """Remove a file if it is there, and return once that is on the disk. Raises OSError."""
    if path.exists():
        path.unlink()
        _fsync(path.parent)


def check_writable(folder: Path) -> None:
    """Raise StateError unless a file can be written in this folder, which is made if need be."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        raise StateError(f"cannot write in {folder}: {error.strerror}") from None


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
