"""The admin token: from the environment, or else made once and kept in a private file."""

import os
import secrets
from pathlib import Path

VARIABLE = "SLUICE_ADMIN_TOKEN"


def token_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / "admin-token"


def find_token(path: Path) -> str:
    """Empty if there is none."""
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    return path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""


def is_admin(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    matches = secrets.compare_digest(given.strip().encode(), token.encode())
    return scheme.lower() == "bearer" and matches


def ensure_token(path: Path) -> str:
    if not (token := find_token(path)):
        token = secrets.token_urlsafe(32)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.chmod(0o600)
        path.write_text(token + "\n")
    return token
