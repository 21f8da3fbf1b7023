"""A limit on the tokens or the cost of a day or a month, and the grants that share it out."""

from __future__ import annotations

import itertools
import math
from calendar import timegm

from msgspec import Struct

from router.flow.config import TOKENS, Charge, Tariff
from router.flow.events import Period

DAY = 86_400.0


class Grant(Struct, frozen=True, gc=False):
    """The part of its budgets that one request may use, and no other."""

    charge: Charge
    max_output_tokens: int | None  # None if all that it asks for is covered


class Budget:
    """A limit on the weighted tokens or the cost of each UTC day or month, in whole numbers.

    A request counts in the period in which it ends, as it does in the usage ledger.
    """

    def __init__(self, period: Period, unit: int, calendar: Calendar) -> None:
        self.limit: float = 0
        self.period = period
        self.unit = unit
        self.unreported: float = 0  # spent here since other Routers were last told
        self.granted = 0  # to open requests here, including what they have used
        self.grants = 0
        self.granted_elsewhere: dict[str, tuple[int, int]] = {}  # those two, by Router
        self._calendar = calendar
        self._spent: float = 0  # by requests that have ended
        self._open: float = 0  # by requests that have not
        self._changed_at = -math.inf
        self._renews_at = -math.inf

    def binds(self, tariff: Tariff) -> bool:
        """Return whether it can hold a request back. A budget of money never stops a free model."""
        return self.unit == TOKENS or not tariff.is_free

    def spent(self, now: float) -> float:
        """Return what ended requests have used in this period, starting a new one if it is due."""
        if now + self._calendar.offset >= self._renews_at:
            self._spent = 0
            self._renews_at = self._calendar.end_of(self.period, now)
        return self._spent

    def used(self, now: float) -> float:
        return self.spent(now) + self._open

    def seed(self, billed: int, complete_until: float, now: float) -> None:
        """Take the ledger's figure. It may lack the latest spending, so then it only raises."""
        spent = self.spent(now)
        self._spent = billed if self._changed_at < complete_until else max(spent, billed)

    def share_of(self, amount: float) -> float:
        """Return how much to take at first, which is nothing: a grant sets tokens aside."""
        return 0

    def left(self, now: float) -> float:
        return self.limit - self.spent(now)

    def free(self, now: float) -> tuple[float, int]:
        """Return what is left and is in no grant, and the number of grants, over all Routers."""
        free, grants = self.left(now) - self.granted, self.grants
        for granted, count in self.granted_elsewhere.values():
            free -= granted
            grants += count
        return free, grants

    def hold(self, grant: Grant, change: int) -> None:
        """Count one grant more, or one fewer."""
        self.grants += change
        self.granted += change * grant.charge[self.unit]

    def renews_in(self, now: float) -> float:
        self.spent(now)
        return self._renews_at - now - self._calendar.offset

    def add(self, amount: float, now: float) -> None:
        self._spent = self.spent(now) + amount
        self._changed_at = now

    def take(self, amount: float, now: float) -> None:
        self._open += amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        self._open -= taken
        self.add(owed, now)
        self.unreported += owed


class Calendar:
    """Finds the ends of days and months. Until it is set, the core's time counts as Unix time."""

    def __init__(self) -> None:
        self.offset = 0.0  # Unix time less the core's time

    def end_of(self, period: Period, now: float) -> float:
        """Return the Unix time at which the current UTC day or month ends."""
        unix_time = now + self.offset
        if period == "day":
            return (unix_time // DAY + 1) * DAY
        years = itertools.count(1970 + int(unix_time // (366 * DAY)))
        starts = (timegm((year, month, 1, 0, 0, 0)) for year in years for month in range(1, 13))
        return next(start for start in starts if start > unix_time)
