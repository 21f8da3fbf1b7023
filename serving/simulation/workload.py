"""What clients send. A workload is a list of requests; times are seconds from its start."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from serving.config.file import ConfigError

Lengths = tuple[int, int]  # input and output tokens

SPREAD = 30.0
MAX_SPAN = 366 * 86_400  # beyond this, a unit or a speed is wrong, and the run would never end


@dataclass(frozen=True, slots=True)
class Request:
    arrival: float
    input_tokens: int
    output_tokens: int  # where the model stops, which the router is never told
    tenant: str = "default"
    objective: str | None = None
    ttft: float | None = None  # its own target, in place of its objective's
    max_tokens: int | None = None  # the client's limit, which the router does see
    # Each id names the next `tokens_per_id` of the prompt. Equal leading ids are an equal prefix.
    prefix_ids: tuple[int, ...] = ()
    tokens_per_id: int = 512
    streamed: bool = True
    resumable: bool = True  # not so with tools, a grammar and the like
    in_cluster: bool = False  # a handle call, which waits for room if it has no TTL

    @property
    def lengths(self) -> Lengths:
        return self.input_tokens, self.output_tokens


def poisson(
    rate: float,
    duration: float,
    lengths: Sequence[Lengths],
    *,
    start: float = 0.0,
    seed: int = 0,
    **fields: Any,
) -> list[Request]:
    """Random arrivals, each with one of `lengths` at random. `fields` are those of `Request`."""
    draw = random.Random(seed)
    times = itertools.accumulate(draw.expovariate(rate) for _ in itertools.count())
    within = itertools.takewhile(lambda time: time < duration, times)
    return [Request(start + time, *draw.choice(lengths), **fields) for time in within]


def evenly(
    rate: float, duration: float, lengths: Sequence[Lengths], *, start: float = 0.0, **fields: Any
) -> list[Request]:
    """Even arrivals, which take `lengths` in turn."""
    return [
        Request(start + index / rate, *lengths[index % len(lengths)], **fields)
        for index in range(round(rate * duration))
    ]


def assign(workload: Iterable[Request], **fields: Any) -> list[Request]:
    return [replace(request, **fields) for request in workload]


def speed_up(workload: Iterable[Request], factor: float) -> list[Request]:
    return [replace(request, arrival=request.arrival / factor) for request in workload]


def multiply(workload: Iterable[Request], copies: float, seed: int = 0) -> list[Request]:
    """As if from that many times the users. A fraction is a chance of one more copy.

    Copies land at random over `SPREAD`. All at once, they would multiply the trace's own chance
    clumps too, which more users smooth out.
    """
    draw = random.Random(seed)
    return merge(
        replace(request, arrival=request.arrival + SPREAD * draw.random())
        for request in workload
        for _ in range(int(copies + draw.random()))
    )


def merge(*workloads: Iterable[Request]) -> list[Request]:
    return sorted(itertools.chain(*workloads), key=lambda request: request.arrival)


class SimulationError(ConfigError):
    """The config, the workload or an option cannot be simulated as it is."""
