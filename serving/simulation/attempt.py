"""One try at an answer: the prefill step if there is one, then the tokens."""

from collections.abc import Callable

from serving.simulated.sequence import Sequence
from serving.simulation.engine import Listener, VirtualEngine
from serving.simulation.prefixes import shared_hashes
from serving.simulation.workload import Request


class VirtualCall:
    def __init__(
        self, id: int, request: Request, engine: VirtualEngine, before: "VirtualCall | None"
    ) -> None:
        """It goes on from the output that the client got from `before`."""
        self.id = id
        self.earlier_output: int = before.delivered if before else 0
        self.delivered: int = self.earlier_output
        self._request = request
        self._engine = engine
        self._prefill: tuple[VirtualEngine, Sequence] | None = None
        self._sent = False
        room = engine.context_length - request.input_tokens
        output = max(1, min(request.output_tokens, request.max_tokens or room, room))
        self.sequence = self._sequence(engine, output - self.earlier_output)
        if before and before._engine is engine:
            self.sequence.block_hashes = list(before.sequence.block_hashes)  # its own may be cached

    @property
    def cached_tokens(self) -> int:
        return (self._prefill[1] if self._prefill else self.sequence).cached_tokens or 0

    @property
    def kept_on_pause(self) -> int:
        """Its client has the tokens since the last report too, but not a last one on its way."""
        return self.sequence.generated - self.sequence.ended

    def prefill(self, engine: VirtualEngine, then: Callable[[], None]) -> None:
        sequence = self._sequence(engine, 1)
        sequence.keep_blocks = self.sequence.prefilled = True
        self._prefill = engine, sequence
        engine.submit(sequence, lambda *_: then())

    def answer(self, listener: Listener) -> None:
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
        hashes = shared_hashes(self._request, engine.scheduler.limits.block_size)
        return Sequence(self._request.input_tokens + self.earlier_output, output_tokens, hashes)
