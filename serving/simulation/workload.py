"""A workload is the list of requests that clients send. Its times are seconds from its start."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from serving.config.file import ConfigError

Lengths = tuple[int, int]  # input and output tokens

COPY_SPREAD = 30.0  # seconds over which `multiply` scatters the copies of a request
MAX_SPAN = 366 * 86_400  # a longer workload has a wrong unit or speed, and would never end


class SimulationError(ConfigError):
    """The config, the workload or an option cannot be simulated as it is."""


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a workload: when it arrives, how long it is, and what it asks for."""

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
    resumable: bool = True  # False for a request with tools, a grammar or the like
    in_cluster: bool = False  # a handle call, which waits for room if it has no TTL
    # A list of prompts has several. They share the input and output tokens equally, and each has
    # the whole of `max_tokens` and `prefix_ids`.
    sequences: int = 1
    adapter: str | None = None
    session: str | None = None  # its client's name for the conversation
    # In a session, the seconds from the end of the turn before. It then takes the place of
    # `arrival`, which only orders the turns and says when the first one comes.
    think: float | None = None
    model: str | None = None  # read only in a run on a pool of GPUs
    key: str | None = None  # the name of its API key, within its tenant

    @property
    def lengths(self) -> Lengths:
        return self.input_tokens, self.output_tokens

    @property
    def can_continue(self) -> bool:
        """Whether the Router can pause its answer once that has begun."""
        return self.resumable and self.streamed and self.sequences == 1

    def sequence_lengths(self, index: int) -> Lengths:
        """Return the lengths of one of its sequences. The first is the longest."""
        extra = self.sequences - 1 - index
        prompt, output = (max(1, (total + extra) // self.sequences) for total in self.lengths)
        return prompt, output


def poisson(
    rate: float,
    duration: float,
    lengths: Sequence[Lengths],
    *,
    start: float = 0.0,
    seed: int = 0,
    **fields: Any,
) -> list[Request]:
    """Return `rate` requests a second at random times, each with one of `lengths` at random.

    `fields` are further fields of `Request`, such as `tenant`.
    """
    draw = random.Random(seed)
    times = itertools.accumulate(draw.expovariate(rate) for _ in itertools.count())
    within = itertools.takewhile(lambda time: time < duration, times)
    return [Request(start + time, *draw.choice(lengths), **fields) for time in within]


def evenly(
    rate: float, duration: float, lengths: Sequence[Lengths], *, start: float = 0.0, **fields: Any
) -> list[Request]:
    """Return `rate` requests a second at even intervals, which take `lengths` in turn."""
    return [
        Request(start + index / rate, *lengths[index % len(lengths)], **fields)
        for index in range(round(rate * duration))
    ]


def assign(workload: Iterable[Request], **fields: Any) -> list[Request]:
    """Return the workload with these fields of `Request` set on every request."""
    return [replace(request, **fields) for request in workload]


def speed_up(workload: Iterable[Request], factor: float) -> list[Request]:
    """Return the workload with its arrival times and its pauses divided by `factor`."""
    return [
        replace(each, arrival=each.arrival / factor, think=each.think and each.think / factor)
        for each in workload
    ]


def multiply(workload: Iterable[Request], copies: float, seed: int = 0) -> list[Request]:
    """Return the workload as `copies` times the users would send it.

    A fraction is the chance of one more copy. The copies land at random over `COPY_SPREAD`. Sent
    all at once, they would multiply the trace's chance bursts too, which more users smooth out.
    A session is copied whole, and shares no prefix with its copies.
    """
    draw = random.Random(seed)
    by_session: dict[tuple[str, str], list[float]] = {}
    copied = []
    for request in workload:
        key = request.tenant, request.session or ""
        delays = by_session.get(key)
        if delays is None:
            delays = [COPY_SPREAD * draw.random() for _ in range(int(copies + draw.random()))]
            if request.session:
                by_session[key] = delays
        copied += [_copy(request, number, delay) for number, delay in enumerate(delays)]
    return merge(copied)


def _copy(request: Request, number: int, delay: float) -> Request:
    request = replace(request, arrival=request.arrival + delay)
    if not request.session:
        return request
    ids = request.prefix_ids
    own_ids = (hash((number, ids[0])), *ids[1:]) if ids else ()
    return replace(request, session=f"{request.session}/{number}", prefix_ids=own_ids)


def cut_pauses(workload: Iterable[Request], longest: float) -> list[Request]:
    """Return the workload with no pause in a session over `longest` seconds."""
    return [replace(each, think=each.think and min(each.think, longest)) for each in workload]


def merge(*workloads: Iterable[Request]) -> list[Request]:
    """Join workloads into one, in order of arrival."""
    return sorted(itertools.chain(*workloads), key=lambda request: request.arrival)
