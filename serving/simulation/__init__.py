"""The real flow core and policies over the engine's step model, in virtual time.

workload = poisson(rate=50, duration=60, lengths=[(300, 100)], tenant="search")
run = simulate(read_app(path).config, workload)
summarise(run.results).ttft_p99
"""

from serving.simulation.results import (
    Result,
    Run,
    Sample,
    Summary,
    by_tenant,
    percentile,
    summarise,
)
from serving.simulation.simulator import simulate
from serving.simulation.traces import read_trace
from serving.simulation.workload import (
    Request,
    SimulationError,
    assign,
    evenly,
    merge,
    poisson,
    speed_up,
)

__all__ = [
    "Request",
    "Result",
    "Run",
    "Sample",
    "SimulationError",
    "Summary",
    "assign",
    "by_tenant",
    "evenly",
    "merge",
    "percentile",
    "poisson",
    "read_trace",
    "simulate",
    "speed_up",
    "summarise",
]
