"""Measures the CPU time and memory of a process and all its descendants. Linux only."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

# Ray's processes that never see a request. They work in bursts, which drown a short load's cost, so
# only the gross figures, and the whole memory, count them.
HOUSEKEEPING = (
    *("serve", "gcs_server", "monitor.py", "log_monitor.py", "dashboard.py", "ray-dashboard"),
    *("DashboardAgent", "RuntimeEnvAgent", "TelemetryAgent", "ServeController", "IDLE", "Keeper"),
)


@dataclass(frozen=True)
class Usage:
    """The CPU seconds used up to a moment. Subtracting two gives the use between them."""

    seconds: float
    cpu: dict[str, float]  # by the process's name

    def __sub__(self, earlier: "Usage") -> "Usage":
        cpu = {name: used - earlier.cpu.get(name, 0) for name, used in self.cpu.items()}
        return Usage(self.seconds - earlier.seconds, cpu)

    @property
    def cores(self) -> float:
        return sum(self.cpu.values()) / self.seconds

    def without_housekeeping(self) -> "Usage":
        cpu = {name: used for name, used in self.cpu.items() if not name.startswith(HOUSEKEEPING)}
        return Usage(self.seconds, cpu)

    def above(self, idle: "Usage") -> "Usage":
        """Return this use, less what each process would have used if idle for as long."""
        scale = self.seconds / idle.seconds
        return self - Usage(0, {name: used * scale for name, used in idle.cpu.items()})


class Meter:
    """Reads the use of a process, and of the descendants that it had when the meter was made."""

    def __init__(self, root: psutil.Process) -> None:
        self.names: dict[psutil.Process, str] = {}
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                self.names[process] = _name(process)
        self._cpu: dict[psutil.Process, float] = {}  # the last readings, in case one exits

    def read(self) -> Usage:
        """Return the CPU used so far, from CPU clocks since /proc counts in steps of 10 ms."""
        cpu = dict.fromkeys(self.names.values(), 0.0)
        for process, name in self.names.items():
            with contextlib.suppress(OSError):
                clock = ~process.pid << 3 | 2  # Linux's id for the CPU clock of that process
                self._cpu[process] = time.clock_gettime(clock)
            cpu[name] += self._cpu.get(process, 0)
        return Usage(time.perf_counter(), cpu)

    def memory(self, kind: str = "rss") -> Counter[str]:
        """Return the bytes of memory by process name.

        The kind `pss` counts a shared page only once, but is too slow to read under load.
        """
        sizes: Counter[str] = Counter()
        for process, name in self.names.items():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info() if kind == "rss" else process.memory_full_info()
                sizes[name] += getattr(info, kind)
        return sizes


def _name(process: psutil.Process) -> str:
    """Return a process's name: that of its Ray actor, or else its script, or else its program.

    Ray puts an actor's name in the process's title, followed by the method that it is running.
    """
    words = process.cmdline() or [process.name()]
    if words[0].startswith("ray::"):
        return words[0].removeprefix("ray::").split(".")[0]
    scripts = [word for word in words[:3] if word.endswith((".py", "/serve"))]
    return Path((scripts or words)[0]).name
