"""What one replica probably has in its prefix cache. A wrong guess costs time, and nothing else."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from policies import Request

ASSUMED_CAPACITY = 500_000  # tokens, for an engine that does not say
MAX_BLOCKS = 65_536


class PrefixIndex:
    """Evicts as vLLM does: the least recently used first, and a prompt's tail before its head."""

    def __init__(self) -> None:
        self.capacity = ASSUMED_CAPACITY
        self._blocks: OrderedDict[int, int] = OrderedDict()  # each hash, with its tokens
        self._tokens = 0

    def cached_tokens(self, request: Request) -> int:
        hashes = request.prefix_hashes
        if not hashes or hashes[0] not in self._blocks:
            return 0
        matched = self._leading(hashes)
        # The last token is always computed.
        return max(min(matched * request.prefix_block_tokens, request.input_tokens - 1), 0)

    def add(self, request: Request) -> None:
        blocks, tokens, size = self._blocks, self._tokens, request.prefix_block_tokens
        for block in reversed(request.prefix_hashes):
            if block in blocks:
                tokens -= blocks.pop(block)
            blocks[block] = size
            tokens += size
        while tokens > self.capacity or len(blocks) > MAX_BLOCKS:
            tokens -= blocks.popitem(False)[1]
        self._tokens = tokens

    def _leading(self, hashes: Sequence[int]) -> int:
        """Hashes are chained and tails go first, so those present come before those absent."""
        return bisect.bisect_left(hashes, True, key=lambda block: block not in self._blocks)
