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

from collections import deque
from dataclasses import dataclass, field

from serving.simulated.blocks import BlockPool
from serving.simulated.sequence import Sequence
from serving.simulated.timing import step_ms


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
