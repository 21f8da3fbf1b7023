"""Whether an engine deserves requests, going by how it has treated them.

An engine that hangs is ejected. So is one that fails several distinct requests in a row, but never
on one tenant's word, since its requests may be such as fail anywhere. After a pause it gets a trial
request. Each ejection or failed trial is a strike, a real answer clears them all, and at `STRIKES`
the engine is condemned: the fleet replaces it.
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
    _first_tenant: str = ""  # of those failures
    _at_fault: bool = False

    @property
    def usable(self) -> bool:
        return self.reachable and not self.ejected_for

    @property
    def condemned(self) -> bool:
        return self.ejected_for is not None and self.strikes >= STRIKES

    @property
    def failing(self) -> bool:
        return self._at_fault and len(self._failed) >= DISTINCT_FAILURES

    def succeeded(self) -> None:
        self._failed.clear()
        self.strikes = 0

    def failed(self, fingerprint: int, tenant: str) -> None:
        if not self._failed:
            self._first_tenant, self._at_fault = tenant, False
        self._at_fault |= tenant != self._first_tenant
        if len(self._failed) < DISTINCT_FAILURES:
            self._failed.add(fingerprint)

    def blame(self) -> None:
        self._at_fault = True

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
