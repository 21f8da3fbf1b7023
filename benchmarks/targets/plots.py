"""Draws the benchmarks' figures as pictures. This needs the `plots` extra."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from benchmarks.targets.figures import Figure
from benchmarks.targets.floods import THROUGHPUT, TTFT, WHOLE_ANSWER
from benchmarks.targets.setups import ALL

_NAMES = [setup.name for setup in ALL]
COLOURS = dict(
    zip(_NAMES, ("#d1495b", "#222222", "#edae49", "#00798c", "#a9cce3", "#3182bd"), strict=True)
)
MARKERS = dict(zip(_NAMES, "*XDsoo", strict=True))
DPI = 80


def draw(figures: Sequence[Figure], folder: Path) -> None:
    """Save one picture of the floods, and one of the other figures on which the setups differ."""
    folder.mkdir(parents=True, exist_ok=True)
    floods = [figure for figure in figures if figure.workload.startswith("Flood, ")]
    if floods:
        _floods(floods).savefig(folder / "targets-floods.png", dpi=DPI)
    compared = [f for f in figures if f not in floods and f.target and _setups_differ(f)]
    if compared:
        _bars(compared).savefig(folder / "targets-others.png", dpi=DPI)


def _setups_differ(figure: Figure) -> bool:
    return len(figure.values) > 2 and len(set(figure.values.values())) > 1


def _floods(figures: Sequence[Figure]) -> Canvas:
    """Plot each measure in a panel, with a row for each flood. Sluice's worst TTFT is on top."""
    waits = [figure for figure in figures if figure.measure == TTFT]
    floods = [figure.workload for figure in sorted(waits, key=lambda figure: -figure.default)]
    canvas, panels = _grid(3, columns=3, height=1.3 + 0.36 * len(floods))
    titles = {
        TTFT: "Light tenant's p99 TTFT",
        WHOLE_ANSWER: "Its whole answer, against alone",
        THROUGHPUT: "Throughput, against no gate",
    }
    for axes, (measure, title) in zip(panels, titles.items(), strict=True):
        by_flood = {figure.workload: figure for figure in figures if figure.measure == measure}
        _dots(axes, [by_flood[flood] for flood in floods])
        axes.set_title(title, fontsize="medium")
    panels[0].set_yticklabels([flood.removeprefix("Flood, ") for flood in floods])
    canvas.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False
    )
    return canvas


def _dots(axes: Axes, figures: Sequence[Figure]) -> None:
    """Draw one measure of several workloads, with a dot for each setup and the target shaded."""
    for layer, name in enumerate(_NAMES):
        rows = [row for row, figure in enumerate(figures) if name in figure.values]
        if rows:
            axes.scatter(
                [figures[row].values[name] for row in rows],
                rows,
                s=40 if layer else 170,
                c=COLOURS[name],
                marker=MARKERS[name],
                label=name,
                zorder=10 - layer,
            )
    first = figures[0]
    if first.unit == "%":
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g} {first.unit}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    left, right = axes.get_xlim()
    met_from, met_to = max(left, first.at_least), min(right, first.at_most)
    axes.axvspan(met_from, max(met_from, met_to), color="#cfe8cf", label="target")
    axes.set(xlim=(left, right), ylim=(len(figures) - 0.5, -0.5))
    axes.set_yticks(range(len(figures)), [""] * len(figures))
    axes.grid(axis="y", alpha=0.3)


def _bars(figures: Sequence[Figure]) -> Canvas:
    """Draw a bar chart of each figure, with one bar for each setup."""
    canvas, panels = _grid(len(figures), columns=3, height=2.4)
    for axes, figure in zip(panels, figures, strict=True):
        names = [name for name in figure.values if name in COLOURS]
        values = [figure.values[name] for name in names]
        bars = axes.barh(names, values, color=[COLOURS[name] for name in names])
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
