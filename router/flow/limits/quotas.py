"""The two kinds of allowance: one that comes back steadily, and one that comes back on a date."""

import itertools
import math
from calendar import timegm
from typing import Literal

from router.flow.messages import Allowance

MINUTE, DAY = 60.0, 86_400.0
SLACK = 1e-6  # of a request or a token, for rounding

Period = Literal["day", "month"]


class Rate:
    """What has been used drains away at the limit's pace. Whatever is over the limit is a debt."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._used = self._at = 0.0

    def used(self, now: float) -> float:
        if now != self._at:
            self._used = max(self._used - (now - self._at) * self.limit / MINUTE, 0.0)
            self._at = now
        return self._used

    def stake(self, amount: float) -> float:
        """One that wants more than a minute's worth takes that, and owes the rest as it goes."""
        return amount if amount < self.limit else self.limit

    def wait_for(self, amount: float, now: float) -> float:
        over = self.used(now) + self.stake(amount) - self.limit
        return over * MINUTE / self.limit if over > SLACK else 0.0

    def take(self, amount: float, now: float) -> None:
        self._used = self.used(now) + amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        """What has drained cannot come back as well, or a long wait would save up a burst."""
        undrained = max(self.limit * (1 - age / MINUTE), 0.0)
        self._used = max(self.used(now) - min(taken - owed, undrained), 0.0)

    def allowance(self, now: float) -> Allowance:
        used = self.used(now)
        remaining = max(math.floor(self.limit - used + SLACK), 0)
        return Allowance(int(self.limit), remaining, used * MINUTE / self.limit)


class Calendar:
    """Until it is set, the core's clock is taken to be Unix time."""

    def __init__(self) -> None:
        self.offset = 0.0

    def end_of(self, period: Period, now: float) -> float:
        """In Unix time."""
        unix_time = now + self.offset
        if period == "day":
            return (unix_time // DAY + 1) * DAY
        years = itertools.count(1970 + int(unix_time // (366 * DAY)))
        starts = (timegm((year, month, 1, 0, 0, 0)) for year in years for month in range(1, 13))
        return next(start for start in starts if start > unix_time)


class Budget:
    """A request counts in the period in which it ends, as it does in the usage ledger."""

    def __init__(self, limit: float, period: Period, calendar: Calendar) -> None:
        self.limit, self.period = limit, period
        self._calendar = calendar
        self._spent = self._open = 0.0  # by requests that have ended, and that have not
        self._ends = -math.inf

    def spent(self, now: float) -> float:
        if now + self._calendar.offset >= self._ends:
            self._spent, self._ends = 0.0, self._calendar.end_of(self.period, now)
        return self._spent

    def used(self, now: float) -> float:
        return self.spent(now) + self._open

    def seed(self, spent: float, now: float) -> None:
        """The ledger also has what was counted here while it was being read."""
        self._spent = max(self.spent(now), spent)

    def stake(self, amount: float) -> float:
        return amount

    def has_left(self, amount: float, now: float) -> bool:
        return self.spent(now) + (amount or 1) <= self.limit

    def renews_in(self, now: float) -> float:
        self.spent(now)
        return self._ends - now - self._calendar.offset

    def wait_for(self, amount: float, now: float) -> float:
        """Open requests may yet give back what they have not used, at any time."""
        if not self.has_left(amount, now):
            return self.renews_in(now)
        return 1.0 if self._spent + self._open + amount > self.limit else 0.0

    def take(self, amount: float, now: float) -> None:
        self._open += amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        self._open -= taken
        self._spent = self.spent(now) + owed


Quota = Rate | Budget
