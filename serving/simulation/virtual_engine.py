"""One engine in the simulator: the simulated engine's scheduler, stepped in virtual time."""

from collections.abc import Callable

from policies import Reading
from router.engine_protocol import EngineReport
from serving.arbiter import Arbiter
from serving.simulated.options import Options
from serving.simulated.scheduler import FRONT_END_MS, Scheduler, Sequence, Step
from serving.simulation.virtual_clock import VirtualClock

Listener = Callable[[int, bool], None]  # is told an answer's tokens so far, and if it has ended


class VirtualEngine:
    """An engine at the far end of a connection, which takes `delay` seconds each way."""

    def __init__(
        self,
        clock: VirtualClock,
        options: Options,
        has_plugin: bool,
        delay: float,
        report_every: int,
    ) -> None:
        self.scheduler = Scheduler(options.limits, Arbiter() if has_plugin else None)
        self._on_report: Callable[[EngineReport], None] | None = None
        self.context_length = options.context_length
        self._clock = clock
        self._delay = delay
        self._report_every = report_every
        self._seconds_per_ms = 0.001 / options.speed
        self._listeners: dict[Sequence, Listener] = {}
        self._inbound: set[Sequence] = set()  # submitted, and still on their way here
        self._stepping = False

    def fits_context(self, tokens: int) -> bool:
        return tokens <= self.context_length

    def submit(self, sequence: Sequence, listener: Listener) -> None:
        """Send the engine a sequence, whose tokens `listener` will be told of."""
        self._listeners[sequence] = listener
        self._inbound.add(sequence)
        self._clock.after(self._delay + FRONT_END_MS * self._seconds_per_ms, self._add, sequence)

    def abort(self, sequence: Sequence) -> None:
        """Abort a sequence. Its listener hears no more, but the engine runs it until told."""
        self._listeners.pop(sequence, None)
        self._clock.after(self._delay, self._drop, sequence)

    def read_metrics(self, reply: Callable[[Reading], None]) -> None:
        self._clock.after(self._delay, self._send_metrics, self._clock.now, reply)

    def read_reports(self, on_report: Callable[[EngineReport], None]) -> None:
        """Have each of the scheduler plugin's reports sent, if the engine has one."""
        self._on_report = on_report
        self._send_report(force=True)

    def _send_report(self, force: bool = False) -> None:
        if self._on_report and (report := self.scheduler.report(self._clock.now, force)):
            self._clock.after(self._delay, self._on_report, report)

    def _send_metrics(self, asked_at: float, reply: Callable[[Reading], None]) -> None:
        scheduler = self.scheduler
        reading = Reading(
            asked_at,
            len(scheduler.waiting),
            scheduler.pool.usage,
            scheduler.limits.kv_tokens,
            scheduler.deferred,
        )
        self._clock.after(self._delay, reply, reading)

    def _add(self, sequence: Sequence) -> None:
        if sequence in self._inbound:
            self._inbound.remove(sequence)
            self.scheduler.add(sequence, self._clock.now)
            self._wake()

    def _drop(self, sequence: Sequence) -> None:
        if sequence in self._inbound:
            self._inbound.remove(sequence)
        else:
            self.scheduler.abort(sequence)
            self._wake()

    def _wake(self) -> None:
        """Begin to step, if the engine is idle."""
        if not self._stepping:
            self._stepping = True
            self._clock.after(0, self._begin_step)  # after all that comes at this same moment

    def _begin_step(self) -> None:
        if step := self.scheduler.begin_step(self._clock.now):
            self._clock.after(step.ms * self._seconds_per_ms, self._end_step, step)
        else:
            self._stepping = False

    def _end_step(self, step: Step) -> None:
        """Report each first, last and `report_every`-th token, and begin the next step."""
        every = self._report_every
        reports = [
            (sequence, sequence.generated, sequence.ended)
            for sequence in self.scheduler.end_step(step)
            if (sequence.length - sequence.prompt_tokens - 1) % every == 0 or sequence.ended
        ]
        if reports:
            self._clock.after(self._delay, self._deliver, reports)
        self._send_report()
        self._begin_step()

    def _deliver(self, reports: list[tuple[Sequence, int, bool]]) -> None:
        for sequence, generated, ended in reports:
            if listener := self._listeners.get(sequence):
                if ended:
                    del self._listeners[sequence]
                listener(generated, ended)
