"""A priority queue whose items can be moved or removed, each in amortised O(log n)."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

# Outdated entries stay where they are until they outnumber the live ones by this many.
SLACK = 8


class Heap(Generic[Item]):
    """The least key comes first; of equal keys, the one put first."""

    __slots__ = ("_entries", "_live", "_serial")

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, Item]] = []
        self._live: dict[Item, tuple[Any, int, Item]] = {}
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def put(self, item: Item, key: Any) -> None:
        """Adds the item, or gives it a new key."""
        entry = self._live[item] = (key, next(self._serial), item)
        entries = self._entries
        if entries and entries[0][2] == item:
            heapq.heapreplace(entries, entry)  # the usual move, and it leaves nothing outdated
            return
        heapq.heappush(entries, entry)
        if len(entries) > 2 * len(self._live) + SLACK:
            self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None) and len(self._entries) > 2 * len(self._live) + SLACK:
            self._compact()

    def first(self) -> Item:
        entries = self._entries
        while self._live.get(entries[0][2]) is not entries[0]:
            heapq.heappop(entries)
        return entries[0][2]

    def first_key(self) -> Any:
        return self._live[self.first()][0]

    def _compact(self) -> None:
        self._entries = list(self._live.values())
        heapq.heapify(self._entries)
