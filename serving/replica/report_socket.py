"""The unix socket on which vLLM's scheduler streams its reports to the API server's processes."""

import contextlib
import logging
import os
import socket
import threading
from typing import Self

import msgspec

from router.engine_protocol import EngineReport

logger = logging.getLogger(__name__)

# The socket's path, in a folder that only the engine's user can enter. Without it, no reports.
SOCKET_VARIABLE = "SLUICE_REPORT_SOCKET"
HANG_UP_INTERVAL = 5.0  # how often an idle engine looks for readers that have gone


def as_line(report: EngineReport) -> bytes:
    return msgspec.json.encode(report) + b"\n"


class ReportSocket:
    """Sends every reader the latest report, and then each new one.

    Each reader has a thread, so `publish` never waits. A slow reader misses some reports, which
    does no harm since each is a whole state.
    """

    def __init__(self) -> None:
        self._line = b""
        self._changed = threading.Condition()

    @classmethod
    def from_environment(cls) -> Self:
        """Return one that listens on the socket in `SOCKET_VARIABLE`, if there is one."""
        reports = cls()
        if path := os.environ.get(SOCKET_VARIABLE):
            try:
                reports.listen(path)
            except OSError as error:
                logger.error("Sluice's scheduler plugin cannot report on %s: %s", path, error)
        return reports

    def listen(self, path: str) -> None:
        """Take readers for as long as this process lives."""
        listener = socket.create_server(path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def publish(self, report: EngineReport) -> None:
        with self._changed:
            self._line = as_line(report)
            self._changed.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            reader, _ = listener.accept()
            threading.Thread(target=self._feed, args=[reader], daemon=True).start()

    def _feed(self, reader: socket.socket) -> None:
        sent = b""
        with reader, contextlib.suppress(OSError):
            while True:
                line = self._line_after(sent)
                reader.sendall(b"" if line is sent else line)  # either raises if it has gone
                sent = line

    def _line_after(self, sent: bytes) -> bytes:
        """Wait a while for a line that is newer than `sent`, and return the latest."""
        with self._changed:
            self._changed.wait_for(lambda: self._line is not sent, HANG_UP_INTERVAL)
            return self._line
