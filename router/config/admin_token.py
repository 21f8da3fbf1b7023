"""The token that the admin routes need, and two weaker ones, which only read.

The first comes from the environment, or else it is made once and kept in a private file.
"""

import contextlib
import hmac
import os
import secrets
from pathlib import Path

TOKEN_VARIABLE = "SLUICE_ADMIN_TOKEN"
METRICS_TOKEN_VARIABLE = "SLUICE_METRICS_TOKEN"
READ_TOKEN_VARIABLE = "SLUICE_READ_TOKEN"


def token_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "admin-token"


def find_token(path: Path) -> str:
    """Return the token from the environment or else from the file, or "" if there is none."""
    if token := _given(TOKEN_VARIABLE):
        return token
    return path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""


def is_admin(authorization: str, token: str) -> bool:
    """Return whether an `Authorization` header carries the admin token."""
    scheme, _, given = authorization.partition(" ")
    matches = secrets.compare_digest(given.strip().encode(), token.encode())
    return scheme.lower() == "bearer" and matches


def metrics_token(admin_token: str) -> str:
    """Return a scraper's token: the environment's, or one that follows from the admin token."""
    return _given(METRICS_TOKEN_VARIABLE) or _derived(admin_token, b"metrics")


def read_token(admin_token: str) -> str:
    """Return the read-only token: the environment's, or one that follows from the admin token."""
    return _given(READ_TOKEN_VARIABLE) or _derived(admin_token, b"read")


def ensure_token(path: Path) -> str:
    """Return the admin token, first making one and saving it at `path` if there is none.

    The weaker tokens are written beside it, unless the environment gives them.
    """
    token = find_token(path)
    if not token:
        token = secrets.token_urlsafe(32)
        _write_privately(path, token)
    with contextlib.suppress(OSError):  # nothing in Sluice reads them, so this stops no start
        if not _given(METRICS_TOKEN_VARIABLE):
            _write_privately(path.with_name("metrics-token"), metrics_token(token))
        if not _given(READ_TOKEN_VARIABLE):
            _write_privately(path.with_name("read-token"), read_token(token))
    return token


def _given(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _derived(admin_token: str, purpose: bytes) -> str:
    return hmac.digest(admin_token.encode(), purpose, "sha256").hex()


def _write_privately(path: Path, token: str) -> None:
    content = f"{token}\n".encode()
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.chmod(0o600)
        path.write_bytes(content)
