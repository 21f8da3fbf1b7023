"""Writes the page at `/metrics` in Prometheus's text format, without holding up the event loop.

With thousands of tenants the page has many megabytes. `prometheus_client` would write it in one
step, and take several times as long.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TypeVar

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

ITEMS_AT_A_TIME = 200  # about a millisecond's work

Item = TypeVar("Item")


async def in_slices(
    items: Iterable[Item], size: int = ITEMS_AT_A_TIME
) -> AsyncIterator[list[Item]]:
    """Yield the items a few at a time, and let the event loop's other work run in between."""
    rest = iter(items)
    while some := list(itertools.islice(rest, size)):
        yield some
        await asyncio.sleep(0)


async def exposition(families: Iterable[Metric]) -> AsyncIterator[bytes]:
    """Yield the page in pieces. A family's samples are read only as they are written."""
    async for lines in in_slices(_lines(families)):
        yield "".join(lines).encode()


def _lines(families: Iterable[Metric]) -> Iterator[str]:
    for family in families:
        name = f"{family.name}_total" if family.type == "counter" else family.name
        yield f"# HELP {name} {family.documentation}\n# TYPE {name} {family.type}\n"
        for sample in family.samples:
            labels = ",".join([f'{k}="{_escaped(v)}"' for k, v in sorted(sample.labels.items())])
            series = f"{sample.name}{{{labels}}}" if labels else sample.name
            yield f"{series} {floatToGoString(sample.value)}\n"  # type: ignore[no-untyped-call]


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
