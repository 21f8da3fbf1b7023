"""What has not reached the file yet. It stays small however long the file is out of use."""

from collections import defaultdict, deque
from collections.abc import Iterable
from copy import copy

from router.usage.rows import OTHERS, Line, Totals, TotalsKey, UsageRow, day_of

MAX_ROWS = 100_000
NAMES_A_DAY = 5000  # of unlisted tenants, since a caller can make up any number

_DAY = 86_400


class Backlog:
    """A row that must be dropped is first added to `totals`, so it is still billed."""

    def __init__(self) -> None:
        self.rows: deque[UsageRow] = deque()
        self.totals: defaultdict[TotalsKey, Totals] = defaultdict(Totals)
        self.dropped = 0
        self.listed: frozenset[str] = frozenset()
        self._days: dict[float, tuple[str, set[str]]] = {}  # the latest, with their names
        self._written: set[tuple[float, str]] = set()

    def add(self, row: UsageRow) -> None:
        self.rows.append(row)
        if len(self.rows) > MAX_ROWS:
            self.dropped += 1
            self._count(self.unwritten([self.rows.popleft()]), self.totals)

    def unwritten(self, rows: Iterable[UsageRow]) -> list[UsageRow]:
        """Gateways offer a new Router again the records that the old one had not yet confirmed."""
        return [row for row in rows if (row.ended, row.request_id) not in self._written]

    def lines(self, rows: Iterable[UsageRow]) -> list[Line]:
        """`totals`, with these rows added."""
        totals = defaultdict(Totals, {key: copy(sums) for key, sums in self.totals.items()})
        self._count(rows, totals)
        return list(totals.items())

    def recall(self, time: float, named: set[str], written: set[tuple[float, str]]) -> None:
        """What the file has already: that day's unlisted tenants, and its last rows."""
        self._day(time)[1].update(named)
        self._written = written

    def _count(self, rows: Iterable[UsageRow], totals: defaultdict[TotalsKey, Totals]) -> None:
        for row in rows:
            day, named = self._day(row.ended)
            totals[TotalsKey(day, self._name(row.tenant, named), row.model, row.objective)].count(
                row
            )

    def _day(self, time: float) -> tuple[str, set[str]]:
        if (number := time // _DAY) not in self._days:
            self._days = dict(list(self._days.items())[-1:])
            self._days[number] = str(day_of(number * _DAY)), set()
        return self._days[number]

    def _name(self, tenant: str, named: set[str]) -> str:
        """The first to come keep their names, so a name's totals are those of its whole day."""
        if tenant in self.listed:
            return tenant
        if len(named) < NAMES_A_DAY:
            named.add(tenant)
        return tenant if tenant in named else OTHERS
