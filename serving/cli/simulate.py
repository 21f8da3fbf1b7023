"""`sluice simulate`: replays a workload through one or more configs, and prints the figures.

The simulator is imported only when this command runs, so that the other commands start quickly.
"""

import importlib.util
import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from policies.settings import parse_duration
from serving.config.file import ConfigError, read_app
from serving.config.root import Config

# The panels of --help.
_WORKLOAD = "Workload"
_POOL = "Pool"
_TARGET = "Fewest replicas or GPUs"

_PIPE_WIDTH = 200  # columns, so that a table that is piped on is not folded


def _parse_duration(value: str) -> float:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _per_trace_option(flag: str, value: str, text: str) -> object:
    return typer.Option(flag, metavar=f"[TRACE=]{value}", help=text, rich_help_panel=_WORKLOAD)


def _duration_option(text: str, panel: str) -> object:
    return typer.Option(
        parser=_parse_duration, metavar="DURATION", help=text, rich_help_panel=panel
    )


def _date_option(text: str) -> object:
    return typer.Option(metavar="DATE", help=f"Of a ledger: {text}", rich_help_panel=_WORKLOAD)


def simulate(
    config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")],
    traces: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[TRACE]...",
            help="CSV or JSON-lines files, or an app's usage.db. With none, a built-in workload.",
        ),
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(metavar="CONFIG", help="Another config to run beside it.")
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Draw plots into this folder.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tenant: Annotated[
        list[str] | None,
        _per_trace_option("--tenant", "NAME", "Default: its column, or the file's name."),
    ] = None,
    objective: Annotated[
        list[str] | None,
        _per_trace_option("--objective", "NAME", "One of the config's objectives."),
    ] = None,
    speed: Annotated[
        list[str] | None, _per_trace_option("--speed", "FACTOR", "2 sends requests twice as fast.")
    ] = None,
    copies: Annotated[
        float | None,
        typer.Option(
            min=0.01,
            max=1000,
            help="As if from this many times the users.",
            rich_help_panel=_WORKLOAD,
        ),
    ] = None,
    duration: Annotated[
        float | None, _duration_option("Send only what arrives this soon.", _WORKLOAD)
    ] = None,
    sessions: Annotated[
        int | None,
        typer.Option(min=1, help="Keep this many sessions going.", rich_help_panel=_WORKLOAD),
    ] = None,
    max_think: Annotated[
        float | None, _duration_option("Cut each pause in a session to this.", _WORKLOAD)
    ] = None,
    on: Annotated[str | None, _date_option("one UTC day or month, such as yesterday.")] = None,
    since: Annotated[str | None, _date_option("from this day or time.")] = None,
    until: Annotated[
        str | None, _date_option("to the end of this day, or up to this time.")
    ] = None,
    app: Annotated[
        str | None, typer.Option(help="The Serve application's name.", rich_help_panel=_POOL)
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Which model, if there are several.", rich_help_panel=_POOL)
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, help="Fixed, in place of the config's.", rich_help_panel=_POOL),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            help="Run every model on a pool of this many. With --target-ttft, the most to try.",
            rich_help_panel=_POOL,
        ),
    ] = None,
    delay: Annotated[
        float | None, _duration_option("Router to engine, each way. Default: 1ms.", _POOL)
    ] = None,
    cold_start: Annotated[
        float | None, _duration_option("Of a replica that autoscaling adds. Default: 60s.", _POOL)
    ] = None,
    target_ttft: Annotated[
        float | None, _duration_option("Find the fewest that meet this.", _TARGET)
    ] = None,
    target_percent: Annotated[
        float | None,
        typer.Option(help="Of each tenant's requests. Default: 99.", rich_help_panel=_TARGET),
    ] = None,
    target_tenant: Annotated[
        list[str] | None, typer.Option(help="Only this tenant counts.", rich_help_panel=_TARGET)
    ] = None,
    max_replicas: Annotated[
        int | None,
        typer.Option(min=1, help="The most to try. Default: 64.", rich_help_panel=_TARGET),
    ] = None,
) -> None:
    """Replay traces through a config's flow control on simulated H100s, with no cluster."""
    from serving.simulation import tables, workload_sources
    from serving.simulation.experiments import MAX_REPLICAS, Comparison, SizingTarget
    from serving.simulation.replay import LedgerExcerpt
    from serving.simulation.simulator import COLD_START, DELAY
    from serving.simulation.virtual_fleet import choose_model
    from serving.simulation.workload import cut_pauses, multiply

    try:
        _check_target(target_ttft, target_percent, replicas, bool(target_tenant or max_replicas))
        _check_delays(delay, cold_start)
        if gpus and (replicas or max_replicas):
            raise ConfigError("--gpus cannot go with --replicas or --max-replicas")
        if plots:
            _prepare_plots(plots)
        configs = _read_configs([config, *(compare or ())], app)
        period = workload_sources.ledger_period(traces or [], on, since, until)
        model_name = None if gpus else choose_model(next(iter(configs.values())), model).name
        if traces:
            excerpt = LedgerExcerpt(period, model_name, _print_note, every_model=bool(gpus))
            sources = workload_sources.from_files(traces, excerpt)
        else:
            sources = workload_sources.built_in()
        workload = workload_sources.combine(
            sources,
            tenants=tenant or [],
            objectives=objective or [],
            speeds=speed or [],
            duration=math.inf if duration is None else duration,
        )
        if max_think is not None:
            if all(request.think is None for request in workload):
                raise ConfigError("--max-think needs a trace with the columns session and think_s")
            workload = cut_pauses(workload, max_think)
        comparison = Comparison(
            configs,
            multiply(workload, copies) if copies else workload,
            model,
            DELAY if delay is None else delay,
            COLD_START if cold_start is None else cold_start,
            sessions,
            on_pool=bool(gpus),
        )
        if target_ttft:
            percent = target_percent or SizingTarget.percent
            target = SizingTarget(target_ttft, percent, tuple(target_tenant or ()))
            sizings = comparison.find_fewest(target, gpus or max_replicas or MAX_REPLICAS)
            runs = {name: sizing.run for name, sizing in sizings.items()}
        else:
            sizings = {}
            runs = comparison.run(gpus or replicas)
        if as_json:
            text = json.dumps(tables.as_json(runs, sizings), indent=2, ensure_ascii=False)
            typer.echo(text.encode())
        else:
            verdicts = [tables.render_sizing(name, each, target) for name, each in sizings.items()]
            console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
            console.print(*tables.render(runs), *verdicts, sep="\n")
        if plots:
            from serving.simulation.plots import draw

            print("Plots:", *draw(runs, plots), file=sys.stderr)
    except (ConfigError, OSError) as error:
        for problem in str(error).splitlines():
            print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(1) from None
    if any(sizing.fewest is None for sizing in sizings.values()):
        raise typer.Exit(1)


