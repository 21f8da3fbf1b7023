"""Recognises the turns of a session, and learns how soon each session comes back.

A request is a session's next turn if its prompt extends that of the last. The sign of that is one
hash, the anchor, from near the end of the last prompt. An anchor lies beyond what was already
cached when the session began, so requests that only share a system prompt are not taken for turns.

A client's name for its session ties together prompts that extend nothing, as after compaction. It
also foretells that a new context will come back, if most of its tenant's named ones have. Any
other context holds no memory until it has been seen to come back.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from policies import Turn
from policies.averages import TenantAverages
from router.flow.events import Arrival

MAX_SESSIONS = 16_384  # for one model
# Clients rewrite the end of a prompt, so the anchor is this many blocks before it, or an eighth.
LOOSE_BLOCKS = 4
OWN_BLOCKS = 2  # the anchor is at least this far beyond the prefix that others share

PAUSE_STEP = 0.25  # the weight of the latest pause, in a session's usual one
LONGEST_PAUSE = 60.0  # a longer one counts as this long
LONGEST_HELD_PAUSE = 30.0  # a session whose usual pause is longer holds no memory
HOLD_PAUSES = 1.5  # an idle context is held for this many usual pauses, and `HOLD_MARGIN` more
HOLD_MARGIN = 1.0
PROVEN = 2  # a context is held once it has come back this often
LIKELY = 0.75  # a name foretells a return if this share of its tenant's named requests are returns


class Session(Struct, eq=False):
    """What is remembered of one context. A named session has a new one after each compaction."""

    id: int  # that of its first request
    tenant: str
    name: int | None = None
    anchor: int | None = None
    turns: int = 0
    open: bool = False  # whether one of its requests is waiting or running
    prompt_tokens: int = 0  # of the last prompt to be answered, as its front end estimated them
    tokens: int = 0  # of its context: the last prompt that was sent, and the answer
    shared: int = 0  # the tokens at the start of its context that other prompts have too
    replica: str | None = None  # the id of the one that has its context, or is to load it
    ended_at: float = 0.0
    pause: float | None = None  # the usual seconds between turns
    returns: int = 0  # how often it has come back; a name that foretells it counts as `PROVEN`
    hold: float = 0.0  # the seconds for which its context is held after this turn

    @property
    def turn(self) -> Turn:
        """Its latest request, as policies see it."""
        return Turn(self.id, self.turns, self.tokens, self.replica)


@dataclass(slots=True)
class _TenantSessions:
    """One tenant's sessions, the least recently used first, and two ways to find them."""

    all: OrderedDict[Session, None] = field(default_factory=OrderedDict)
    by_anchor: dict[int | None, Session] = field(default_factory=dict)
    by_name: dict[int | None, Session] = field(default_factory=dict)


class Sessions:
    """One model's sessions. No tenant's request ever continues another tenant's session."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, _TenantSessions] = OrderedDict()  # least recent first
        self._count = 0
        self._pauses = TenantAverages()
        self._named_returns = TenantAverages()

    def __len__(self) -> int:
        return self._count

    def begin_turn(self, arrival: Arrival, worth_holding: float, now: float) -> Session:
        """Return the session that a request continues, or else a new one.

        Its context will be held only if its usual pause is under `worth_holding` seconds.
        """
        own = self._tenants.get(arrival.tenant)
        if not own:
            own = self._tenants[arrival.tenant] = _TenantSessions()
        self._tenants.move_to_end(arrival.tenant)
        session = _extended_by(arrival, own)
        if arrival.session is not None:
            self._named_returns.add(arrival.tenant, 1.0 if session else 0.0)
        if session:
            session.returns += 1
            self._learn_pause(session, now)
        else:
            session = Session(arrival.id, arrival.tenant)
            if namesake := own.by_name.get(arrival.session):
                session.id, session.turns = namesake.id, namesake.turns
            own.all[session] = None
            self._count += 1
        if arrival.session is not None and (self._named_returns.get(arrival.tenant) or 0) > LIKELY:
            session.returns = max(session.returns, PROVEN)
            session.pause = session.pause or self._pauses.get(arrival.tenant)
        pause = session.pause if session.returns >= PROVEN else None
        held = pause is not None and pause < min(worth_holding, LONGEST_HELD_PAUSE)
        session.hold = HOLD_PAUSES * (pause or 0.0) + HOLD_MARGIN if held else 0.0
        own.all.move_to_end(session)
        if arrival.session is not None and arrival.session != session.name:
            _unlist(own.by_name, session.name, session)
            session.name = arrival.session
            own.by_name[session.name] = session
        session.turns += 1
        session.open = True
        if self._count > MAX_SESSIONS:
            self._forget_one(arrival.tenant)
        return session

    def anchor(self, session: Session, hashes: Sequence[int], shared_blocks: int) -> None:
        """Note the prompt that a session has just sent to a replica, by which to know its next."""
        own = self._tenants.get(session.tenant)
        if not own or session not in own.all:
            return  # it has been forgotten
        _unlist(own.by_anchor, session.anchor, session)
        blocks = len(hashes) - min(LOOSE_BLOCKS, len(hashes) // 8)
        blocks = max(blocks, shared_blocks + OWN_BLOCKS)
        if blocks <= len(hashes):
            session.anchor = hashes[blocks - 1]
            own.by_anchor[session.anchor] = session

    def _learn_pause(self, session: Session, now: float) -> None:
        pause = min(now - session.ended_at, LONGEST_PAUSE)
        self._pauses.add(session.tenant, pause)
        usual = self._pauses.get(session.tenant) if session.pause is None else session.pause
        session.pause = pause if usual is None else usual + PAUSE_STEP * (pause - usual)

    def _forget_one(self, tenant: str) -> None:
        """Forget the oldest session of this tenant if it has many, or else of the idlest tenant."""
        if len(self._tenants[tenant].all) <= max(self._count / len(self._tenants), 1):
            tenant = next(iter(self._tenants))
        own = self._tenants[tenant]
        session, _ = own.all.popitem(last=False)
        _unlist(own.by_anchor, session.anchor, session)
        _unlist(own.by_name, session.name, session)
        self._count -= 1
        if not own.all:
            del self._tenants[tenant]


def _extended_by(arrival: Arrival, own: _TenantSessions) -> Session | None:
    """Return the idle session whose last prompt a request extends."""
    anchors = own.by_anchor
    session = anchors.get(next(filter(anchors.__contains__, reversed(arrival.prefix_hashes)), None))
    if not session:
        return None
    if session.open or arrival.input_tokens <= session.prompt_tokens:
        del anchors[session.anchor]  # it is in a prefix that several prompts share
        return None
    return session


def _unlist(index: dict[int | None, Session], key: int | None, session: Session) -> None:
    if index.get(key) is session:
        del index[key]
