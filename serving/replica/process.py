"""One engine's process group, and the end of its output with the secrets taken out."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from router.api.token import VARIABLE as ADMIN_TOKEN
from router.secrets import HIDDEN, SECRET_NAME, SecretRef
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
