"""Ports for an engine, which no other engine on the host can take while this one loads.

An engine binds its ports minutes after they are chosen. So they come from a range that neither the
kernel nor Ray hands out, in blocks, and a block is claimed by holding its first port over UDP.
"""

import contextlib
import random
import socket
import weakref
from collections.abc import Iterable

BLOCK = 38  # three of ours, then one side channel for each data-parallel rank
BLOCKS = range(20_000, 29_500, BLOCK)


class PortBlock:
    def __init__(self, preferred: int | None = None) -> None:
        bases = random.sample(BLOCKS, len(BLOCKS))
        self.base, claim = _claim_first([preferred, *bases] if preferred else bases)
        weakref.finalize(self, claim.close)

    def placeholders(self, entry_base: int) -> dict[str, int]:
        return {
            "port": self.base,
            "master_port": entry_base + 1,
            "rpc_port": entry_base + 2,
            "side_channel_port": self.base + 3,
        }


def _claim_first(bases: Iterable[int]) -> tuple[int, socket.socket]:
    for base in bases:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", base))
            for port in range(base, base + BLOCK):
                with socket.socket() as probe:
                    # As a server would, so that the last engine's closed connections do not count.
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(("", port))
            return base, claim
        claim.close()
    raise OSError(f"no free ports from {BLOCKS.start} to {BLOCKS.stop}")
