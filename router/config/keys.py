"""API keys. Only their hashes are kept; a key is random enough to need no salt and no slow hash."""

import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from pydantic import PlainValidator

PREFIX = "sk-sluice-"
PLAIN_KEY = re.compile(rf"{PREFIX}\w+")

_HASH = re.compile(r"sha256:[0-9a-f]{64}")


def new_key() -> str:
    return PREFIX + secrets.token_hex(24)


def hash_of(key: bytes) -> str:
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def brief(key_hash: str) -> str:
    """Enough to find it in a config."""
    return f"{key_hash[:15]}..."


def _parse(value: object) -> str:
    """No message repeats the value, which may be a key."""
    if not isinstance(value, str) or not _HASH.fullmatch(key_hash := value.strip().lower()):
        raise ValueError(
            "should be sha256: and 64 hex digits, as `sluice key` prints. If this is a key itself, "
            "make a new one: Serve logs the config"
        )
    if key_hash in (hash_of(b""), hash_of(b"\n")):
        raise ValueError("is the hash of an empty key")
    return key_hash


KeyHash = Annotated[str, PlainValidator(_parse, json_schema_input_type=str)]


# MERGED record:
# MERGED What an app remembers of its keys. A deploy begins from a file, and that file may be old.


FORMAT = 1  # users keep these files: any change needs a new one, and a step up to it from this one


class RecordError(Exception):
    """The record cannot be trusted, so no config may be put in force."""


class KeyRecord(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """Each mapping is by a key's hash. No field has a default, so a damaged file is an error."""

    version: int
    keys_required: bool  # now, or ever before
    in_force: dict[str, str]  # its tenant
    revoked: dict[str, str]  # its last tenant
    moved_from: dict[str, list[str]]  # the tenants that it may not return to

    @classmethod
    def empty(cls) -> "KeyRecord":
        return cls(FORMAT, False, {}, {}, {})

    def refuses(self, key: str, tenant: str) -> bool:
        return key in self.revoked or tenant in self.moved_from.get(key, ())

    def after(self, listed: Mapping[str, str], keys_required: bool) -> "KeyRecord":
        """With a config in force that lists these keys. One that it leaves out is revoked."""
        in_force = {key: tenant for key, tenant in listed.items() if not self.refuses(key, tenant)}
        revoked, moved_from = dict(self.revoked), dict(self.moved_from)
        for key, tenant in self.in_force.items():
            if key not in in_force:
                revoked[key] = tenant
            elif in_force[key] != tenant:
                moved_from[key] = sorted({*moved_from.get(key, ()), tenant})
        return KeyRecord(FORMAT, self.keys_required or keys_required, in_force, revoked, moved_from)

    def joined(self, other: "KeyRecord") -> "KeyRecord":
        """Two copies as one, which refuses whatever either does."""
        moved_from = {
            key: sorted({*self.moved_from.get(key, ()), *other.moved_from.get(key, ())})
            for key in self.moved_from | other.moved_from
        }
        return KeyRecord(
            FORMAT,
            self.keys_required or other.keys_required,
            self.in_force | other.in_force,
            self.revoked | other.revoked,
            moved_from,
        )

    def why_refused(self, key: str, tenant: str) -> str:
        fate = "was revoked" if key in self.revoked else "was moved away from it"
        return (
            f"tenant {tenant!r} lists the key {brief(key)}, which {fate} and will not work. "
            "Remove it, and make a new one with `sluice key`"
        )


class _Versioned(msgspec.Struct):
    version: int


def record_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "keys.json"


def load(path: Path) -> KeyRecord:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > FORMAT:
            raise RecordError(
                f"cannot read the record of revoked keys, {path}: it has format version {version}, "
                f"and this release reads up to {FORMAT}; upgrade Sluice"
            )
        return msgspec.json.decode(text, type=KeyRecord)
    except FileNotFoundError:
        return KeyRecord.empty()
    except (OSError, ValueError) as error:
        raise RecordError(
            f"cannot read the record of revoked keys, {path}: {error}. Repair or restore it; "
            "without it, an old config could bring a revoked key back"
        ) from None


def save(path: Path, record: KeyRecord) -> None:
    """Whole or not at all, and on the disk before this returns."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(mode=0o600)
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
            _flush(draft)
            draft.replace(path)
        _flush(path.parent)
    except OSError as error:
        raise RecordError(f"cannot write the record of revoked keys, {path}: {error}") from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
