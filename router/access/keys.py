"""API keys. Only their hashes are kept; a key is random enough to need no salt and no slow hash."""

import hashlib
import re
import secrets
from typing import Annotated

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
