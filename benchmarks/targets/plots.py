"""Draws the benchmarks' figures as pictures. This needs the `plots` extra."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from benchmarks.targets.figures import Figure

# One colour and one marker for each setup, in the order of `setups.ALL`.
COLOURS = ("#d1495b", "#222222", "#edae49", "#a9cce3", "#6baed6", "#3182bd", "#08306b")
MARKERS = "*XDoooo"
DPI = 80


def draw(figures: Sequence[Figure], folder: Path) -> None:
    """Save one picture of the floods, and one of the other figures on which the setups differ."""
    folder.mkdir(parents=True, exist_ok=True)
    floods = [figure for figure in figures if "flood" in figure.workload.lower()]
    if floods:
        _floods(floods).savefig(folder / "targets-floods.png", dpi=DPI)
    compared = [
        f for f in figures if f not in floods and f.target and len(set(f.values.values())) > 1
    ]
    if compared:
        _bars(compared).savefig(folder / "targets-others.png", dpi=DPI)


def _floods(figures: Sequence[Figure]) -> Canvas:
    """Plot throughput against the light tenant's TTFT, in one panel for each flood.

    `figures` has two for each flood: the TTFT, and then the throughput.
    """
    canvas, panels = _grid(len(figures) // 2, columns=2, height=3.0)
    for axes, wait, throughput in zip(panels, figures[::2], figures[1::2], strict=True):
        for name, colour, marker in zip(wait.values, COLOURS, MARKERS, strict=False):
            point = wait.values[name], throughput.values[name]
            size = 200 if marker == "*" else 50
            axes.scatter(*point, s=size, c=colour, marker=marker, label=name, zorder=3)
        axes.set(xscale="log", ylim=(0, 1.1), title=wait.workload, ylabel="Of ungated throughput")
        axes.set_xlabel("Light tenant's p99 TTFT")
        left, right = axes.get_xlim()
        axes.fill_between(
            [left, wait.at_most], throughput.at_least, 1.1, color="#cfe8cf", label="target"
        )
        axes.set_xlim(left, right)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g} s"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    canvas.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False
    )
    return canvas


def _bars(figures: Sequence[Figure]) -> Canvas:
    """Draw a bar chart of each figure, with one bar for each setup."""
    canvas, panels = _grid(len(figures), columns=3, height=2.4)
    for axes, figure in zip(panels, figures, strict=True):
        names = list(figure.values)[: len(COLOURS)]
        values = list(figure.values.values())[: len(COLOURS)]
        bars = axes.barh(names, values, color=COLOURS)
        axes.bar_label(bars, list(map(figure.show, values)), padding=2, fontsize="small")
        axes.set_title(f"{figure.workload}\n{figure.measure} ({figure.target})", fontsize="medium")
        axes.set(xticks=[], xlim=(0, 1.35 * max(values)))
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()
    return canvas


def _grid(count: int, columns: int, height: float) -> tuple[Canvas, list[Axes]]:
    """Return a canvas and its `count` empty panels."""
    rows = math.ceil(count / columns)
    canvas = Canvas(figsize=(11, height * rows + 0.3), layout="constrained")
    panels = [canvas.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return canvas, panels
