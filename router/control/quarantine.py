"""Finds the request that crashes engines, among all those that were on one when it crashed.

Each of their bodies becomes a suspect, and its next attempt is a trial. The Router grants trials so
that an engine never runs those of two tenants at once, and no body has two. A body whose trial ends
in a second crash is refused for a while, and one that outlives its trial is cleared.

This is the Router's half, which every gateway shares. `router.relay.suspects` is a gateway's.
"""

from collections.abc import Callable

from router.flow.events import Message

MAX_SUSPECTS = 20_000  # the oldest are forgotten first
SAME_CRASH_SECONDS = 60.0


class Suspected(Message, frozen=True):
    """A body was on an engine when that engine crashed."""

    fingerprint: int
    output_tokens: int  # how far its answer had got
    seconds: float  # how long the engine had had it
    until: float  # the Unix time at which it is forgotten
    refused: bool = False


class Cleared(Message, frozen=True):
    """A suspect has got past the point of the crash."""

    fingerprint: int


class TrialWanted(Message, frozen=True):
    """A suspect has been dispatched, and waits for a `TrialGranted` before it is sent."""

    request: int
    endpoints: frozenset[str]  # two, if its prefill is apart
    fingerprint: int
    group: tuple[str, bool]  # its tenant, and whether its answer had begun


class TrialGranted(Message, frozen=True):
    """No rival trial is running, so this request may be sent."""

    request: int


class TrialEnded(Message, frozen=True):
    """A trial is over, or is no longer wanted."""

    request: int


QuarantineNotice = Suspected | Cleared | TrialWanted | TrialEnded  # from a gateway
Bulletin = Suspected | Cleared | TrialGranted  # to every gateway


class SuspectList:
    """The suspects by fingerprint. The Router has one list, and each gateway a copy of it."""

    def __init__(self) -> None:
        self.by_fingerprint: dict[int, Suspected] = {}  # the oldest first

    def update(self, news: Suspected | Cleared) -> None:
        known = self.by_fingerprint.pop(news.fingerprint, None)
        if isinstance(news, Suspected):
            # Copies that were in the same crash may report it after the one that was on trial.
            stands = known and known.refused and news.until - known.until < SAME_CRASH_SECONDS
            self.by_fingerprint[news.fingerprint] = known if known and stands else news
        if len(self.by_fingerprint) > MAX_SUSPECTS:
            del self.by_fingerprint[next(iter(self.by_fingerprint))]


class Quarantine:
    """Passes what one gateway learns of a body on to all of them, and grants the trials."""

    def __init__(self, announce: Callable[[Bulletin], None]) -> None:
        self._announce = announce
        self._suspects = SuspectList()
        self._waiting: dict[int, TrialWanted] = {}  # by request
        self._running: dict[int, TrialWanted] = {}

    @property
    def bulletins(self) -> list[Bulletin]:
        """What a gateway that has just connected must be told."""
        return [*self._suspects.by_fingerprint.values()]

    def handle(self, notice: QuarantineNotice) -> None:
        match notice:
            case TrialWanted():
                self._waiting[notice.request] = notice
                self._grant_if_alone(notice)
            case TrialEnded():
                self.end_trial(notice.request)
            case _:
                self._suspects.update(notice)
                self._announce(notice)

    def end_trial(self, request: int) -> None:
        """End a request's trial, if it has one, and grant those that were waiting for that."""
        self._waiting.pop(request, None)
        if ended := self._running.pop(request, None):
            for trial in [each for each in self._waiting.values() if _are_rivals(each, ended)]:
                self._grant_if_alone(trial)

    def _grant_if_alone(self, trial: TrialWanted) -> None:
        if not any(_are_rivals(trial, other) for other in self._running.values()):
            self._running[trial.request] = self._waiting.pop(trial.request)
            self._announce(TrialGranted(trial.request))


def _are_rivals(one: TrialWanted, other: TrialWanted) -> bool:
    """Return whether running both at once could crash two engines, or blame the wrong request."""
    same_engine = not one.endpoints.isdisjoint(other.endpoints)
    return one.fingerprint == other.fingerprint or (same_engine and one.group != other.group)
