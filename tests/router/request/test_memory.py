"""The memory of freed bodies goes back to the system. It is measured in a process of its own."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, psutil
from router.request.memory import keep_returning_memory

async def main():
    returning = asyncio.create_task(keep_returning_memory(0.01))
    await asyncio.sleep(0)
    resident = lambda: psutil.Process().memory_info().rss
    before, kept = resident(), []
    for size in (2**24, 2**24, 2**19):
        bodies = [(b"x" * size, kept.append(bytes(999))) for _ in range(2**26 // size)]
        kept.append(bytes(2**19))
        del bodies
    async with asyncio.timeout(20):
        while resident() - before > 2**24:
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_large_and_middling_bodies_leave_nothing_behind():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
