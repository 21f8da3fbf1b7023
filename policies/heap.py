"""A priority queue whose items can be moved or removed, each in amortised O(log n)."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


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
        heapq.heappush(self._entries, entry)
        self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None):
            self._compact()

    def first(self) -> Item:
        return self._top()[2]

    def first_key(self) -> Any:
        return self._top()[0]

    def _top(self) -> tuple[Any, int, Item]:
        entries = self._entries
        while self._live.get(entries[0][2]) is not entries[0]:
            heapq.heappop(entries)
        return entries[0]

    def _compact(self) -> None:
        # Outdated entries stay where they are until they outnumber the live ones.
        if len(self._entries) > 2 * len(self._live) + 8:
            self._entries = list(self._live.values())
            heapq.heapify(self._entries)
