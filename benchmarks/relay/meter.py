"""CPU time and memory of a process and all its descendants. Linux only."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

# Ray's processes that never see a request. They work in bursts, which drown a short load's cost, so
# only the gross figures count them.
HOUSEKEEPING = (
    *("serve", "gcs_server", "monitor.py", "log_monitor.py", "dashboard.py", "ray-dashboard"),
    *("DashboardAgent", "RuntimeEnvAgent", "TelemetryAgent", "ServeController", "IDLE", "Keeper"),
)


@dataclass(frozen=True)
class Usage:
    """At a moment, or between two."""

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
        scale = self.seconds / idle.seconds
        return self - Usage(0, {name: used * scale for name, used in idle.cpu.items()})


class Meter:
    def __init__(self, root: psutil.Process) -> None:
        self.names: dict[psutil.Process, str] = {}
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                self.names[process] = _name(process)
        self._cpu: dict[psutil.Process, float] = {}  # kept, for a process that exits

    def read(self) -> Usage:
        """From each process's CPU clock, since /proc counts only in steps of 10 ms."""
        cpu = dict.fromkeys(self.names.values(), 0.0)
        for process, name in self.names.items():
            with contextlib.suppress(OSError):
                self._cpu[process] = time.clock_gettime(~process.pid << 3 | 2)
            cpu[name] += self._cpu.get(process, 0)
        return Usage(time.perf_counter(), cpu)

    def memory(self, kind: str = "rss") -> Counter[str]:
        """`pss` counts a shared page once, but is too slow to read under load."""
        sizes: Counter[str] = Counter()
        for process, name in self.names.items():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info() if kind == "rss" else process.memory_full_info()
                sizes[name] += getattr(info, kind)
        return sizes


def _name(process: psutil.Process) -> str:
    """Ray puts an actor's name in its title, followed by the method that it is running."""
    words = process.cmdline() or [process.name()]
    if words[0].startswith("ray::"):
        return words[0].removeprefix("ray::").split(".")[0]
    scripts = [word for word in words[:3] if word.endswith((".py", "/serve"))]
    return Path((scripts or words)[0]).name
