"""The token that the admin routes need, and the weaker one that only reads the metrics.

The first comes from the environment, or else it is made once and kept in a private file.
"""

import contextlib
import hmac
import os
import secrets
from pathlib import Path

TOKEN_VARIABLE = "SLUICE_ADMIN_TOKEN"
METRICS_TOKEN_VARIABLE = "SLUICE_METRICS_TOKEN"


def token_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "admin-token"


def find_token(path: Path) -> str:
    """Return the token from the environment or else from the file, or "" if there is none."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    return path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""


def is_admin(authorization: str, token: str) -> bool:
    """Return whether an `Authorization` header carries the admin token."""
    scheme, _, given = authorization.partition(" ")
    matches = secrets.compare_digest(given.strip().encode(), token.encode())
    return scheme.lower() == "bearer" and matches


def metrics_token(admin_token: str) -> str:
    """Return a scraper's token: the environment's, or one that follows from the admin token."""
    given = os.environ.get(METRICS_TOKEN_VARIABLE, "").strip()
    return given or hmac.digest(admin_token.encode(), b"metrics", "sha256").hex()


def ensure_token(path: Path) -> str:
    """Return the admin token, first making one and saving it at `path` if there is none.

    The metrics token is written beside it, for a scraper to read.
    """
    token = find_token(path)
    if not token:
        token = secrets.token_urlsafe(32)
        _write_privately(path, token)
    if not os.environ.get(METRICS_TOKEN_VARIABLE, "").strip():
        with contextlib.suppress(OSError):  # nothing in Sluice reads it, so this stops no start
            _write_privately(path.with_name("metrics-token"), metrics_token(token))
    return token


def _write_privately(path: Path, token: str) -> None:
    content = f"{token}\n".encode()
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.chmod(0o600)
        path.write_bytes(content)
