"""One attempt of a simulated request, and the hashes that stand in for its prompt's text."""

import itertools
import zlib
from collections.abc import Callable
from functools import partial

from router.flow.events import Dispatch
from serving.simulated.scheduler import Sequence
from serving.simulation.virtual_engine import Listener, VirtualEngine
from serving.simulation.workload import Lengths, Request


class VirtualCall:
    """One attempt at an answer: the prefill step if there is one, and then the tokens.

    After a pause, it goes on from the output that the client got from the `previous` call.
    """

    def __init__(
        self,
        dispatch: Dispatch,
        request: Request,
        engine: VirtualEngine,
        previous: "VirtualCall | None",
    ) -> None:
        self.attempt = dispatch.answer.attempt  # the core's id for it
        self._rank = dispatch.rank
        self.earlier_output: int = previous.delivered if previous else 0
        self.delivered: int = self.earlier_output  # the tokens that the client has, in all
        self._request = request
        self._engine = engine
        self._prefill_engine: VirtualEngine | None = None
        self._prefills: list[Sequence] = []
        self._sent = False
        # How far the engines have got with the request, and how far they had before this call.
        self._reached: Lengths = previous._reached if previous else (0, 0)
        self._reached_before = sum(self._reached)
        self._sequences = []
        budgeted = (dispatch.max_output_tokens or 0) // request.sequences
        for prompt, output in map(request.sequence_lengths, range(request.sequences)):
            room = engine.context_length - prompt
            output = max(1, min(output, request.max_tokens or room, budgeted or room, room))
            self._sequences.append(
                self._sequence(engine, prompt + self.earlier_output, output - self.earlier_output)
            )
        if previous and previous._engine is engine:
            # The blocks that the previous call wrote may still be cached.
            for sequence, earlier in zip(self._sequences, previous._sequences, strict=True):
                sequence.block_hashes = list(earlier.block_hashes)

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens or 0 for each in self._prefills or self._sequences)

    @property
    def kept_on_pause(self) -> int:
        """The tokens of this call that the client would keep if it were paused now.

        Those include any not yet reported to the core, but not a last token that is still on its
        way.
        """
        return sum(sequence.generated - sequence.ended for sequence in self._sequences)

    @property
    def recomputed_tokens(self) -> int:
        """The tokens that this call has computed although an earlier one had done so."""
        if not self._reached_before:
            return 0
        return max(0, min(self._reached_before, sum(self._progress())) - self.cached_tokens)

    def take_new_tokens(self) -> Lengths:
        """Return the input and output tokens that an engine has first reached since last asked.

        The client may not have heard of them yet.
        """
        read_before, written_before = self._reached
        read, written = self._progress()
        read = max(min(read, self._request.input_tokens), read_before)
        written = max(self.earlier_output + written, written_before)
        self._reached = read, written
        return read - read_before, written - written_before

    def prefill(self, engine: VirtualEngine, then: Callable[[], None]) -> None:
        """Run the prefill step on another engine, and call `then` when it is done."""
        self._prefill_engine = engine
        for sequence in self._sequences:
            prefill = self._sequence(engine, sequence.prompt_tokens, 1)
            prefill.keep_blocks = sequence.prefilled = True
            self._prefills.append(prefill)
        _submit_all(engine, self._prefills, lambda _, ended: then() if ended else None)

    def answer(self, listener: Listener) -> None:
        """Send the request to the engine that answers it."""
        self._free_prefills()
        self._sent = True
        _submit_all(self._engine, self._sequences, listener)

    def abort(self) -> None:
        if self._sent:
            for sequence in self._sequences:
                self._engine.abort(sequence)
        else:
            self._free_prefills()

    def _free_prefills(self) -> None:
        if self._prefill_engine:
            for sequence in self._prefills:
                self._prefill_engine.abort(sequence)

    def _progress(self) -> Lengths:
        """Return the tokens of its prompts that this call has read, and those it has written."""
        read = written = 0
        for each in self._prefills or self._sequences:
            prompt = each.prompt_tokens
            read += prompt if each.length > prompt else each.computed or each.lost
        for each in self._sequences:
            written += each.length - each.prompt_tokens
        return read, written

    def _sequence(self, engine: VirtualEngine, prompt_tokens: int, output_tokens: int) -> Sequence:
        request = self._request
        hashes = _shared_hashes(request, engine.scheduler.limits.block_size)
        return Sequence(
            prompt_tokens, output_tokens, hashes, rank=self._rank, adapter=request.adapter
        )


def _submit_all(engine: VirtualEngine, sequences: list[Sequence], listener: Listener) -> None:
    """Send an engine the sequences of one request, and tell `listener` of them as one answer."""
    if len(sequences) == 1:
        engine.submit(sequences[0], listener)
        return
    generated = [0] * len(sequences)
    total = 0
    unfinished = len(sequences)

    def on_tokens(index: int, tokens: int, ended: bool) -> None:
        nonlocal total, unfinished
        total += tokens - generated[index]
        generated[index] = tokens
        unfinished -= ended
        listener(total, not unfinished)

    for index, sequence in enumerate(sequences):
        engine.submit(sequence, partial(on_tokens, index))


def prompt_hashes(request: Request, number: int, block_tokens: int) -> tuple[int, ...]:
    """Return a hash for every full block of a prompt, as the Router would from its text.

    Blocks that no other prompt shares get one too, since a Router cannot tell which those are.
    """
    shared = _shared_hashes(request, block_tokens)
    own = range(len(shared), request.input_tokens // request.sequences // block_tokens)
    return (*shared, *(hash((0, number, block)) for block in own))


def _shared_hashes(request: Request, block_tokens: int) -> list[int]:
    """Return a hash for each full block that the prefix ids cover, chained from the first."""
    if not request.prefix_ids:
        return []
    size = request.tokens_per_id
    root = size + zlib.crc32((request.adapter or "").encode())  # adapters share no blocks
    chain = list(itertools.accumulate(request.prefix_ids, _link, initial=root))[1:]
    covered = min(request.input_tokens // request.sequences, len(chain) * size)
    return [chain[last // size] + last for last in range(block_tokens - 1, covered, block_tokens)]


def _link(previous: int, prefix_id: int) -> int:
    return hash((previous, prefix_id))  # a hash of integers is the same in every process
