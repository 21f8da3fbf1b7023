"""Whether an engine deserves requests, going by how it has treated them.

An engine that fails several distinct requests in a row, or hangs, is ejected. After a pause it gets
a trial request. Each ejection or failed trial is a strike, a real answer clears them all, and at
`STRIKES` the engine is condemned: the fleet replaces it.
"""

from dataclasses import dataclass, field

DISTINCT_FAILURES = 3  # so that one poisonous request, however often it is sent, ejects nothing
STRIKES = 3
FIRST_PAUSE = 2.0
LONGEST_PAUSE = 60.0


@dataclass
class Health:
    reachable: bool
    lost: bool = False  # hung or stopped: what it holds will never finish
    ejected_for: str | None = None
    trial_at: float = 0.0
    strikes: int = 0
    _failed: set[int] = field(default_factory=set)

    @property
    def usable(self) -> bool:
        return self.reachable and not self.ejected_for

    @property
    def condemned(self) -> bool:
        return self.ejected_for is not None and self.strikes >= STRIKES

    def succeeded(self) -> None:
        self._failed.clear()
        self.strikes = 0

    def failed(self, fingerprint: int) -> bool:
        """Whether that was one too many."""
        if len(self._failed) < DISTINCT_FAILURES:
            self._failed.add(fingerprint)
        return len(self._failed) >= DISTINCT_FAILURES

    def eject(self, why: str, now: float) -> None:
        self.ejected_for = why
        self.trial_at = now + min(FIRST_PAUSE * 2 ** min(self.strikes, 16), LONGEST_PAUSE)
        self.strikes += 1

    def lose(self, why: str, now: float) -> None:
        self.lost = True
        self.eject(why, now)

    def reinstate(self) -> None:
        self.ejected_for, self.lost = None, False
        self._failed.clear()
