"""A priority queue whose items can be moved or removed, each in amortised O(log n)."""

import heapq
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

# Outdated entries stay where they are until they outnumber the live ones by this many.
SLACK = 8


class Heap(Generic[Item]):
    """The least key comes first; of equal keys, the one put first.

    An entry is flat, `(*key, serial, item)`, since nested tuples take twice as long to compare.
    """

    __slots__ = ("_entries", "_live", "_serial")

    def __init__(self) -> None:
        self._entries: list[tuple[Any, ...]] = []
        self._live: dict[Item, tuple[Any, ...]] = {}
        self._serial = 0

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def put(self, item: Item, *key: Any) -> None:
        """Adds the item, or gives it a new key, of one part or several."""
        before = self._live.get(item)
        self._serial += 1
        entry = self._live[item] = key + (self._serial, item)  # noqa: RUF005
        if before and before < entry:
            return  # the usual move, which can wait until its old entry comes to the top
        heapq.heappush(self._entries, entry)
        if len(self._entries) > 2 * len(self._live) + SLACK:
            self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None):
            if self._entries[0][-1] == item:
                heapq.heappop(self._entries)
            elif len(self._entries) > 2 * len(self._live) + SLACK:
                self._compact()

    def first(self) -> Item:
        entries, live = self._entries, self._live
        while (entry := live.get(item := entries[0][-1])) is not entries[0]:
            if entry:
                heapq.heapreplace(entries, entry)
            else:
                heapq.heappop(entries)
        return item  # type: ignore[no-any-return]

    def first_key(self) -> Any:
        """Its first part."""
        return self._live[self.first()][0]

    def _compact(self) -> None:
        self._entries = list(self._live.values())
        heapq.heapify(self._entries)
