"""Reads from a request which coding agent sent it, and what its client calls the conversation."""

import enum
import re
from collections.abc import Iterable, Mapping

from msgspec import Raw
from xxhash import xxh3_64_intdigest

SESSION_HEADER = "x-sluice-session"
# The first that is sent counts. Each of Codex's sub-agents is a thread of its own.
_SESSION_HEADERS = (
    *(SESSION_HEADER, "x-claude-code-session-id"),
    *("thread-id", "thread_id", "session-id", "session_id"),
    *("x-session-affinity", "x-session-id"),
)
_SUB_AGENT_HEADER = "x-claude-code-agent-id"
# In `metadata.user_id`, which is JSON within a string, or in older releases ends with the id.
_SESSION_IN_METADATA = re.compile(rb'(?:session_id\\": ?\\"|_session_)([\w-]+)')
_MAX_FIELD_BYTES = 4096  # that are searched
_LEAST_NOMINAL_LIMIT = 32_000  # what older releases of Claude Code ask for


class Agent(enum.Enum):
    """A coding agent that needs its keep-alives or its errors in a form of its own."""

    CLAUDE_CODE = enum.auto()
    CODEX = enum.auto()


def agent_of(headers: Iterable[tuple[bytes, bytes]]) -> Agent | None:
    for name, value in headers:
        if name == b"user-agent" and value.startswith(b"claude-cli/"):
            return Agent.CLAUDE_CODE
        # An app that embeds Codex gives its own name in the first two.
        is_named = name in (b"user-agent", b"originator") and value[:5].lower() == b"codex"
        if is_named or name.startswith(b"x-codex-"):
            return Agent.CODEX
    return None


def meant_limit(agent: Agent | None, max_tokens: int | None) -> int | None:
    """Return a request's `max_tokens`, or None if it says nothing of the answer's length.

    Anthropic's API needs one, so Claude Code gives the most that a model could write. A tenant's
    limits would reserve all of that.
    """
    is_nominal = agent is Agent.CLAUDE_CODE and (max_tokens or 0) >= _LEAST_NOMINAL_LIMIT
    return None if is_nominal else max_tokens


def session_in_headers(headers: Mapping[str, str]) -> int | None:
    """Return the hash of the session that the headers name. A sub-agent has one of its own."""
    for name in _SESSION_HEADERS:
        if session := headers.get(name):
            sub_agent = headers.get(_SUB_AGENT_HEADER)
            return hash_session(f"{session}\n{sub_agent}" if sub_agent else session)
    return None


def session_in_body(fields: Mapping[str, Raw]) -> int | None:
    """Return the hash of the session that a body names. A field of another shape names none."""
    if found := _SESSION_IN_METADATA.search(fields.get("metadata", b""), 0, _MAX_FIELD_BYTES):
        return hash_session(found[1].decode())
    key = bytes(fields.get("prompt_cache_key", b""))
    return hash_session(key[1:-1].decode()) if key.startswith(b'"') and len(key) > 2 else None


def hash_session(name: str) -> int:
    """Return what goes in `Arrival.session`. The name itself is never kept."""
    return xxh3_64_intdigest(name.encode(errors="replace")) >> 1
