"""A limit on the requests or the tokens of a minute."""

import math

from router.flow.config import TOKENS
from router.flow.events import Allowance

MINUTE = 60.0
ROUNDING = 1e-6  # of a request or a token

# A use of a rate: when, how much, and by when it had to fit, which is infinity if it need not.
RateUse = tuple[float, float, float]


class Rate:
    """A per-minute limit, whose usage drains away at the limit's pace. Any excess is a debt."""

    unit = TOKENS

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.unreported = 0.0  # taken here since other Routers were last told
        self._used = self._at = 0.0

    def used(self, now: float) -> float:
        if now != self._at:
            self._used = max(self._used - (now - self._at) * self.limit / MINUTE, 0.0)
            self._at = now
        return self._used

    def share_of(self, amount: float) -> float:
        """Return how much to take at first: at most a minute's worth. The rest is owed later."""
        return amount if amount < self.limit else self.limit

    def wait_for(self, amount: float, now: float) -> float:
        """Return the seconds until there is room for `amount`."""
        over = self.used(now) + self.share_of(amount) - self.limit
        return over * MINUTE / self.limit if over > ROUNDING else 0.0

    def add(self, amount: float, now: float) -> None:
        self._used = max(self.used(now) + amount, 0.0)

    def take(self, amount: float, now: float) -> None:
        self._used = self.used(now) + amount
        self.unreported += amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        """Give back what a request took `age` seconds ago, less what it turned out to owe.

        What has drained meanwhile is not given back too, or a long wait would save up a burst.
        """
        undrained = max(self.limit * (1 - age / MINUTE), 0.0)
        refund = min(taken - owed, undrained)
        self.add(-refund, now)
        self.unreported -= refund

    def seed(self, uses: list[RateUse], complete_since: float, now: float) -> None:
        """Raise the usage to what these uses leave. The two are not added, since they overlap.

        A tenant that is always at its limit takes no more than drains away, which from a full
        allowance would leave it full. So where the uses begin, none is taken to have been left.
        """
        replay = Rate(self.limit)
        start = (complete_since, 0.0, math.inf)
        uses = sorted([*uses, start], key=lambda use: (use[0], use[2]))
        replay._at = uses[0][0]
        for use in uses:
            at, amount, fit_by = use
            used = replay.used(at)
            if use is start:
                used = max(used, self.limit)
            else:  # whatever the limit then was, it left room for this by that time
                drained = (fit_by - at) * self.limit / MINUTE
                used = min(used, self.limit - self.share_of(amount) + drained)
            replay._used = used + amount
        self._used = max(self.used(now), replay.used(now))

    def allowance(self, now: float) -> Allowance:
        used = self.used(now)
        remaining = max(math.floor(self.limit - used + ROUNDING), 0)
        return Allowance(int(self.limit), remaining, used * MINUTE / self.limit)
