"""The idle contexts in one replica's KV cache, which the engine itself counts as free memory.

An engine evicts what has been idle longest, and cannot be told otherwise. So a context stays only
while the running requests, and everything that has become idle since it did, fit beside it. This
module follows that order. Tokens that several prompts share are counted once.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from policies import Request
from router.flow.sessions import Session

FlowKey = tuple[int, str]  # a priority and a tenant


class Context(NamedTuple):
    """One session's idle context."""

    tokens: int  # without those that it shares
    held_until: float  # after this its session is not likely to return, and its room is free
    flow: FlowKey
    share: float  # its tenant's
    position: int  # all the tokens that had passed through the cache before it


class Contexts:
    """The contexts that one replica probably still has, in the order in which it will drop them."""

    def __init__(self) -> None:
        self.passed = 0  # all the tokens that requests with no context here have left in the cache
        self.running: dict[Session, int] = {}  # each with the tokens that it shares
        self._idle: OrderedDict[Session, Context] = OrderedDict()
        self._idle_tokens = 0
        self._last_held_until = -math.inf  # of any that it has had

    def __contains__(self, session: Session) -> bool:
        return session in self._idle

    def held(self, now: float) -> Iterator[Context]:
        """Yield the idle contexts whose sessions are likely to return."""
        return (context for context in self._idle.values() if context.held_until > now)

    def keep(self, session: Session, tokens: int, request: Request, held_until: float) -> None:
        """Add the context of a request's session, as the most recently used."""
        self.discard(session)
        flow = request.priority, request.tenant
        self._idle[session] = Context(tokens, held_until, flow, request.share, self.passed)
        self._idle_tokens += tokens
        self._last_held_until = max(self._last_held_until, held_until)

    def discard(self, session: Session) -> None:
        if context := self._idle.pop(session, None):
            self._idle_tokens -= context.tokens

    def abandon(self, session: Session) -> None:
        """Stop holding a context that will not be used again. It keeps its place in the order."""
        if context := self._idle.get(session):
            self._idle[session] = context._replace(held_until=-math.inf)

    def protected_tokens(self, now: float) -> int:
        """Return the idle tokens that must stay, if no held context is to be evicted."""
        if now >= self._last_held_until:
            return 0
        tokens = self._idle_tokens
        for session, context in self._idle.items():
            if context.held_until > now:
                return tokens + self.passed - context.position + session.shared
            tokens -= context.tokens
        return 0

    def evicted_for(self, room: float) -> Iterator[tuple[Session, Context]]:
        """Yield what the engine would drop, were there this much room for idle tokens."""
        tokens = self._idle_tokens
        for session, context in self._idle.items():
            if tokens + self.passed - context.position + session.shared <= room:
                return
            yield session, context
            tokens -= context.tokens

    def evict_beyond(self, room: float) -> None:
        for session, _ in list(self.evicted_for(room)):
            self.discard(session)
