"""Decides how many lines are in the Router's queues at once, and whose line goes next.

Each tenant has a flow for each model. A flow keeps `AHEAD` lines waiting in the queue, so that the
Router always has one for any room that appears, and shares that room between tenants as it does for
any request. Within a flow, the next line is from the job that has the fewest open.
"""

from dataclasses import dataclass, field
from typing import Protocol

AHEAD = 64
# What all flows together may have waiting or running. They share it equally, and each may have one.
MAX_OPEN_LINES = 4096
MAX_OPEN_BYTES = 32 * 2**20


class Source(Protocol):
    """A running job, as its flow sees it."""

    @property
    def open_lines(self) -> int: ...

    @property
    def has_line(self) -> bool: ...

    def send_line(self) -> None:
        """Send the next line, and count it in the flow."""


@dataclass(eq=False)
class Flow:
    """The running jobs of one tenant on one model, and their open lines."""

    window: "Window"
    sources: list[Source] = field(default_factory=list)
    lines: int = 0
    size: int = 0
    waiting: int = 0

    def fill(self) -> None:
        """Send as many lines as there is room for."""
        flows = len(self.window.flows)
        while (
            self.waiting < AHEAD
            and self.lines * flows < MAX_OPEN_LINES
            and self.size * flows < MAX_OPEN_BYTES
            and (ready := [source for source in self.sources if source.has_line])
        ):
            source = min(ready, key=lambda source: source.open_lines)
            self.sources.remove(source)
            self.sources.append(source)  # so that equals take turns
            source.send_line()


class Window:
    """The flows of all running jobs."""

    def __init__(self) -> None:
        self.flows: dict[tuple[str, str], Flow] = {}

    def join(self, tenant: str, model: str, source: Source) -> Flow:
        flow = self.flows.setdefault((tenant, model), Flow(self))
        flow.sources.append(source)
        return flow

    def leave(self, tenant: str, model: str, source: Source) -> None:
        flow = self.flows[tenant, model]
        flow.sources.remove(source)
        if not flow.sources:
            del self.flows[tenant, model]
