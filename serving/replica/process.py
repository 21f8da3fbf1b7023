"""An engine as a process on its node: its environment, its output and its ports."""

import asyncio
import contextlib
import functools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from router.config.admin_token import READ_TOKEN_VARIABLE
from router.config.admin_token import TOKEN_VARIABLE as ADMIN_TOKEN_VARIABLE
from router.config.secrets import HIDDEN, SECRET_NAME, SecretRef
from serving.engine_args import as_flags
from serving.plugins import Launch
from serving.plugins.interface import KEY_VARIABLES
from serving.replica import tether

LINES_KEPT = 2000
LONGEST_LINE = 2000
STOP_GRACE = 10.0  # seconds between SIGTERM and SIGKILL
SHORTEST_SECRET = 8  # hiding a shorter value that only looks like a secret would garble the log

# The first port of each block, in ranges that neither the kernel nor Ray hands out.
BLOCK_SIZE = 3
BLOCKS = range(20_000, 22_000 - BLOCK_SIZE, BLOCK_SIZE)
SIDE_CHANNEL_SIZE = 35  # a port for each data-parallel rank
SIDE_CHANNELS = range(22_000, 29_500 - SIDE_CHANNEL_SIZE, SIDE_CHANNEL_SIZE)

_NOT_INHERITED = (
    ADMIN_TOKEN_VARIABLE,
    READ_TOKEN_VARIABLE,
    *KEY_VARIABLES,  # someone else's key would lock the router out
    "VLLM_PORT",  # a Kubernetes Service named vllm sets it to a URL, with which vLLM cannot start
)
_IMPORTABLE = Path(__file__).with_name("importable")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class EngineProcess:
    """A running engine and its children, with its last lines of output.

    Secrets are taken out of the lines. The process is started through `tether`, so that it ends
    when this one does.
    """

    def __init__(self, launch: Launch, placeholders: Mapping[str, object], key: str | None) -> None:
        env, self._secrets = _environment(launch, placeholders, key)
        words = [*launch.command, *as_flags(launch.engine_args)]
        argv = [_fill(word, placeholders) for word in words]
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", tether.__file__, *argv],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=[self._process.stdout], daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wait(self) -> str:
        """Wait until the engine exits, and return how it ended.

        By then its children are dead too, and its last output has been read.
        """
        code = await asyncio.to_thread(self._process.wait)
        self._signal_group(signal.SIGKILL)
        await asyncio.to_thread(self._reader.join, 2)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    async def stop(self, grace: float = STOP_GRACE) -> None:
        """Ask the engine and its children to exit, and kill them after `grace` seconds."""
        if self._process.poll() is None:
            self._signal_group(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, grace)
            self._signal_group(signal.SIGKILL)
            await asyncio.to_thread(self._process.wait)
        assert self._process.stdin
        self._process.stdin.close()

    def _signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _read(self, output: IO[str]) -> None:
        for line in output:
            for secret in self._secrets:
                line = line.replace(secret, HIDDEN)
            if line := _TERMINAL_CODES.sub("", line).rstrip():
                self.lines.append(line[:LONGEST_LINE])
        output.close()


def _environment(
    launch: Launch, placeholders: Mapping[str, object], key: str | None
) -> tuple[dict[str, str], list[str]]:
    """Return the engine's environment, and the texts to hide in its output, longest first."""
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    # `python` is this interpreter, whether or not its environment was activated.
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env.get('PATH', os.defpath)}"
    env["PYTHONUNBUFFERED"] = "1"
    secrets = []
    for name, value in launch.env.items():
        if isinstance(value, str):
            env[name] = _fill(value, placeholders)
        else:
            env[name] = SecretRef.model_validate(value).read()
            secrets.append(env[name])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(_IMPORTABLE)]))
    if key:  # in vLLM's variable too, so a `command` without our guard still protects its API
        env |= dict.fromkeys(KEY_VARIABLES, key)
    for name, value in env.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            secrets.append(value)
    lines = {line for secret in secrets for line in secret.splitlines() if line}
    return env, sorted(lines, key=len, reverse=True)


def _fill(text: str, placeholders: Mapping[str, object]) -> str:
    """Replace each known `{name}` in the text. `str.format` would fail on arguments in JSON."""
    return re.sub(r"\{(\w+)\}", lambda match: str(placeholders.get(match[1], match[0])), text)


class PortBlock:
    """Ports for one engine, which no other engine on the host can take while this object lives.

    An engine binds its ports minutes after they are chosen. So a block is reserved meanwhile by
    holding its first port over UDP, which leaves all its TCP ports free for the engine.
    """

    def __init__(self, preferred: int | None = None) -> None:
        bases = random.sample(BLOCKS, len(BLOCKS))
        self.base = self._claim_first_free([preferred, *bases] if preferred else bases, BLOCKS)

    def placeholders(self, entry_base: int) -> dict[str, int]:
        """Return the port for each placeholder of a launch.

        Workers reach their entry on `master_port` and `rpc_port`, so those are in its block.
        """
        return {
            "port": self.base,
            "master_port": entry_base + 1,
            "rpc_port": entry_base + 2,
            "side_channel_port": self._side_channel,
        }

    @functools.cached_property
    def _side_channel(self) -> int:
        """The first port of the lowest free block for vLLM's KV connector.

        The port is in the key of vLLM's compile cache, so each new one costs minutes.
        """
        return self._claim_first_free(SIDE_CHANNELS, SIDE_CHANNELS)

    def _claim_first_free(self, bases: Iterable[int], blocks: range) -> int:
        """Reserve the first free block that begins at one of `bases`, and return that port."""
        for base in bases:
            reservation = socket.socket(type=socket.SOCK_DGRAM)
            with contextlib.suppress(OSError):
                reservation.bind(("127.0.0.1", base))
                for port in range(base, base + blocks.step):
                    _check_free(port)
                weakref.finalize(self, reservation.close)
                return base
            reservation.close()
        raise OSError(f"no free ports from {blocks.start} to {blocks.stop}")


def _check_free(port: int) -> None:
    """Raise `OSError` if a server could not listen on the port."""
    with socket.socket() as probe:
        # As a server would, so that the last engine's closed connections do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
