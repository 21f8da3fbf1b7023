"""Ports for an engine, which no other engine on the host can take while this one loads.

An engine binds its ports minutes after they are chosen. So they come from a range that neither the
kernel nor Ray hands out, in blocks, and a block is claimed by holding its first port over UDP.
"""

import contextlib
import functools
import random
import socket
import weakref
from collections.abc import Iterable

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
