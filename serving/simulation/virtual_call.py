"""One attempt of a simulated request, and the hashes that stand in for its prompt's text."""

import itertools
from collections.abc import Callable

from router.flow.events import Dispatch
from serving.simulated.scheduler import Sequence
from serving.simulation.virtual_engine import Listener, VirtualEngine
from serving.simulation.workload import Request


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
        self._prefill: tuple[VirtualEngine, Sequence] | None = None
        self._sent = False
        room = engine.context_length - request.input_tokens
        output = max(1, min(request.output_tokens, request.max_tokens or room, room))
        self.sequence = self._sequence(engine, output - self.earlier_output)
        if previous and previous._engine is engine:
            # The blocks that the previous call wrote may still be cached.
            self.sequence.block_hashes = list(previous.sequence.block_hashes)

    @property
    def cached_tokens(self) -> int:
        return (self._prefill[1] if self._prefill else self.sequence).cached_tokens or 0

    @property
    def kept_on_pause(self) -> int:
        """The tokens of this call that the client would keep if it were paused now.

        Those include any not yet reported to the core, but not a last token that is still on its
        way.
        """
        generated = self.sequence.generated
        return generated - 1 if self.sequence.ended else generated

    def prefill(self, engine: VirtualEngine, then: Callable[[], None]) -> None:
        """Run the prefill step on another engine, and call `then` when it is done."""
        sequence = self._sequence(engine, 1)
        sequence.keep_blocks = self.sequence.prefilled = True
        self._prefill = engine, sequence
        engine.submit(sequence, lambda *_: then())

    def answer(self, listener: Listener) -> None:
        """Send the request to the engine that answers it."""
        self._free_prefill()
        self._sent = True
        self._engine.submit(self.sequence, listener)

    def abort(self) -> None:
        if self._sent:
            self._engine.abort(self.sequence)
        else:
            self._free_prefill()

    def _free_prefill(self) -> None:
        if self._prefill:
            self._prefill[0].abort(self._prefill[1])

    def _sequence(self, engine: VirtualEngine, output_tokens: int) -> Sequence:
        hashes = _shared_hashes(self._request, engine.scheduler.limits.block_size)
        return Sequence(
            self._request.input_tokens + self.earlier_output, output_tokens, hashes, rank=self._rank
        )


def prompt_hashes(request: Request, number: int, block_tokens: int) -> tuple[int, ...]:
    """Return a hash for every full block of a prompt, as the Router would from its text.

    Blocks that no other prompt shares get one too, since a Router cannot tell which those are.
    """
    shared = _shared_hashes(request, block_tokens)
    own = range(len(shared), request.input_tokens // block_tokens)
    return (*shared, *(hash((0, number, block)) for block in own))


def _shared_hashes(request: Request, block_tokens: int) -> list[int]:
    """Return a hash for each full block that the prefix ids cover, chained from the first."""
    size = request.tokens_per_id
    chain = list(itertools.accumulate(request.prefix_ids, _link, initial=size))[1:]
    covered = min(request.input_tokens, len(chain) * size)
    return [chain[last // size] + last for last in range(block_tokens - 1, covered, block_tokens)]


def _link(previous: int, prefix_id: int) -> int:
    return hash((previous, prefix_id))  # a hash of integers is the same in every process
