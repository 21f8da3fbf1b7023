"""The one listening socket from which all of an app's gateways on a node accept.

The first gateway opens it. Each process that has it lends it to later ones, through a Unix socket
in a private folder. So the port stays open through a deploy, and its queue of connections outlasts
any one gateway. With SO_REUSEPORT each would have a queue of its own, which is reset as it closes.
"""

import asyncio
import contextlib
import errno
import os
import secrets
import socket
import stat
from pathlib import Path
from typing import Self

from router.clock import now

# In seconds.
LENDER_TIMEOUT = 2.0  # after which a lender is taken to hang, and the next is asked
OPEN_TIMEOUT = 10.0  # for which a port that is in use may yet turn out to be ours
RETRY_INTERVAL = 0.1
SPARE_INTERVAL = 1.0
SPARE_LIFETIME = 60.0  # for which connections wait on a node that has no gateway

# The first letters of the lenders' files.
_GATEWAY = "g"
_SPARE = "s"


class SharedSocket:
    """This process's copy of the listening socket, which it lends until it is closed."""

    def __init__(self, sock: socket.socket, folder: Path, kind: str) -> None:
        self.socket = sock
        self._path = folder / f"{kind}{secrets.token_hex(3)}"
        self._lender = socket.socket(socket.AF_UNIX)
        self._lender.bind(str(self._path))
        self._lender.listen()
        self._lender.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._lender.fileno(), self._lend)

    @classmethod
    async def open(cls, folder: Path, host: str, port: int, timeout: float = OPEN_TIMEOUT) -> Self:
        """Borrow the socket for a gateway, or else open it. Raise OSError if the port is taken."""
        _make_private(folder)
        deadline = now() + timeout
        while not (sock := await asyncio.to_thread(_borrow, folder, "")):
            try:
                sock = _listen(host, port)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or now() >= deadline:
                    raise OSError(
                        f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. For "
                        "several apps to share a port, set proxy_location: HeadOnly."
                    ) from None
            await asyncio.sleep(RETRY_INTERVAL)
        return cls(sock, folder, _GATEWAY)

    def close(self) -> None:
        self._loop.remove_reader(self._lender.fileno())
        self._path.unlink(missing_ok=True)
        self._lender.close()
        self.socket.close()

    def _lend(self) -> None:
        with contextlib.suppress(OSError), self._lender.accept()[0] as borrower:
            socket.send_fds(borrower, [b"."], [self.socket.fileno()])


async def keep_spare(
    folder: Path, interval: float = SPARE_INTERVAL, lifetime: float = SPARE_LIFETIME
) -> None:
    """Hold a copy of the gateways' socket, so that connections wait while the only one restarts."""
    _make_private(folder)
    spare: SharedSocket | None = None
    seen_at = now()
    try:
        while True:
            if sock := await asyncio.to_thread(_borrow, folder, _GATEWAY):
                seen_at = now()
                if spare:
                    sock.close()
                else:
                    spare = SharedSocket(sock, folder, _SPARE)
            elif spare and now() >= seen_at + lifetime:
                spare.close()
                spare = None
            await asyncio.sleep(interval)
    finally:
        if spare:
            spare.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def _borrow(folder: Path, kind: str) -> socket.socket | None:
    """Return the socket from any live lender of this kind. This blocks."""
    for path in folder.glob(f"{kind}*"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as lender:
            lender.settimeout(LENDER_TIMEOUT)
            lender.connect(str(path))
            for descriptor in socket.recv_fds(lender, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                sock = socket.socket(fileno=descriptor)
                sock.setblocking(False)
                return sock
    return None


def _make_private(folder: Path) -> None:
    """Make the lenders' folder. Whoever could enter it could take clients' connections."""
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} should be a folder that only this user can enter")
