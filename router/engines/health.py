"""Whether an engine should get requests, judged by how it has treated them.

An engine that hangs is ejected. So is one that fails several distinct requests in a row, but not
on one tenant's evidence alone, since that tenant's requests might fail anywhere. After a delay an
ejected engine gets a trial request. Each ejection or failed trial is a strike, and a real answer
clears them all. At `MAX_STRIKES` the engine is condemned, which asks the fleet to replace it.

An engine that declines a request, as with a 429, is not ejected but rested for a few seconds.
"""

from router.timings import DEFAULT_TIMINGS, Timings

DISTINCT_FAILURES = 3  # so that one poisonous request, however often it is sent, ejects nothing
MAX_STRIKES = 3
FIRST_REST = 1.0  # seconds; it doubles until the engine answers a request
MAX_REST = 30.0
_MAX_DOUBLINGS = 16


class Health:
    """One engine's recent failures, and whether it is out of service."""

    def __init__(self, reachable: bool, timings: Timings = DEFAULT_TIMINGS) -> None:
        self.reachable = reachable
        self.lost = False  # it has hung or stopped, so its requests will never finish
        self.ejected_for: str | None = None  # the reason, while it is ejected
        self.trial_at = 0.0  # when an ejected engine is next tried
        self.strikes = 0
        self.resting_until: float | None = None
        self.has_answered = False
        self.complaint: str | None = None  # what has last gone wrong since its last answer
        self.broken_links: set[str] = set()  # the peers with which a KV transfer has since failed
        self._rests = 0
        self._timings = timings
        # The run of failures since its last success:
        self._fingerprints: set[int] = set()
        self._first_tenant = ""
        self._at_fault = False  # whether anything shows that the requests are not to blame

    @property
    def usable(self) -> bool:
        return self.reachable and not self.ejected_for and self.resting_until is None

    @property
    def condemned(self) -> bool:
        return self.ejected_for is not None and self.strikes >= MAX_STRIKES

    @property
    def failing(self) -> bool:
        """Whether the engine has failed enough requests, through its own fault, to be ejected."""
        return self._at_fault and len(self._fingerprints) >= DISTINCT_FAILURES

    def succeeded(self) -> None:
        """Note an answer to a real request, which clears the failures and the strikes."""
        self._fingerprints.clear()
        self.broken_links.clear()
        self.strikes = self._rests = 0
        self.has_answered = True
        if self.resting_until is None:
            self.complaint = None

    def rest(self, asked_for: float, now: float) -> None:
        """Send the engine nothing for the seconds that it has asked for, within limits."""
        if self.resting_until is None:  # or else this request was sent before the rest began
            backoff = FIRST_REST * 2 ** min(self._rests, _MAX_DOUBLINGS)
            self.resting_until = now + min(max(asked_for, backoff), MAX_REST)
            self._rests += 1

    def failed(self, fingerprint: int, tenant: str) -> None:
        """Note a failed request. Failures for two tenants show that the engine is at fault."""
        if not self._fingerprints:
            self._first_tenant = tenant
            self._at_fault = False
        if tenant != self._first_tenant:
            self._at_fault = True
        if len(self._fingerprints) < DISTINCT_FAILURES:
            self._fingerprints.add(fingerprint)

    def blame(self) -> None:
        """Note that the failures are the engine's fault, as when a retry succeeds elsewhere."""
        self._at_fault = True

    def eject(self, why: str, now: float) -> None:
        """Take the engine out of service until a trial request succeeds, and count a strike."""
        self.ejected_for = why
        delay = self._timings.first_trial_delay * 2 ** min(self.strikes, _MAX_DOUBLINGS)
        self.trial_at = now + min(delay, self._timings.max_trial_delay)
        self.strikes += 1

    def mark_lost(self, why: str, now: float) -> None:
        """Eject an engine that has hung or stopped."""
        self.lost = True
        self.eject(why, now)

    def reinstate(self) -> None:
        """Put the engine back in service. Its strikes stay until it answers a real request."""
        self.ejected_for = None
        self.lost = False
        self._fingerprints.clear()
