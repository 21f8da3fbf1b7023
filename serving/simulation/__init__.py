"""The simulator behind `sluice simulate`: the real flow core and planner, in virtual time.

It starts no process and opens no socket, and the same input always gives the same result. It is
not the simulated engine, which is a real HTTP process: that is `serving.simulated`. The two share
only that package's step model of vLLM, and its options.

    workload = poisson(rate=50, duration=60, lengths=[(300, 100)], tenant="search")
    run = simulate(read_app(path).config, workload)
    summarise(run.results).ttft_p99

What goes in: `workload` makes requests, `traces` and `replay` read them from files, and
`workload_sources` applies the command's options to them.
The run: `simulator` puts the `virtual_*` parts together, and `experiments` makes several runs.
What comes out: `results`, which `tables` and `plots` show.
"""

from serving.simulation.results import (
    Result,
    Run,
    Sample,
    Summary,
    by_model,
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
    "by_model",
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
