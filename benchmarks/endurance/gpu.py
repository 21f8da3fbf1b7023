"""A GPU for simulated sleepers to share, with a record of who took it, and whether it was free.

The GPU is a lock on a file. Like a real one's memory, it stays with an engine that is frozen, and
comes free when the engine sleeps or dies.

Run this as `python -m benchmarks.endurance.gpu FOLDER FLAGS`, for a simulated engine that uses it.
"""

import fcntl
import os
import sys
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from benchmarks.endurance.engine import FAULT_PATH
from serving.plugins import HookRequest, LaunchPlugin
from serving.simulated.options import Options, parser
from serving.simulated.server import create_app

RECORD = "gpu.log"


class OnSharedGpu(LaunchPlugin):
    """Runs this module in place of the simulated engine."""

    folder: str

    def on_create(self, request: HookRequest) -> None:
        request.launch.command = ["python", "-m", "benchmarks.endurance.gpu", self.folder]


class GpuUser:
    """Holds the GPU from an engine's start, and from each wake's, until it has fallen asleep.

    An order at `/fault` spoils its next swaps: `sleep-frees-nothing` or `wake-fails`.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / RECORD).open("ab", buffering=0)
        self._fault = "none"
        self._take("start")

    @web.middleware
    async def intercept(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == FAULT_PATH:
            self._fault = await request.text()
            return web.Response()
        if request.path == "/sleep" and self._fault == "sleep-frees-nothing":
            return web.json_response({"status": "sleeping"})
        if request.path == "/wake_up":
            self._take("wake")
            if self._fault == "wake-fails":  # halfway, with some of the memory taken
                raise web.HTTPInternalServerError
        response = await handler(request)
        if request.path == "/sleep":
            fcntl.flock(self._file, fcntl.LOCK_UN)
        return response

    def _take(self, step: str) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found = "free"
        except BlockingIOError:
            found = "held"
        self._file.write(f"{os.environ['SLUICE_REPLICA']} {step} {found}\n".encode())


def read_takings(folder: Path) -> list[list[str]]:
    """Return each time that the GPU was taken: by whom, in which step, and as `free` or `held`."""
    return [line.split() for line in (folder / RECORD).read_text().splitlines()]


def main(folder: str, *flags: str) -> None:
    user = GpuUser(Path(folder))
    options = Options(**vars(parser().parse_args(flags)))
    app = create_app(options)
    app.middlewares.insert(0, user.intercept)
    web.run_app(app, host=options.host, port=options.port, shutdown_timeout=0.1, access_log=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
