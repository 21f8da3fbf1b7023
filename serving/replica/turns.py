"""Lets the engines that share a GPU load one at a time.

vLLM sizes its cache by how far the whole GPU's free memory falls while it loads. It would count a
neighbour that loads beside it as its own weights, and then take too small a cache, or fail.
"""

import asyncio
import contextlib
import errno
import os
import socket

RETRY_INTERVAL = 0.2


async def wait_for_turn() -> socket.socket:
    """The turn lasts until the socket is closed, or this process ends. Linux only."""
    name = f"\0sluice-gpu-{os.environ.get('CUDA_VISIBLE_DEVICES', '')}"  # Ray sets it
    with contextlib.ExitStack() as unless_it_comes:
        turn = unless_it_comes.enter_context(socket.socket(socket.AF_UNIX))
        while not _bound(turn, name):
            await asyncio.sleep(RETRY_INTERVAL)
        unless_it_comes.pop_all()
        return turn


def _bound(turn: socket.socket, name: str) -> bool:
    try:
        turn.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
