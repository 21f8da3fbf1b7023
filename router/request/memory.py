"""Gives the memory of bodies that have been freed back to the system.

glibc would keep it for as long as the process lives. With another C library, this does nothing.
"""

import asyncio
import ctypes

TRIM_INTERVAL = 2.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_libc = ctypes.CDLL(None)


def map_large_blocks_apart() -> None:
    """Have each block of a megabyte or more go back as it is freed.

    By default glibc raises that threshold whenever such a block is freed, up to 32 MiB.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**23)


async def keep_returning_memory(interval: float = TRIM_INTERVAL) -> None:
    """Give back large blocks at once, and from time to time the gaps that smaller ones leave."""
    map_large_blocks_apart()
    while hasattr(_libc, "malloc_trim"):
        await asyncio.sleep(interval)
        await asyncio.to_thread(_libc.malloc_trim, 0)
