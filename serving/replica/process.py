"""One engine's process group, and the end of its output with the secrets taken out."""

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

from router.config.admin_token import VARIABLE as ADMIN_TOKEN
from router.config.secrets import HIDDEN, SECRET_NAME, SecretRef
from serving.engine_args import as_flags
from serving.plugins import Launch
from serving.replica import tether
from serving.replica.guard import KEY_VARIABLE

LINES_KEPT = 2000
LONGEST_LINE = 2000
STOP_GRACE = 10.0

# With the second, a `command` that runs vLLM as it comes guards at least its API.
_KEY_VARIABLES = (KEY_VARIABLE, "VLLM_API_KEY")
_NOT_INHERITED = (ADMIN_TOKEN, *_KEY_VARIABLES)  # someone else's key would lock the router out
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class EngineProcess:
    def __init__(self, launch: Launch, placeholders: Mapping[str, object], key: str | None) -> None:
        env, self._secrets = _environment(launch, placeholders, key)
        argv = [
            _fill(word, placeholders) for word in (*launch.command, *as_flags(launch.engine_args))
        ]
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
        """How it ended. By then its children are dead too, and its last words have been read."""
        code = await asyncio.to_thread(self._process.wait)
        self._signal(signal.SIGKILL)
        await asyncio.to_thread(self._reader.join, 2)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    async def stop(self, grace: float = STOP_GRACE) -> None:
        if self._process.poll() is None:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, grace)
            self._signal(signal.SIGKILL)
            await asyncio.to_thread(self._process.wait)
        assert self._process.stdin
        self._process.stdin.close()

    def _signal(self, number: signal.Signals) -> None:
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
    if key:
        env |= dict.fromkeys(_KEY_VARIABLES, key)
    # Hiding a short value that only looks like a secret would garble the log.
    secrets += [value for name, value in env.items() if SECRET_NAME.search(name) and len(value) > 7]
    lines = {line for secret in secrets for line in secret.splitlines() if line}
    return env, sorted(lines, key=len, reverse=True)


def _fill(text: str, placeholders: Mapping[str, object]) -> str:
    """Not `str.format`: arguments are often JSON, and full of braces."""
    return re.sub(r"\{(\w+)\}", lambda match: str(placeholders.get(match[1], match[0])), text)


# MERGED ports:
# MERGED Ports for an engine, which no other engine on the host can take while this one loads.
# MERGED
# MERGED An engine binds its ports minutes after they are chosen. So they come from a range that
# neither the
# MERGED kernel nor Ray hands out, in blocks, and a block is claimed by holding its first port over
# UDP.


BLOCK = 3
BLOCKS = range(20_000, 22_000 - BLOCK, BLOCK)
SIDE_CHANNELS = range(22_000, 29_500 - 35, 35)  # a port for each data-parallel rank


class PortBlock:
    def __init__(self, preferred: int | None = None) -> None:
        bases = random.sample(BLOCKS, len(BLOCKS))
        self.base = self._claim_first([preferred, *bases] if preferred else bases, BLOCKS)

    def placeholders(self, entry_base: int) -> dict[str, int]:
        return {
            "port": self.base,
            "master_port": entry_base + 1,
            "rpc_port": entry_base + 2,
            "side_channel_port": self._side_channel,
        }

    @functools.cached_property
    def _side_channel(self) -> int:
        """The lowest: it is in the key of vLLM's compile cache, so each new one costs minutes."""
        return self._claim_first(SIDE_CHANNELS, SIDE_CHANNELS)

    def _claim_first(self, bases: Iterable[int], blocks: range) -> int:
        for base in bases:
            claim = socket.socket(type=socket.SOCK_DGRAM)
            with contextlib.suppress(OSError):
                claim.bind(("127.0.0.1", base))
                for port in range(base, base + blocks.step):
                    _probe(port)
                weakref.finalize(self, claim.close)
                return base
            claim.close()
        raise OSError(f"no free ports from {blocks.start} to {blocks.stop}")


def _probe(port: int) -> None:
    with socket.socket() as probe:
        # As a server would, so that the last engine's closed connections do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
