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
        self._day, self._day_number = "", -1.0
        self._named: set[str] = set()

    def add(self, row: Row) -> None:
        self.dropped += len(self.rows) == self.rows.maxlen
        self.rows.append(row)
        self._turn_to(row.ended)
        self.totals[Key(self._day, self._name(row.tenant), row.model, row.objective)].count(row)

    def recall(self, time: float, named: set[str]) -> None:
        """The unlisted tenants that the file already has for that day."""
        self._turn_to(time)
        self._named |= named

    def _turn_to(self, time: float) -> None:
        if (number := time // _DAY) != self._day_number:
            self._day, self._day_number, self._named = str(day_of(number * _DAY)), number, set()

    def _name(self, tenant: str) -> str:
        """The first to come keep their names, so a name's totals are those of its whole day."""
        if tenant in self.listed:
            return tenant
        if len(self._named) < NAMES_A_DAY:
            self._named.add(tenant)
        return tenant if tenant in self._named else OTHERS
