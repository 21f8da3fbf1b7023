"""The step model: vLLM's scheduler, reduced to what decides its timing.

Each step has a budget of tokens:

1. Running sequences, oldest first, take what they have yet to compute, as far as the budget goes:
   one token when decoding, a chunk when prefilling.
2. If one lacks a block, the newest is preempted. It loses its blocks, goes to the head of the
   queue, and later computes again whatever is no longer cached.
3. Unless that happened, waiting sequences are admitted in order, up to the first that lacks budget,
   a slot, or room for all its tokens.
4. Every sequence that has computed all its tokens so far emits one more.

With an `Arbiter`, which is Sluice's scheduler plugin, each step first follows its plan.

The caller keeps the time: `begin_step`, let `step.ms` pass, `end_step`. It may add and abort
sequences at any point.
"""

import bisect
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field

from router.engine_protocol import UNRANKED, EngineReport, Rank
from serving.arbiter import Arbiter, Plan
from serving.cache_watch import CacheWatch

# How long vLLM takes to serve Llama-3.1-8B, in 16 bits, on one H100 80 GB. The costs of a token
# follow from the hardware. The two fixed costs, STEP_MS and FRONT_END_MS, were matched by hand to
# published runs (github.com/inference-sim/sim-to-real-accuracy-validation, runs 16 and 46). None
# of those runs has long prompts, and this project has not checked the model on a GPU.
STEP_MS = 7.0
TOKEN_MS = 0.021  # 14 GFLOP a token, at about 670 TFLOP/s
CONTEXT_TOKEN_MS = 4.0e-5  # 128 KiB of KV a token, read at 3.3 TB/s
TOKEN_PAIR_MS = 1.0e-6  # 0.52 MFLOP a pair of tokens, at about 500 TFLOP/s; no run checks this
FRONT_END_MS = 14.0  # HTTP and tokenising: once a request, before the scheduler sees it


def step_ms(tokens: int, decode_context: int, prefill_pairs: float) -> float:
    """Return how long a step takes. The arguments are the fields of `Step`."""
    return (
        STEP_MS
        + TOKEN_MS * tokens
        + CONTEXT_TOKEN_MS * decode_context
        + TOKEN_PAIR_MS * prefill_pairs
    )


@dataclass(frozen=True)
class SchedulerLimits:
    """The size of an engine: its batch limits and its KV memory.

    The defaults are vLLM's on an H100 80 GB, with the KV memory that Llama-3.1-8B leaves.
    """

    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 8192
    block_size: int = 16
    num_blocks: int = 29_205
    prefix_caching: bool = True
    max_loras: int = 1  # the adapters that one step can use
    by_priority: bool = False  # vLLM's `--scheduling-policy priority`

    @property
    def kv_tokens(self) -> int:
        return self.num_blocks * self.block_size


class Sequence:
    """One prompt and its output, as lengths: the step model has no text.

    `block_hashes` name the prompt's leading full blocks, and each hash stands for the whole prefix
    up to there. Blocks without a hash are shared with no other sequence.
    """

    __slots__ = (
        "adapter",
        "block_hashes",
        "blocks",
        "cached_blocks",
        "cached_tokens",
        "computed",
        "ended",
        "keep_blocks",
        "length",
        "lost",
        "max_length",
        "preemptions",
        "prefilled",
        "prompt_tokens",
        "rank",
        "waiting_since",
    )

    def __init__(
        self,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Iterable[Hashable] = (),
        *,
        prefilled: bool = False,
        keep_blocks: bool = False,
        rank: Rank = UNRANKED,
        adapter: str | None = None,
    ) -> None:
        self.rank = rank
        self.adapter = adapter
        self.prompt_tokens = prompt_tokens
        self.max_length = prompt_tokens + output_tokens
        self.block_hashes = list(block_hashes)
        self.prefilled = prefilled  # another engine has computed the prompt's KV
        self.keep_blocks = keep_blocks  # after its last token, for another engine to read

        self.length = prompt_tokens  # the prompt and the output so far
        self.computed = 0  # tokens whose KV is in its blocks
        self.blocks = 0  # how many it holds
        self.cached_blocks = 0  # how many of those, from the first, are in the prefix cache
        self.cached_tokens: int | None = None  # its prefix cache hit, when first admitted
        self.ended = False
        self.preemptions = 0
        self.lost = 0  # the tokens that it had computed when it was last preempted
        self.waiting_since = 0.0

    @property
    def generated(self) -> int:
        return self.length - self.prompt_tokens


