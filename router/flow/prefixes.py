"""What one replica probably has in its prefix cache. A wrong guess costs time, and nothing else."""

import bisect
from collections import OrderedDict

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
        hashes, blocks = request.prefix_hashes, self._blocks
        if not hashes or hashes[0] not in blocks:
            return 0
        # Hashes are chained and tails go first, so those present all come before those absent.
        matched = bisect.bisect_left(hashes, True, key=lambda block: block not in blocks)
        # The last token is always computed.
        return max(min(matched * request.prefix_block_tokens, request.input_tokens - 1), 0)

    def add(self, request: Request) -> None:
        blocks, size = self._blocks, request.prefix_block_tokens
        for block in reversed(request.prefix_hashes):
            self._tokens += size - blocks.pop(block, 0)
            blocks[block] = size
        while self._tokens > self.capacity or len(blocks) > MAX_BLOCKS:
            self._tokens -= blocks.popitem(last=False)[1]
