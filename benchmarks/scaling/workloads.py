"""The loads, each scaled to need about eight replicas at its peak."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from serving.simulated.scheduler import STEP_MS, step_ms
from serving.simulation.traces import read_trace
from serving.simulation.workload import Request, merge, multiply, poisson

PEAK_REPLICAS = 8
FULL_USE = 0.9  # the rest of a full engine's time is the fixed cost of its steps

DAY = 7200.0  # a day in two hours, so twelve times as steep as a real one
NIGHT = 0.15  # of the noon load
BURST = 1.3  # times the load around it
BURST_LENGTH = 60.0
BURST_EVERY = 600.0  # on average


def engine_seconds(request: Request, speed: float) -> float:
    """Return the time that a request adds to the engine steps that it is in."""
    prompt, answer = request.lengths
    ms = step_ms(prompt + answer, round(answer * (prompt + answer / 2)), prompt**2 / 2) - STEP_MS
    return ms / 1000 / speed


def busy_engines(requests: Sequence[Request], speed: float, period: float) -> list[float]:
    """Return, for each period, how many engines the work that arrives in it would keep busy."""
    work = [0.0] * (int(requests[-1].arrival // period) + 1)
    for request in requests:
        work[int(request.arrival // period)] += engine_seconds(request, speed) / period
    return work


def azure(trace: Path, speed: float, seed: int) -> list[Request]:
    """Return a trace's requests, multiplied until their peak needs `PEAK_REPLICAS`."""
    requests = read_trace(trace)
    peak = max(busy_engines(multiply(requests, 4), speed, 10)) / 4
    return multiply(requests, PEAK_REPLICAS * FULL_USE / peak, seed)


def backward(trace: Path, speed: float, seed: int) -> list[Request]:
    """Return `azure`'s load with time reversed, so that its bursts come in another order."""
    requests = azure(trace, speed, seed)
    return merge(replace(each, arrival=requests[-1].arrival - each.arrival) for each in requests)


def swapped(trace: Path, speed: float, seed: int) -> list[Request]:
    """Return `azure`'s load with its second half first."""
    requests = azure(trace, speed, seed)
    end = requests[-1].arrival
    return merge(replace(each, arrival=(each.arrival + end / 2) % end) for each in requests)


def day(trace: Path, speed: float, seed: int) -> list[Request]:
    """Return a day's load, from night to night, with random bursts and the trace's lengths."""
    source = read_trace(trace)
    draw = random.Random(seed)
    mean = sum(engine_seconds(request, speed) for request in source) / len(source)
    starts = [draw.uniform(0, DAY) for _ in range(round(DAY / BURST_EVERY))]

    def share_of_peak(time: float) -> float:
        daylight = NIGHT + (1 - NIGHT) * math.sin(math.pi * time / DAY) ** 2
        return daylight if any(0 <= time - s < BURST_LENGTH for s in starts) else daylight / BURST

    lengths = [request.lengths for request in source]
    at_peak = poisson(PEAK_REPLICAS * FULL_USE / mean, DAY, lengths, seed=seed + 1)
    return [request for request in at_peak if draw.random() < share_of_peak(request.arrival)]
