"""The token that the admin routes need.

It comes from the environment, or else it is made once and kept in a private file.
"""

import os
import secrets
from pathlib import Path

TOKEN_VARIABLE = "SLUICE_ADMIN_TOKEN"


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


def ensure_token(path: Path) -> str:
    """Return the token, first making one and saving it at `path` if there is none."""
    token = find_token(path)
    if not token:
        token = secrets.token_urlsafe(32)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.chmod(0o600)
        path.write_text(token + "\n")
    return token
