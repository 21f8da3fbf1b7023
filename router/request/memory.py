"""Tunes how a process frees memory: Python's collector, and glibc's allocator.

glibc would keep the memory of freed bodies for as long as the process lives. Any other C library is
left as it is.
"""

import asyncio
import ctypes
import gc

TRIM_INTERVAL = 2.0
# Python's own 700 are a few dozen open requests, each of which it then examines several times.
OBJECTS_BETWEEN_COLLECTIONS = 10_000

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_libc = ctypes.CDLL(None)


def collect_less() -> None:
    """Make garbage collections, during which every stream stands still, shorter and fewer."""
    gc.freeze()  # the modules that are loaded would be most of each
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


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
