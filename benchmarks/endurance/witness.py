"""An engine's own record of the requests that it worked on: writing it, and reading it back.

An attempt ends at the last moment at which it was seen to be both wanted and unfinished. So it lies
within the time for which the router held a place for it, however late a starved engine looks.
"""

import select
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(slots=True)
class Attempt:
    """The work that one engine did on one request."""

    engine: str  # a process: the replica's name, and its pid
    request: str
    start: float
    end: float
    finished: bool = False

    @property
    def ran(self) -> bool:
        """Whether any work was done. A thawed engine reads requests that were closed long ago."""
        return self.finished or self.end > self.start

    @property
    def tenant(self) -> str:
        return self.request.partition(".")[0]


class Witness:
    """Writes a line to a file when an engine begins a request, and another when it ends."""

    def __init__(self, file: Path) -> None:
        self._file = file.open("ab", buffering=0)  # or a SIGKILL would lose lines
        self._open: set[int] = set()
        self._sockets = select.poll()
        self._looked_at = 0.0

    def begin(self, socket: int, request: str) -> None:
        self.look()
        self._open.add(socket)
        self._sockets.register(socket, select.POLLRDHUP)
        self._write("begin", socket, request)

    def end(self, socket: int, finished: bool) -> None:
        if socket in self._open:
            self._open.remove(socket)
            self._sockets.unregister(socket)
            self._write("end", socket, "finished" if finished else "left")

    def look(self) -> None:
        """End the attempts whose connections the router has closed."""
        now = time.monotonic()
        for socket, _ in self._sockets.poll(0):
            self.end(socket, finished=False)
        self._looked_at = now

    def _write(self, event: str, socket: int, word: str) -> None:
        self._file.write(f"{self._looked_at} {event} {socket} {word}\n".encode())


def read_attempts(folder: Path) -> list[Attempt]:
    return [attempt for file in sorted(folder.iterdir()) for attempt in _attempts_in(file)]


def _attempts_in(file: Path) -> Iterator[Attempt]:
    running: dict[str, Attempt] = {}
    at = "0"
    for at, event, socket, word in map(str.split, file.read_text().splitlines()):
        if event == "begin":
            running[socket] = Attempt(file.name, word, float(at), float(at))
        else:
            attempt = running.pop(socket)
            attempt.end, attempt.finished = float(at), word == "finished"
            yield attempt
    for attempt in running.values():  # it died with these
        attempt.end = float(at)
        yield attempt