@dataclass(slots=True)
class Step:
    """The work of one forward pass over the batch."""

    tokens: int = 0  # computed in this step
    decode_context: int = 0  # tokens whose KV the decodes read
    prefill_pairs: float = 0  # pairs of tokens that the prefills' attention covers
    caught_up: list[Sequence] = field(default_factory=list)  # these emit a token at its end

    @property
    def ms(self) -> float:
        return step_ms(self.tokens, self.decode_context, self.prefill_pairs)


@dataclass(slots=True)
class SchedulerTotals:
    """What an engine has done since it started, for its metrics."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    finished: int = 0
    preemptions: int = 0
    queried_tokens: int = 0  # looked up in the prefix cache
    hit_tokens: int = 0  # found there
    recomputed_tokens: int = 0  # computed a second time, after a preemption


class Scheduler:
    """Decides which sequences each step computes, by the rules in the module's docstring."""

    def __init__(self, limits: SchedulerLimits, arbiter: Arbiter[Sequence] | None = None) -> None:
        self.limits = limits
        self.arbiter = arbiter
        self.pool = BlockPool(limits.num_blocks, limits.block_size, limits.prefix_caching)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.totals = SchedulerTotals()
        self.deferred = 0  # the waiting sequences that the last step had no adapter slot for
        self.max_sequences = limits.max_num_seqs
        self.max_step_tokens = limits.max_num_batched_tokens
        self.kv_capacity = limits.kv_tokens
        self._cache_watch = CacheWatch[Hashable](self.pool.is_cached, limits.block_size)
        self._budget = 0  # the tokens that the step being made may have
        self._now = 0.0

    def add(self, sequence: Sequence, now: float = 0.0) -> None:
        if not 0 < sequence.prompt_tokens < sequence.max_length <= self.limits.kv_tokens:
            raise ValueError("a sequence needs a prompt and an output that fit in KV memory")
        sequence.waiting_since = now
        if self.limits.by_priority:
            bisect.insort(self.waiting, sequence, key=_by_priority)
        else:
            self.waiting.append(sequence)
        if self.arbiter:
            self.arbiter.added(sequence)
            self._cache_watch.started(sequence.rank.request)

    def abort(self, sequence: Sequence) -> None:
        """Drop a sequence, waiting or running. This also frees the blocks of `keep_blocks`."""
        if not sequence.ended:
            sequence.ended = True
            holder = self.running if sequence.blocks else self.waiting
            holder.remove(sequence)
            self._tell_of_end(sequence)
        self.pool.release(sequence)

    def begin_step(self, now: float = 0.0) -> Step | None:
        """Return the next step, or None if nothing can run until an `add` or an `abort`."""
        self._now = now
        plan = self.arbiter.plan(self, now) if self.arbiter else None
        if plan:
            self._follow(plan)
        step = self._make_step(plan)
        if plan and not step.tokens:
            step = self._make_step(None)
        return step if step.tokens else None

    def report(self, now: float, force: bool = False) -> EngineReport | None:
        """Return the scheduler plugin's report, if one is due."""
        report = self.arbiter.report(self, now, force) if self.arbiter else None
        if report:
            report.evicted = self._cache_watch.evictions(now, not self.running)
        return report

    @property
    def kv_usage(self) -> float:
        return self.pool.usage

    @property
    def spare_blocks(self) -> int:
        blocks_for = self.pool.blocks_for
        return self.pool.free - sum(blocks_for(each.length) - each.blocks for each in self.running)

    def blocks_to_start(self, sequence: Sequence) -> int | None:
        if sequence.adapter and not self._has_adapter_slot(sequence, self._adapters()):
            return None
        return self.pool.lacking(sequence)

    def blocks_freed_by(self, sequence: Sequence) -> int:
        return self.pool.blocks_for(sequence.length) - self.pool.shared_blocks(sequence)

    def end_step(self, step: Step) -> list[Sequence]:
        """Return the sequences that emit a token. Those for which it is the last have `ended`."""
        if self.arbiter:
            # The arbiter compares only times of steps, so the model's own will do at any `speed`.
            seconds = step.ms / 1000
            self.arbiter.step_times.observe(
                step.tokens, step.decode_context, step.prefill_pairs, seconds
            )
        emitting = [sequence for sequence in step.caught_up if not sequence.ended]
        for sequence in emitting:
            if sequence.length == sequence.prompt_tokens:
                self.totals.prompt_tokens += sequence.prompt_tokens
            sequence.length += 1
            if sequence.length == sequence.max_length:
                self._finish(sequence)
        self.totals.generated_tokens += len(emitting)
        return emitting

    def _follow(self, plan: Plan[Sequence]) -> None:
        for sequence in plan.preempted:
            self._preempt(sequence)
        self.running = plan.running
        self.waiting = deque(plan.waiting)

    def _make_step(self, plan: Plan[Sequence] | None) -> Step:
        step = Step()
        self._budget = plan.max_tokens if plan else self.limits.max_num_batched_tokens
        preemptions_before = self.totals.preemptions
        self._continue_running(step, plan.skipped if plan else ())
        if self.totals.preemptions == preemptions_before:
            self._admit_waiting(step, plan.max_started if plan else len(self.waiting))
        return step

    def _continue_running(self, step: Step, skipped: Container[Sequence]) -> None:
        # Preemption removes from this list, which is safe: the loop has not passed there.
        for sequence in self.running:
            if step.tokens >= self._budget:
                return
            if skipped and sequence in skipped:
                continue
            while not self._compute(sequence, step):
                victim = self.running.pop(self._victim_index(sequence))
                self._preempt(victim)
                if self.limits.by_priority:
                    bisect.insort_left(self.waiting, victim, key=_by_priority)
                else:
                    self.waiting.appendleft(victim)
                if victim is sequence:
                    return

    def _victim_index(self, lacking: Sequence) -> int:
        """Return whom to preempt for a block: the newest, or the newest of the lowest priority."""
        if not self.limits.by_priority:
            return -1
        later = range(self.running.index(lacking), len(self.running))
        return max(later, key=lambda index: (_by_priority(self.running[index]), index))

    def _admit_waiting(self, step: Step, most: int) -> None:
        deferred = []
        adapters = None
        while (
            self.waiting
            and most > 0
            and step.tokens < self._budget
            and len(self.running) < self.limits.max_num_seqs
        ):
            sequence = self.waiting[0]
            if sequence.adapter:
                adapters = adapters or self._adapters()
                if not self._has_adapter_slot(sequence, adapters):
                    deferred.append(self.waiting.popleft())
                    continue
                adapters.add(sequence.adapter)
            if not self.pool.admit(sequence):
                break
            most -= 1
            self._start(self.waiting.popleft())
            self._compute(sequence, step)
        self.deferred = len(deferred)
        self.waiting.extendleft(reversed(deferred))

    def _adapters(self) -> set[str]:
        return {sequence.adapter for sequence in self.running if sequence.adapter}

    def _has_adapter_slot(self, sequence: Sequence, adapters: set[str]) -> bool:
        return sequence.adapter in adapters or len(adapters) < self.limits.max_loras

    def _start(self, sequence: Sequence) -> None:
        """Make an admitted sequence a running one, which skips the tokens that are cached."""
        self.running.append(sequence)
        sequence.computed = sequence.blocks * self.limits.block_size
        if sequence.cached_tokens is not None:
            # It is back from a preemption, and has been counted already.
            self.totals.recomputed_tokens += max(sequence.lost - sequence.computed, 0)
            return
        sequence.cached_tokens = sequence.computed
        self.totals.queried_tokens += sequence.prompt_tokens
        self.totals.hit_tokens += sequence.computed
        if sequence.prefilled:
            sequence.computed = sequence.prompt_tokens - 1

    def _compute(self, sequence: Sequence, step: Step) -> bool:
        """Add a sequence's next chunk to the step. Return False if there is no block for it.

        This runs once for every token of a simulation, so keep it lean.
        """
        past = sequence.computed
        chunk = sequence.length - past
        if step.tokens + chunk > self._budget:
            chunk = self._budget - step.tokens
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

    def _preempt(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        sequence.lost = sequence.computed
        sequence.computed = 0
        sequence.preemptions += 1
        sequence.waiting_since = self._now
        self.totals.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.running.remove(sequence)
        self.totals.finished += 1
        self._tell_of_end(sequence)
        if not sequence.keep_blocks:
            self.pool.release(sequence)

    def _tell_of_end(self, sequence: Sequence) -> None:
        if self.arbiter:
            self.arbiter.removed(sequence)
            request = sequence.rank.request
            self._cache_watch.ended(request, sequence.prompt_tokens, sequence.block_hashes)


def _by_priority(sequence: Sequence) -> int:
    return -sequence.rank.priority


class BlockPool:
    """An engine's KV memory and its prefix cache.

    A block is empty, private to one sequence, or full and cached under its hash. A cached block
    that no sequence holds is idle: it counts as free, and can be hit until it is evicted. Blocks
    with no hash are all alike, so they are only counted.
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

    def is_cached(self, block: Hashable) -> bool:
        return block in self._references or block in self._idle

    def lacking(self, sequence: Sequence) -> int:
        """Return the free blocks that a waiting sequence needs, for all of its tokens so far."""
        already_held = sum(block in self._references for block in self._cached_prefix(sequence))
        return self.blocks_for(sequence.length) - already_held

    def shared_blocks(self, sequence: Sequence) -> int:
        """Return how many of a sequence's blocks another also holds. They are its first ones."""
        cached = range(sequence.cached_blocks)
        hashes = sequence.block_hashes
        return bisect.bisect(cached, False, key=lambda index: self._references[hashes[index]] < 2)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its cached prefix. Return False if the rest of it would not fit."""
        hits = self._cached_prefix(sequence)
        already_held = sum(block in self._references for block in hits)
        if self.blocks_for(sequence.length) - already_held > self.free:
            return False
        for block in hits:
            self._hold(block)
        sequence.blocks = sequence.cached_blocks = len(hits)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence the blocks for its first `tokens`. Return False if there is no room."""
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
        """Take back all of a sequence's blocks. The cached ones can still be hit."""
        # Tail first, so that the head, which more prompts share, is evicted last.
        for block in reversed(sequence.block_hashes[: sequence.cached_blocks]):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                self._idle[block] = None
        self._empty += sequence.blocks - sequence.cached_blocks
        sequence.blocks = sequence.cached_blocks = 0

    def forget_idle(self) -> None:
        """Empty the prefix cache of all that no sequence holds."""
        self._empty += len(self._idle)
        self._idle.clear()

    def check_integrity(self, holders: Iterable[Sequence]) -> None:
        """Assert that the pool's counts agree with the sequences that hold its blocks."""
        references: Counter[Hashable] = Counter()
        private = 0
        for sequence in holders:
            references.update(sequence.block_hashes[: sequence.cached_blocks])
            private += sequence.blocks - sequence.cached_blocks
        assert references == self._references
        assert self._idle.keys().isdisjoint(references)
        assert private + len(references) + self.free == self.capacity

    def _cached_prefix(self, sequence: Sequence) -> list[Hashable]:
        """Return the hashes of a sequence's leading blocks that are in the cache."""
        hits = []
        # The last token is always computed, because that is what yields the next one.
        for block in sequence.block_hashes[: (sequence.length - 1) // self.block_size]:
            if not self.is_cached(block):
                break
            hits.append(block)
        return hits

    def _cache(self, sequence: Sequence, full_blocks: int) -> None:
        """Put a sequence's first `full_blocks` in the prefix cache."""
        hashes = sequence.block_hashes
        while len(hashes) < full_blocks:
            hashes.append(object())  # a hash that only this sequence can hit, after a preemption
        for block in hashes[sequence.cached_blocks : full_blocks]:
            if self.is_cached(block):
                self._empty += 1  # another sequence has cached the same block, so free ours
            self._hold(block)
        sequence.cached_blocks = full_blocks

    def _hold(self, block: Hashable) -> None:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
