"""Which prompts one replica has in its prefix cache."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from policies import Request
from router.engine_protocol import MAX_WATCHED_PROMPTS, EngineReport

ASSUMED_KV_CAPACITY = 500_000  # tokens, for an engine that does not say
MAX_INDEXED_BLOCKS = 65_536
# An engine that reports its evictions is believed, up to this many times its capacity. The bound
# clears away the prompts whose eviction went unheard.
REPORTED_SLACK = 2


class _Prompt(Struct, eq=False, gc=False):
    """One request's prompt. Each block belongs to the last prompt that used it."""

    hashes: Sequence[int]  # of its own blocks, which follow one another
    tokens: int
    block_tokens: int
    start: int = 0  # the number of its first own block


class PrefixIndex:
    """What one replica has in its prefix cache. A wrong entry costs only time.

    A prompt counts as cached from its dispatch until the engine reports that it is evicted. For an
    engine that does not report, the index evicts as vLLM would: the least recently used first, and
    a prompt's tail before its head.

    Only the first of a prompt's own blocks is indexed, so a long prompt costs little more than a
    short one.
    """

    def __init__(self) -> None:
        self.capacity = ASSUMED_KV_CAPACITY
        self._offload_tokens = 0
        self._evicted: dict[int, float] | None = None  # as last reported
        self._by_first_block: dict[int, _Prompt] = {}
        self._by_age: OrderedDict[_Prompt, None] = OrderedDict()
        self._watched: OrderedDict[int, _Prompt] = OrderedDict()  # the latest, by request
        self._blocks = self._tokens = 0

    def cached_tokens(self, request: Request) -> int:
        """Return how many tokens of a request's prompt are probably cached."""
        hashes = request.prefix_hashes
        if not hashes or hashes[0] not in self._by_first_block:
            return 0
        matched = sum([blocks for _, blocks in self._owners(hashes)])
        # The last token is always computed.
        return max(min(matched * request.prefix_block_tokens, request.input_tokens - 1), 0)

    def add(self, request: Request) -> None:
        """Record a prompt's blocks as just used, and evict what no longer fits."""
        hashes = request.prefix_hashes
        if hashes[0] in self._by_first_block:
            for earlier, blocks in list(self._owners(hashes)):
                earlier.start += blocks
                self._assign(earlier, earlier.hashes[blocks:])
        prompt = _Prompt((), request.input_tokens, request.prefix_block_tokens)
        self._assign(prompt, hashes)
        most = max(self.capacity, self._offload_tokens)
        if self._evicted is not None:
            most *= REPORTED_SLACK
            self._watch(request.id, prompt)
        while self._tokens > most or self._blocks > MAX_INDEXED_BLOCKS:
            oldest = next(iter(self._by_age))
            by_tokens = (most - self._tokens) // (oldest.block_tokens or 1)
            self._assign(oldest, oldest.hashes[: min(by_tokens, MAX_INDEXED_BLOCKS - self._blocks)])

    def take_report(self, report: EngineReport | None) -> None:
        """Remove what the engine has newly evicted. With None, go back to guessing."""
        known = self._evicted or {}
        self._evicted = report.evicted if report else None
        self._offload_tokens = report.offload_tokens if report else 0
        if self._evicted and self._evicted != known:
            for request, share in self._evicted.items() - known.items():
                if prompt := self._watched.get(request):
                    kept = int(share * prompt.tokens) // max(prompt.block_tokens, 1)
                    self._assign(prompt, prompt.hashes[: max(kept - prompt.start, 0)])
                    if not share:
                        del self._watched[request]

    def _watch(self, request: int, prompt: _Prompt) -> None:
        """Keep a request's prompt at hand for as long as the engine may report on it."""
        self._watched[request] = prompt
        self._watched.move_to_end(request)
        if len(self._watched) > MAX_WATCHED_PROMPTS:
            self._watched.popitem(last=False)

    def _assign(self, prompt: _Prompt, hashes: Sequence[int]) -> None:
        """Make these a prompt's own blocks. One that is left with none is forgotten."""
        growth = len(hashes) - len(prompt.hashes)
        self._blocks += growth
        self._tokens += growth * prompt.block_tokens
        if prompt.hashes:
            del self._by_first_block[prompt.hashes[0]]
        prompt.hashes = hashes
        if not hashes:
            self._by_age.pop(prompt, None)
            return
        # An eviction had cut this one off from its prompt's head, or else two hashes collide.
        if stranded := self._by_first_block.get(hashes[0]):
            self._assign(stranded, ())
        self._by_first_block[hashes[0]] = prompt
        self._by_age[prompt] = None

    def _owners(self, hashes: Sequence[int]) -> Iterator[tuple[_Prompt, int]]:
        """Yield the owners of a prompt's leading blocks in order, each with how many it has."""
        depth = 0
        while depth < len(hashes) and (owner := self._by_first_block.get(hashes[depth])):
            blocks = _blocks_in_common(owner.hashes, hashes, depth)
            yield owner, blocks
            depth += blocks


def _blocks_in_common(own: Sequence[int], hashes: Sequence[int], depth: int) -> int:
    """Return how far `own`, whose first is `hashes[depth]`, goes on as `hashes` does.

    Hashes are chained, so those that agree come before those that differ.
    """
    most = min(len(own), len(hashes) - depth)
    if own[most - 1] == hashes[depth + most - 1]:
        return most
    return bisect.bisect_left(range(most), True, 1, key=lambda at: own[at] != hashes[depth + at])