def _print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _check_target(
    ttft: float | None, percent: float | None, replicas: int | None, has_other_options: bool
) -> None:
    """Check that the options of the search for the fewest replicas make sense together."""
    if ttft is None and (has_other_options or percent is not None):
        raise ConfigError("--target-percent, --target-tenant and --max-replicas need --target-ttft")
    if ttft is not None and replicas:
        raise ConfigError("--target-ttft finds the replicas, so it cannot go with --replicas")
    if ttft == 0:
        raise ConfigError("--target-ttft: should be above 0")
    if percent is not None and not 0 < percent <= 100:
        raise ConfigError("--target-percent: should be above 0 and at most 100")


def _check_delays(delay: float | None, cold_start: float | None) -> None:
    if delay is not None and delay > 60:
        raise ConfigError("--delay: should be at most a minute")
    if cold_start is not None and cold_start > 3600:
        raise ConfigError("--cold-start: should be at most an hour")


def _prepare_plots(folder: Path) -> None:
    """Check that plots can be written, before the runs take their minutes."""
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plots needs matplotlib: pip install 'sluice-serve[plots]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--plots: cannot make the folder {folder}: {error.strerror}") from None


def _read_configs(paths: list[Path], app: str | None) -> dict[str, Config]:
    """Read the configs, and name each by its file's stem, or by its path if two stems are alike."""
    stems = [path.stem for path in paths]
    configs = {}
    for path in paths:
        try:
            name = path.stem if stems.count(path.stem) == 1 else str(path)
            configs[name] = read_app(path, app).config
        except ConfigError as error:
            raise ConfigError(*(f"{path}: {problem}" for problem in error.problems)) from None
    return configs
