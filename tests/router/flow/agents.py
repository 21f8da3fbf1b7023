"""Clients of a `Rig` whose every prompt extends their last."""

from dataclasses import dataclass, field

from tests.router.flow.harness import Rig

BLOCK = 1024


def blocks(text, count):
    return [hash((text, index)) for index in range(count)]


def turn_of(rig, request):
    return rig.machine.tickets[request].request.turn


@dataclass
class Agent:
    rig: Rig
    text: str
    tenant: str = "t"
    blocks: int = 28
    fields: dict = field(default_factory=dict)
    sent: int = 0
    pending: int | None = None

    def send(self, **fields):
        self.sent += 1
        return self.rig.send(
            self.tenant,
            input_tokens=BLOCK * self.blocks + self.sent,
            max_output_tokens=2,
            streamed=False,  # or the core would learn that a prefill takes no time
            prefix_hashes=blocks(self.text, self.blocks),
            prefix_block_tokens=BLOCK,
            **self.fields | fields,
        )

    def answer(self, request):
        """Answer a running turn, and return the replica that did."""
        replica = self.rig.where(request)
        self.rig.progress(request, BLOCK * self.blocks)
        self.rig.finish(request)
        return replica

    def turn(self):
        return self.answer(self.send())
