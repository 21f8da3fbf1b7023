"""KV memory and the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable

from serving.simulated.sequence import Sequence


class BlockPool:
    """A block is empty, private to one sequence, or full and cached under its hash.

    A cached block that nobody holds is idle: it counts as free, and can be hit until it is evicted.
    Blocks with no hash are all alike, so they are only counted.
    """

    def __init__(self, capacity: int, block_size: int, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._empty = capacity
        self._references: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, None] = OrderedDict()  # least recently used first

    @property
    def free(self) -> int:
        return self._empty + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.capacity

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Give it its cached prefix, if there is room for all the rest of it too."""
        hits = self._cached_prefix(sequence)
        already_held = sum(block in self._references for block in hits)
        if self.blocks_for(sequence.length) - already_held > self.free:
            return False
        for block in hits:
            self._hold(block)
        sequence.blocks = sequence.cached_blocks = len(hits)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make it hold the blocks for its first `tokens`, if there is room."""
        lacking = self.blocks_for(tokens) - sequence.blocks
        if lacking > self.free:
            return False
        for _ in range(lacking - self._empty):
            self._idle.popitem(last=False)
        self._empty = max(0, self._empty - lacking)
        sequence.blocks += lacking
        if self.prefix_caching:
            self._cache(sequence, tokens // self.block_size)
        return True

    def release(self, sequence: Sequence) -> None:
        # Tail first, so that the head, which more prompts share, is evicted last.
        for block in reversed(sequence.block_hashes[: sequence.cached_blocks]):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                self._idle[block] = None
        self._empty += sequence.blocks - sequence.cached_blocks
        sequence.blocks = sequence.cached_blocks = 0

    def check_integrity(self, holders: Iterable[Sequence]) -> None:
        """Check the books against the sequences that hold blocks."""
        references: Counter[Hashable] = Counter()
        private = 0
        for sequence in holders:
            references.update(sequence.block_hashes[: sequence.cached_blocks])
            private += sequence.blocks - sequence.cached_blocks
        assert references == self._references
        assert self._idle.keys().isdisjoint(references)
        assert private + len(references) + self.free == self.capacity

    def _cached_prefix(self, sequence: Sequence) -> list[Hashable]:
        hits = []
        # The last token is always computed, because that is what yields the next one.
        for block in sequence.block_hashes[: (sequence.length - 1) // self.block_size]:
            if not self._is_cached(block):
                break
            hits.append(block)
        return hits

    def _cache(self, sequence: Sequence, full_blocks: int) -> None:
        hashes = sequence.block_hashes
        while len(hashes) < full_blocks:
            hashes.append(object())  # only this sequence can hit it, after a preemption
        for block in hashes[sequence.cached_blocks : full_blocks]:
            if self._is_cached(block):
                self._empty += 1  # one copy is enough
            self._hold(block)
        sequence.cached_blocks = full_blocks

    def _is_cached(self, block: Hashable) -> bool:
        return block in self._references or block in self._idle

    def _hold(self, block: Hashable) -> None:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
