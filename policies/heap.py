"""A priority queue whose items can be moved or removed, each in amortised O(log n)."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

# The heap is rebuilt once its outdated entries outnumber the live ones by this many.
SLACK = 8


class Heap(Generic[Item]):
    """A set of items ordered by key: the least key first, and of equal keys the one put first.

    Moving or removing an item leaves its old entry in the heap, to be dealt with when it reaches
    the top. An entry is the flat tuple `(*key, serial, item)`, since nested tuples take twice as
    long to compare.
    """

    __slots__ = ("_entries", "_live", "_serial")

    def __init__(self) -> None:
        self._entries: list[tuple[Any, ...]] = []  # the heap, outdated entries included
        self._live: dict[Item, tuple[Any, ...]] = {}  # each item's current entry
        self._serial = 0

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def __iter__(self) -> Iterator[Item]:
        """Iterate over the items, in no particular order."""
        return iter(self._live)

    def key_of(self, item: Item) -> tuple[Any, ...]:
        return self._live[item][:-2]

    def put(self, item: Item, *key: Any) -> None:
        """Add an item, or give it a new key. A key may have several parts."""
        old_entry = self._live.get(item)
        self._serial += 1
        entry = self._live[item] = key + (self._serial, item)  # noqa: RUF005
        if old_entry and old_entry < entry:
            # Most moves are towards the back. `first` makes those when it meets the old entry.
            return
        heapq.heappush(self._entries, entry)
        if len(self._entries) > 2 * len(self._live) + SLACK:
            self._rebuild()

    def discard(self, item: Item) -> None:
        """Remove an item, if it is there."""
        if self._live.pop(item, None):
            if self._entries[0][-1] == item:
                heapq.heappop(self._entries)
            elif len(self._entries) > 2 * len(self._live) + SLACK:
                self._rebuild()

    def first(self) -> Item:
        """Return the item with the least key, without removing it. There must be one."""
        entries = self._entries
        while True:
            top = entries[0]
            item: Item = top[-1]
            current = self._live.get(item)
            if current is top:
                return item
            if current:  # the item has been moved
                heapq.heapreplace(entries, current)
            else:  # the item has been removed
                heapq.heappop(entries)

    def first_key(self) -> Any:
        """Return the first part of the least key."""
        return self._live[self.first()][0]

    def _rebuild(self) -> None:
        self._entries = list(self._live.values())
        heapq.heapify(self._entries)
