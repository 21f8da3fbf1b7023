"""What has not reached the file yet. It stays small however long the file is out of use."""

from collections import defaultdict, deque

from router.usage.rows import OTHERS, Key, Row, Totals, day_of

MAX_ROWS = 100_000
NAMES_A_DAY = 5000  # of unlisted tenants, since a caller can make up any number

_DAY = 86_400


class Backlog:
    """A row is added to its day's totals at once. So one that is dropped is still billed."""

    def __init__(self) -> None:
        self.rows: deque[Row] = deque(maxlen=MAX_ROWS)
        self.totals: defaultdict[Key, Totals] = defaultdict(Totals)
        self.dropped = 0
        self.listed: frozenset[str] = frozenset()
        self._days: dict[float, tuple[str, set[str]]] = {}  # the latest, with their names
        self._written: set[tuple[float, str]] = set()

    def add(self, row: Row) -> None:
        if (row.ended, row.request_id) in self._written:
            return
        self.dropped += len(self.rows) == self.rows.maxlen
        self.rows.append(row)
        day, named = self._day(row.ended)
        self.totals[Key(day, self._name(row.tenant, named), row.model, row.objective)].count(row)

    def recall(self, time: float, named: set[str], written: set[tuple[float, str]]) -> None:
        """What the file has already: that day's unlisted tenants, and its last rows.

        Gateways offer a new Router again the records that the old one had not yet confirmed.
        """
        self._day(time)[1].update(named)
        self._written = written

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
