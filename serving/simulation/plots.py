"""Draws runs side by side, for `sluice simulate --plots`. This needs the `plots` extra."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from serving.simulation.results import OUTPUT_WEIGHT, Run, by_tenant, summarise

Runs = Mapping[str, Run]  # runs of one workload, by the config's name

WIDTH = 9  # inches
MAX_TTFT_TENANTS = 30
MAX_SERVICE_TENANTS = 9  # one colour each, and one for the rest
SERVICE_POINTS = 60  # along the time axis
LOAD_POINTS = 240


def draw(runs: Runs, folder: Path) -> list[Path]:
    """Write every plot of the runs into `folder`, and return the files' paths."""
    plots = {"ttft": ttft_by_tenant, "service": service_over_time, "queue": queue_and_kv}
    if any(run.decisions is not None for run in runs.values()):
        plots["replicas"] = replicas_against_load
    return [draw_one(plot, runs, folder / f"{name}.png") for name, plot in plots.items()]


def draw_one(plot: Callable[[Runs], Figure], runs: Runs, path: Path) -> Path:
    """Write one plot to `path` in the common style, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(
        {
            "text.parse_math": False,  # a name with a $ in it is still a name
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.titlelocation": "left",
            "axes.titlesize": "medium",
            "grid.alpha": 0.3,
            "legend.frameon": False,
        }
    ):
        plot(runs).savefig(path, dpi=130)
    return path


def ttft_by_tenant(runs: Runs) -> Figure:
    """Plot each tenant's median and p99 time to first token, with a colour for each run."""
    everyone = _tenants_by_load(runs)
    tenants = everyone[:MAX_TTFT_TENANTS]
    height = 1.8 + len(tenants) * (0.14 + 0.14 * len(runs))
    figure, [axes] = _new_figure("Time to first token: median ○ to p99 ●", height, panels=1)
    handles: list[Artist] = []
    for index, run in enumerate(runs.values()):
        results = by_tenant(run.results)
        summaries = [summarise(results[tenant]) for tenant in tenants]
        p50 = [summary.ttft_p50 for summary in summaries]
        p99 = [summary.ttft_p99 for summary in summaries]
        offset = 0.7 * ((index + 0.5) / len(runs) - 0.5)  # of this run within a tenant's row
        rows = [row + offset for row in range(len(tenants))]
        axes.hlines(rows, p50, p99, color=f"C{index}")
        axes.plot(p50, rows, "o", color=f"C{index}", markerfacecolor="white")
        handles += axes.plot(p99, rows, "o", color=f"C{index}")
    axes.set_yticks(range(len(tenants)), map(_shortened, tenants))
    axes.set_ylim(len(tenants) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    for row in range(1, len(tenants), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0)
    if len(everyone) > len(tenants):
        axes.set_title(f"The {len(tenants)} busiest of {len(everyone)} tenants")
    _use_log_seconds_axis(axes)
    _add_legend(figure, handles, list(runs))
    return figure


def service_over_time(runs: Runs) -> Figure:
    """Plot the weighted tokens that each tenant was served a second, with a panel for each run."""
    title = f"Service a second: input + {OUTPUT_WEIGHT} \N{MULTIPLICATION SIGN} output tokens"
    figure, panels = _new_figure(title, 1.5 + 2 * len(runs), len(runs), share_y=True)
    tenants = _tenants_by_load(runs)
    layers = [[tenant] for tenant in tenants[:MAX_SERVICE_TENANTS]]
    labels = tenants[:MAX_SERVICE_TENANTS]
    if rest := tenants[MAX_SERVICE_TENANTS:]:
        layers.append(rest)
        labels.append(f"{len(rest)} more")
    for axes, (name, run) in zip(panels, runs.items(), strict=True):
        # The busiest go on top, so that the light ones lie flat and can be read.
        times, rates = _service_rates(run, layers[::-1])
        colours = [f"C{index}" for index in reversed(range(len(layers)))]
        handles = axes.stackplot(times, rates, colors=colours, step="pre", alpha=0.85)
        axes.set_title(name)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    _use_time_axis(panels[-1])
    _add_legend(figure, handles[::-1], labels)
    return figure


def queue_and_kv(runs: Runs) -> Figure:
    """Plot the router's queue, the engines' queues and the KV memory in use over time."""
    figure, (router, engines, memory) = _new_figure("Queues and KV memory", 7, panels=3)
    handles: list[Artist] = []
    for run in runs.values():
        times = [sample.time for sample in run.samples]
        router.plot(times, [sample.queued for sample in run.samples])
        engines.plot(times, [sample.engine_waiting for sample in run.samples])
        handles += memory.plot(times, [100 * sample.kv_usage for sample in run.samples])
    router.set_title("Requests queued in the router, where policies order them")
    engines.set_title("Requests waiting in the engines, beyond any policy")
    engines.sharey(router)
    router.set_ylim(0, max(5, 1.05 * router.dataLim.ymax, 1.05 * engines.dataLim.ymax))
    memory.set(title="KV memory in use, % (mean of the engines)", ylim=(0, 103))
    _use_time_axis(memory)
    _add_legend(figure, handles, list(runs))
    return figure


def replicas_against_load(runs: Runs) -> Figure:
    """Plot the tokens asked for a second, above the replicas that each run had."""
    figure, (load, fleet) = _new_figure("Replicas against load", 5.5, panels=2)
    requests = [result.request for result in next(iter(runs.values())).results]
    # The nanoseconds keep the bins from having no width when every request arrives at 0.
    edges = [
        requests[-1].arrival * step / LOAD_POINTS + step * 1e-9 for step in range(LOAD_POINTS + 1)
    ]
    rates = [sum(request.lengths) / edges[1] for request in requests]
    load.hist([request.arrival for request in requests], edges, weights=rates, color="0.6")
    load.set_title("Tokens asked for a second, input and output")
    load.yaxis.set_major_formatter(EngFormatter(sep=""))
    handles: list[Artist] = []
    for index, run in enumerate(runs.values()):
        # The lines are drawn a little apart, so that those that agree can all be seen.
        sizes = [sample.replicas + 0.06 * (index - len(runs) / 2) for sample in run.samples]
        handles += fleet.step([sample.time for sample in run.samples], sizes, where="post")
    fleet.set(title="Replicas, with those starting and draining", ylim=(-0.3, None))
    _use_time_axis(fleet)
    _add_legend(figure, handles, list(runs))
    return figure


def _service_rates(run: Run, layers: list[list[str]]) -> tuple[list[float], list[list[float]]]:
    """Return times, and for each layer of tenants its service a second at those times.

    A rate is over a window of several samples, since a prompt counts all at once.
    """
    size = math.ceil(len(run.samples) / SERVICE_POINTS)
    windows = [run.samples[start : start + size] for start in range(0, len(run.samples), size)]
    rates = [
        [
            sum(sample.service(tenant) for sample in window for tenant in layer)
            / (len(window) * run.sample_every)
            for window in windows
        ]
        for layer in layers
    ]
    return [0, *(window[-1].time for window in windows)], [[each[0], *each] for each in rates]


def _tenants_by_load(runs: Runs) -> list[str]:
    """Return the workload's tenants, those that ask for the most tokens first."""
    results = by_tenant(next(iter(runs.values())).results)
    return sorted(results, key=lambda name: -sum(sum(r.request.lengths) for r in results[name]))


def _new_figure(
    title: str, height: float, panels: int, share_y: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(f"{title} (simulated)", fontweight="bold")
    return figure, list(figure.subplots(panels, sharex=True, sharey=share_y, squeeze=False).flat)


def _use_log_seconds_axis(axes: Axes) -> None:
    least, most = axes.dataLim.intervalx if axes.dataLim.x1 > 0 else (0.01, 1)
    axes.set_xlim(least / 1.6, most * 1.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most / least < 1000 else (1,)))
    label = FuncFormatter(lambda value, _: f"{value * 1000:g} ms" if value < 1 else f"{value:g} s")
    axes.xaxis.set_major_formatter(label)
    axes.xaxis.set_minor_formatter(NullFormatter())


def _use_time_axis(axes: Axes) -> None:
    axes.set_xlabel("Seconds")
    axes.set_xlim(left=0)


def _add_legend(figure: Figure, handles: Sequence[Artist], labels: list[str]) -> None:
    columns = max(1, min(5, 90 // (6 + max(len(_shortened(label)) for label in labels))))
    figure.legend(handles, map(_shortened, labels), loc="outside lower center", ncols=columns)


def _shortened(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:20]}…{name[-19:]}"
