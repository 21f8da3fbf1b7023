"""Runs a command whose whole process group is killed when standard input closes.

The replica actor holds the other end of that pipe. So however the actor dies, its engine and the
engine's children die too. The process that watches the pipe is a child of the engine, not of the
actor, because Ray kills an actor's own children first.
"""

import os
import signal
import sys


def main(argv: list[str]) -> None:
    """Fork the watcher, and then become the command."""
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.closerange(1, 3)
        sys.stdin.buffer.read()
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"cannot run {argv[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
