"""API keys, and the record on disk of the keys that an app has had.

Only a key's hash is ever kept. A key is random enough to need no salt and no slow hash.
"""

import hashlib
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from router.config.state_files import NewerFormatError, StateError, read_json, write_json

KEY_PREFIX = "sk-sluice-"
PLAIN_KEY = re.compile(rf"{KEY_PREFIX}\w+")  # finds a key that was written in place of its hash
# Users keep keys.json, so any change to it needs a new version, and a way to upgrade from this one.
RECORD_VERSION = 2  # version 1 had no `added`
SHORT_HASH = len("sha256:") + 8  # the characters of a hash that messages show
# The admin routes of which a key can read its own tenant's part, under /v1.
TEAM_VIEWS = ("status", "overview", "usage", "requests")

_HASH = re.compile(r"sha256:[0-9a-f]{64}")


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def hash_of(key: bytes) -> str:
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def short_hash(key_hash: str) -> str:
    """Return the start of a key's hash, which is enough to find the key in a config."""
    return f"{key_hash[:SHORT_HASH]}..."


def name_of(key_hash: str) -> str:
    """Return the name of a key that was given none. It is long enough for no two to be alike."""
    return key_hash.removeprefix("sha256:")[:12]


def parse_hash(value: object) -> str:
    """Check a key's hash from the config. No error repeats the value, which may be a key."""
    key_hash = value.strip().lower() if isinstance(value, str) else ""
    if not _HASH.fullmatch(key_hash):
        raise ValueError(
            "should be sha256: and 64 hex digits, as `sluice key` prints. If this is a key itself, "
            "make a new one: Serve logs the config"
        )
    if key_hash in (hash_of(b""), hash_of(b"\n")):
        raise ValueError("is the hash of an empty key")
    return key_hash


def _parse_expiry(value: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(value).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError("should be a date or a time, as 2030-03-01 or 2030-03-01T17:00Z") from None


def format_time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


KeyHash = Annotated[str, PlainValidator(parse_hash, json_schema_input_type=str)]
Expiry = Annotated[
    datetime,
    PlainValidator(_parse_expiry),
    PlainSerializer(format_time),
    WithJsonSchema({"type": "string", "title": "date"}),
]


class RecordError(StateError):
    """The key record cannot be read or written, so no config may be put in force."""


class AddedKey(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key that `sluice key add` made. It is in no config, so no apply or deploy can end it."""

    tenant: str
    name: str
    created: datetime
    expires: datetime | None
    limits: dict[str, Any]  # as a config would write them


class KeyRecord(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """What an app remembers of its keys, in keys.json.

    A deploy begins from a config file, which may be old. The record keeps such a file from
    bringing a revoked key back. Keys are named by their hashes throughout. No field of version 1
    has a default, so a damaged file is an error.
    """

    version: int
    keys_required: bool  # whether any config so far has required keys
    in_force: dict[str, str]  # the tenant of each working key that the config lists
    revoked: dict[str, str]  # each revoked key's last tenant
    moved_from: dict[str, list[str]]  # each key's earlier tenants, to which it may not return
    added: dict[str, AddedKey] = {}

    @classmethod
    def empty(cls) -> "KeyRecord":
        return cls(RECORD_VERSION, False, {}, {}, {})

    def rejects(self, key: str, tenant: str) -> bool:
        """Return whether a key was revoked, or was moved away from this tenant."""
        return key in self.revoked or tenant in self.moved_from.get(key, ())

    def after(self, listed: Mapping[str, str], keys_required: bool) -> "KeyRecord":
        """Return the record once a config that lists these keys, with their tenants, is in force.

        A key that the config no longer lists is revoked. An added key that it does list becomes
        the config's own.
        """
        in_force = {key: tenant for key, tenant in listed.items() if not self.rejects(key, tenant)}
        revoked = dict(self.revoked)
        moved_from = dict(self.moved_from)
        adopted = {key: added.tenant for key, added in self.added.items() if key in in_force}
        for key, tenant in (adopted | self.in_force).items():
            if key not in in_force:
                revoked[key] = tenant
            elif in_force[key] != tenant:
                moved_from[key] = sorted({*moved_from.get(key, ()), tenant})
        keys_required = self.keys_required or keys_required
        added = {k: v for k, v in self.added.items() if k not in in_force and k not in revoked}
        return KeyRecord(RECORD_VERSION, keys_required, in_force, revoked, moved_from, added)

    def adding(self, key: str, added: AddedKey) -> "KeyRecord":
        return msgspec.structs.replace(self, keys_required=True, added=self.added | {key: added})

    def revoking(self, key: str, tenant: str) -> "KeyRecord":
        return msgspec.structs.replace(self, revoked=self.revoked | {key: tenant})

    def joined(self, other: "KeyRecord") -> "KeyRecord":
        """Merge two copies of the record into one, which rejects every key that either does.

        Where they differ about an added key, this one counts.
        """
        moved_from = {
            key: sorted({*self.moved_from.get(key, ()), *other.moved_from.get(key, ())})
            for key in self.moved_from | other.moved_from
        }
        return KeyRecord(
            RECORD_VERSION,
            self.keys_required or other.keys_required,
            self.in_force | other.in_force,
            self.revoked | other.revoked,
            moved_from,
            other.added | self.added,
        )

    def pardoning(self, keys: Mapping[str, str]) -> "KeyRecord":
        """Return a record that no longer rejects these keys for these tenants."""
        revoked = {key: tenant for key, tenant in self.revoked.items() if key not in keys}
        moved_from = {
            key: [tenant for tenant in tenants if tenant != keys.get(key)]
            for key, tenants in self.moved_from.items()
        }
        return msgspec.structs.replace(self, revoked=revoked, moved_from=moved_from)

    def why_rejected(self, key: str, tenant: str) -> str:
        """Return the message for a config that lists a key which the record rejects."""
        fate = "was revoked" if key in self.revoked else "was moved away from it"
        return (
            f"tenant {tenant!r} lists the key {short_hash(key)}, which {fate} and will not work. "
            f"Remove it, or put it back with `sluice apply FILE --restore-key {key[:SHORT_HASH]}`"
        )


def record_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "keys.json"


def load_record(path: Path) -> KeyRecord:
    """Read the record, or return an empty one if there is no file. Raises RecordError."""
    try:
        return read_json(path, KeyRecord, RECORD_VERSION)
    except NewerFormatError as error:
        raise RecordError(f"cannot read the record of revoked keys, {path}: {error}") from None
    except FileNotFoundError:
        return KeyRecord.empty()
    except (OSError, ValueError) as error:
        raise RecordError(
            f"cannot read the record of revoked keys, {path}: {error}. Repair or restore it; "
            "without it, an old config could bring a revoked key back"
        ) from None


def save_record(path: Path, record: KeyRecord) -> None:
    """Write the record atomically, and return once it is on the disk. Raises RecordError."""
    try:
        write_json(path, record)
    except OSError as error:
        raise RecordError(f"cannot write the record of revoked keys, {path}: {error}") from None
