"""vLLM's scheduler, reduced to what decides its timing.

Each step has a budget of tokens:

1. Running sequences, oldest first, take what they have yet to compute, as far as the budget goes:
   one token when decoding, a chunk when prefilling.
2. If one lacks a block, the newest is preempted. It loses its blocks, goes to the head of the
   queue, and later computes again whatever is no longer cached.
3. Unless that happened, waiting sequences are admitted in order, up to the first that lacks budget,
   a slot, or room for all its tokens.
4. Every sequence that has caught up emits one token.

The caller keeps the time: `begin_step`, let `step.ms` pass, `end_step`. It may add and abort
sequences at any point.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

# MERGED sequence:
# MERGED One prompt and its output, as lengths.


class Sequence:
    """`block_hashes` name the prompt's leading full blocks, each hash standing for the whole
    prefix up to there. Blocks that it does not name are shared with no other sequence.
    """

    __slots__ = (
        "block_hashes",
        "blocks",
        "cached_blocks",
        "cached_tokens",
        "computed",
        "ended",
        "keep_blocks",
        "length",
        "max_length",
        "prefilled",
        "prompt_tokens",
    )

    def __init__(
        self,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Iterable[Hashable] = (),
        *,
        prefilled: bool = False,
        keep_blocks: bool = False,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.max_length = prompt_tokens + output_tokens
        self.block_hashes = list(block_hashes)
        self.prefilled = prefilled  # another engine has computed the prompt's KV
        self.keep_blocks = keep_blocks  # past the last token, for another engine to read

        self.length = prompt_tokens  # the prompt and the output so far
        self.computed = 0  # tokens whose KV is in its blocks
        self.blocks = 0  # how many it holds
        self.cached_blocks = 0  # how many of those, from the first, are in the prefix cache
        self.cached_tokens: int | None = None  # its prefix cache hit, when first admitted
        self.ended = False

    @property
    def generated(self) -> int:
        return self.length - self.prompt_tokens


# MERGED blocks:
# MERGED KV memory and the prefix cache.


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


# MERGED timing:
# MERGED How long vLLM takes to serve Llama-3.1-8B, in 16 bits, on one H100 80 GB.
# MERGED
# MERGED The costs of a token follow from the hardware. The two fixed costs were matched by hand to
# MERGED published runs (github.com/inference-sim/sim-to-real-accuracy-validation, runs 16 and 46).


STEP_MS = 7.0
# 14 GFLOP a token, at about 670 TFLOP/s.
TOKEN_MS = 0.021
# 128 KiB of KV a token, read at 3.3 TB/s.
CONTEXT_TOKEN_MS = 4.0e-5
# 0.52 MFLOP a pair of tokens, at about 500 TFLOP/s. No measurement checks this one.
TOKEN_PAIR_MS = 1.0e-6
# HTTP and tokenising: once a request, before the scheduler sees it.
FRONT_END_MS = 14.0


def step_ms(tokens: int, decode_context: int, prefill_pairs: float) -> float:
    """A step pays for each token computed, the KV its decodes read, and its prefills' attention."""
    return (
        STEP_MS
        + TOKEN_MS * tokens
        + CONTEXT_TOKEN_MS * decode_context
        + TOKEN_PAIR_MS * prefill_pairs
    )


@dataclass(frozen=True)
class SchedulerLimits:
    """The defaults are vLLM's on an H100 80 GB, with the KV memory that Llama-3.1-8B leaves."""

    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 8192
    block_size: int = 16
    num_blocks: int = 29_205
    prefix_caching: bool = True

    @property
    def kv_tokens(self) -> int:
        return self.num_blocks * self.block_size


@dataclass(slots=True)
class Step:
    tokens: int = 0
    decode_context: int = 0
    prefill_pairs: float = 0
    caught_up: list[Sequence] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return step_ms(self.tokens, self.decode_context, self.prefill_pairs)


@dataclass(slots=True)
class SchedulerTotals:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    finished: int = 0
    preemptions: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks, limits.block_size, limits.prefix_caching)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.totals = SchedulerTotals()

    def add(self, sequence: Sequence) -> None:
        if not 0 < sequence.prompt_tokens < sequence.max_length <= self.limits.kv_tokens:
            raise ValueError("a sequence needs a prompt and an output that fit in KV memory")
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Drop it wherever it is. This is also what frees blocks kept past the last token."""
        if not sequence.ended:
            sequence.ended = True
            (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def begin_step(self) -> Step | None:
        """The next step, or None if nothing can run until a sequence is added or aborted."""
        step = Step()
        preemptions = self.totals.preemptions
        self._continue_running(step)
        if self.totals.preemptions == preemptions:
            self._admit_waiting(step)
        return step if step.tokens else None

    def end_step(self, step: Step) -> list[Sequence]:
        """The sequences that emit a token. Those for which it is the last have `ended`."""
        emitting = [sequence for sequence in step.caught_up if not sequence.ended]
        for sequence in emitting:
            if sequence.length == sequence.prompt_tokens:
                self.totals.prompt_tokens += sequence.prompt_tokens
            sequence.length += 1
            if sequence.length == sequence.max_length:
                self._finish(sequence)
        self.totals.generated_tokens += len(emitting)
        return emitting

    def _continue_running(self, step: Step) -> None:
        # Preemption shortens the list from its end, which is never behind the loop.
        for sequence in self.running:
            while not self._compute(sequence, step):
                if self._preempt_newest() is sequence:
                    return

    def _admit_waiting(self, step: Step) -> None:
        while (
            self.waiting
            and step.tokens < self.limits.max_num_batched_tokens
            and len(self.running) < self.limits.max_num_seqs
            and self.pool.admit(self.waiting[0])
        ):
            sequence = self.waiting.popleft()
            self._start(sequence)
            self._compute(sequence, step)

    def _start(self, sequence: Sequence) -> None:
        self.running.append(sequence)
        sequence.computed = sequence.blocks * self.limits.block_size
        if sequence.cached_tokens is not None:
            return  # back from a preemption
        sequence.cached_tokens = sequence.computed
        self.totals.queried_tokens += sequence.prompt_tokens
        self.totals.hit_tokens += sequence.computed
        if sequence.prefilled:
            sequence.computed = sequence.prompt_tokens - 1

    def _compute(self, sequence: Sequence, step: Step) -> bool:
        """Add its next chunk to the step, unless it lacks a block. Runs once a token: keep lean."""
        past = sequence.computed
        chunk = sequence.length - past
        if step.tokens + chunk > self.limits.max_num_batched_tokens:
            chunk = self.limits.max_num_batched_tokens - step.tokens
        end = past + chunk
        if end >= sequence.blocks * self.limits.block_size and not self.pool.grow(sequence, end):
            return False
        sequence.computed = end
        step.tokens += chunk
        if chunk == 1:
            step.decode_context += end
        else:
            step.prefill_pairs += chunk * (past + chunk / 2)
        if end == sequence.length:
            step.caught_up.append(sequence)
        return True

    def _preempt_newest(self) -> Sequence:
        sequence = self.running.pop()
        self.pool.release(sequence)
        self.waiting.appendleft(sequence)
        self.totals.preemptions += 1
        return sequence

    def _finish(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.running.remove(sequence)
        self.totals.finished += 1
        if not sequence.keep_blocks:
            self.pool.release(sequence)
