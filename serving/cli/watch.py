"""`sluice status --watch`: what the live page shows, in a terminal."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from serving.cli.client import AdminClient, AdminError
from serving.cli.tables import Json, plain, render_fleet, table

INTERVAL = 2.0
SPARK_POINTS = 30
NAME_WIDTH = 18
OTHERS = "all others"
_BLOCKS = "▁▂▃▄▅▆▇█"
_HEADERS = ("Tenant", "Weight", "Share/due", "Run", "Wait", "Longest", "TTFT95", "Refused", "For")


def watch(client: AdminClient) -> None:
    """Until Ctrl-C. It outlasts a restart of the app, but not a refused token."""
    console = Console()
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, auto_refresh=False, screen=console.is_terminal) as live,
    ):
        while True:
            frame = Group(Text(f"{client.url} at {time.strftime('%H:%M:%S')}"), *_frame(client))
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, "")
            time.sleep(INTERVAL)


def _frame(client: AdminClient) -> list[RenderableType]:
    try:
        return list(render(client.call("GET", "overview"), client.call("GET", "status")))
    except AdminError as error:
        if not error.passing:
            raise
        return [plain(f"{'; '.join(error.problems)}. Trying again.", "red")]


def render(overview: Json, status: Json) -> Iterator[RenderableType]:
    labels = overview["labels"]
    if status.get("fleet") == "unreachable":
        yield Text("The fleet is not answering.", "red")
    for warning in status.get("warnings", ()):
        yield plain(f"WARNING: {warning}", "yellow")
    # The screen may not hold them all.
    for name, model in sorted(overview["models"].items(), key=lambda item: -item[1]["queued"]):
        tone = "bold yellow" if model["queued"] else "bold green"
        yield plain(f"\n{name}: {model['headline']}", tone)
        yield plain(model["detail"])
        full = [f"{labels.get(c, c)} {value:.0%}" for c, value in model["pressures"].items()]
        yield plain(f"Saturation: {', '.join(full) or 'no replica is ready'}")
        yield Text(f"Queue depth: {_sparkline(model['history'][-SPARK_POINTS:])}")
        refused = ", ".join(f"{each['count']:,} {each['reason']}" for each in model["refusals"])
        yield Text(f"Refused in {_duration(overview['window'])}: {refused or 'none'}\n")
        if rows := [row for band in model["bands"] for row in _band_rows(band, labels)]:
            tenants = table(_HEADERS, rows)
            tenants.padding = (0, 1, 0, 0)  # to fit 80 columns
            yield from (tenants, Text())
        if name in status["models"]:
            yield from render_fleet(status["models"][name])


def _band_rows(band: Json, labels: Json) -> Iterator[tuple[object, ...]]:
    yield f"priority {band['priority']}", "", "", *_figures(band), ""
    for tenant in band["tenants"]:
        name = Text(f"  {tenant['name'] or OTHERS}")
        name.truncate(NAME_WIDTH, overflow="ellipsis")
        weight = "-" if tenant["weight"] is None else f"{tenant['weight']:g}"
        share = "/".join("-" if tenant[k] is None else f"{tenant[k]:.0%}" for k in ("share", "due"))
        cause = labels.get(tenant["cause"], tenant["cause"] or "")
        yield name, weight, share, *_figures(tenant), cause


def _figures(of: Json) -> tuple[object, ...]:
    longest = _duration(of["longestWait"] if of["queued"] else None)
    return of["inFlight"], of["queued"], longest, _duration(of["ttftP95"]), of["refused"]


def _sparkline(points: list[Json]) -> str:
    depths = [sum(queued for _, queued in point["queued"]) for point in points]
    peak = max(depths, default=0)
    line = "".join(_BLOCKS[depth * (len(_BLOCKS) - 1) // (peak or 1)] for depth in depths)
    return f"{line} (peak {peak:,})"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{round(seconds, 1):g}s"
