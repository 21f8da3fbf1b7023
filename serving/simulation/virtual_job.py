"""A batch job in a simulation, whose lines are fed through the real window."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from router.batches.window import Window
from router.request.prompt import CHARACTERS_PER_TOKEN
from serving.simulation.results import Result
from serving.simulation.virtual_clock import VirtualClock
from serving.simulation.virtual_frontend import VirtualFrontEnd
from serving.simulation.workload import Request


class VirtualJob:
    """Sends a job's lines as the window allows, and adds their results to `results`.

    The lines are all of one tenant and model. The job begins at once, whatever their arrivals.
    """

    def __init__(
        self,
        lines: Sequence[Request],
        window: Window,
        front_end: VirtualFrontEnd,
        clock: VirtualClock,
        results: list[Result],
    ) -> None:
        self.open_lines = 0
        self._unsent = deque(lines)
        self._front_end = front_end
        self._clock = clock
        self._results = results
        self._flow = window.join(lines[0].tenant, lines[0].model or "", self)
        self._flow.fill()

    @property
    def has_line(self) -> bool:
        return bool(self._unsent)

    def send_line(self) -> None:
        now = self._clock.now
        line = replace(self._unsent.popleft(), arrival=now, streamed=False, in_cluster=True)
        self._flow.waiting += 1
        self._count(line, +1)
        self._results.append(self._front_end.expect(line, self._on_moved))

    def _on_moved(self, result: Result) -> None:
        """Count a line that has been dispatched for the first time, or has ended."""
        if result.ended_at is None or result.dispatched_at is None:
            self._flow.waiting -= 1
        if result.ended_at is not None:
            self._count(result.request, -1)
        self._flow.fill()

    def _count(self, line: Request, sign: int) -> None:
        self.open_lines += sign
        self._flow.lines += sign
        self._flow.size += sign * line.input_tokens * CHARACTERS_PER_TOKEN
