"""Sees that each line is billed once, whichever process dies and when.

A line's record is stored in the same transaction as its result, and only then sent to the ledger.
It stays stored until the ledger confirms it, so the next runner may send it again. The ledger knows
a record that it has had by its id. An attempt whose result was lost is never billed.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from router.batches.store import Store
from router.request.record import RequestRecord


class Bills:
    """The stored records that the ledger has not confirmed. They are stored in numbered groups."""

    def __init__(self, store: Store, bill: Callable[[RequestRecord], None]) -> None:
        self._store = store
        self._bill = bill
        self._groups: dict[int, int] = {}  # by record
        self._left = Counter[int]()  # by group

    def __len__(self) -> int:
        return len(self._groups)

    async def send_stored(self) -> None:
        for group, records in (await self._store.bills()).items():
            self.send(group, records)

    def send(self, group: int, records: Sequence[RequestRecord]) -> None:
        new = [record for record in records if record.id not in self._groups]
        self._left[group] = len(new)
        for record in new:
            self._groups[record.id] = group
            self._bill(record)

    def confirm(self, record: RequestRecord) -> None:
        if group := self._groups.pop(record.id, None):
            self._left[group] -= 1

    async def forget_confirmed(self) -> None:
        if confirmed := [group for group, left in self._left.items() if not left]:
            await self._store.forget_bills(confirmed)
            for group in confirmed:
                del self._left[group]
