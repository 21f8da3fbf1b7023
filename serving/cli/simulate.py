"""`sluice simulate`. The simulator is imported only when it runs, to keep the others quick."""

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

_WORKLOAD, _POOL, _TARGET = "Workload", "Pool", "Fewest replicas"


def _duration(value: str) -> float:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _per_trace(flag: str, value: str, text: str) -> object:
    return typer.Option(flag, metavar=f"[TRACE=]{value}", help=text, rich_help_panel=_WORKLOAD)


def _time(text: str, panel: str) -> object:
    return typer.Option(parser=_duration, metavar="DURATION", help=text, rich_help_panel=panel)


def _date(text: str) -> object:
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
        list[str] | None, _per_trace("--tenant", "NAME", "Default: its column, or the file's name.")
    ] = None,
    objective: Annotated[
        list[str] | None, _per_trace("--objective", "NAME", "One of the config's objectives.")
    ] = None,
    speed: Annotated[
        list[str] | None, _per_trace("--speed", "FACTOR", "2 sends requests twice as fast.")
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
    duration: Annotated[float | None, _time("Send only what arrives this soon.", _WORKLOAD)] = None,
    on: Annotated[str | None, _date("one UTC day or month, such as yesterday.")] = None,
    since: Annotated[str | None, _date("from this day or time.")] = None,
    until: Annotated[str | None, _date("to the end of this day, or up to this time.")] = None,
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
    delay: Annotated[
        float | None, _time("Router to engine, each way. Default: 1ms.", _POOL)
    ] = None,
    cold_start: Annotated[
        float | None, _time("Of a replica that autoscaling adds. Default: 60s.", _POOL)
    ] = None,
    target_ttft: Annotated[
        float | None, _time("Find the fewest replicas that meet this.", _TARGET)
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
    from serving.simulation import experiments, tables
    from serving.simulation.experiments import MAX_REPLICAS, Comparison, SizingTarget
    from serving.simulation.replay import LedgerExcerpt
    from serving.simulation.simulator import COLD_START, DELAY
    from serving.simulation.virtual_fleet import choose_model
    from serving.simulation.workload import multiply

    try:
        _check_target(target_ttft, target_percent, replicas, bool(target_tenant or max_replicas))
        if delay is not None and delay > 60:
            raise ConfigError("--delay: should be at most a minute")
        if cold_start is not None and cold_start > 3600:
            raise ConfigError("--cold-start: should be at most an hour")
        if plots:
            _prepare_plots(plots)
        configs = _read_configs([config, *(compare or ())], app)
        period = experiments.period_of(traces or [], on, since, until)
        excerpt = LedgerExcerpt(
            period, choose_model(next(iter(configs.values())), model).name, _note
        )
        given = experiments.from_files(traces, excerpt) if traces else experiments.built_in()
        limit = math.inf if duration is None else duration
        workload = experiments.combine(given, tenant or [], objective or [], speed or [], limit)
        comparison = Comparison(
            configs,
            multiply(workload, copies) if copies else workload,
            model,
            DELAY if delay is None else delay,
            COLD_START if cold_start is None else cold_start,
        )
        if target_ttft:
            percent = target_percent or SizingTarget.percent
            target = SizingTarget(target_ttft, percent, tuple(target_tenant or ()))
            sizings = comparison.size(target, max_replicas or MAX_REPLICAS)
            runs = {name: sizing.run for name, sizing in sizings.items()}
        else:
            sizings, runs = {}, comparison.run(replicas)
        if as_json:
            print(json.dumps(tables.as_json(runs, sizings), indent=2))
        else:
            verdicts = [tables.render_sizing(*each, target) for each in sizings.items()]
            Console(width=None if sys.stdout.isatty() else 200).print(
                *tables.render(runs), *verdicts, sep="\n"
            )
        if plots:
            from serving.simulation.plots import draw

            print("Plots:", *draw(runs, plots), file=sys.stderr)
    except (ConfigError, OSError) as error:
        for problem in str(error).splitlines():
            print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(1) from None
    if any(sizing.fewest is None for sizing in sizings.values()):
        raise typer.Exit(1)


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _check_target(
    ttft: float | None, percent: float | None, replicas: int | None, other_options: bool
) -> None:
    if ttft is None and (other_options or percent is not None):
        raise ConfigError("--target-percent, --target-tenant and --max-replicas need --target-ttft")
    if ttft is not None and replicas:
        raise ConfigError("--target-ttft finds the replicas, so it cannot go with --replicas")
    if ttft == 0:
        raise ConfigError("--target-ttft: should be above 0")
    if percent is not None and not 0 < percent <= 100:
        raise ConfigError("--target-percent: should be above 0 and at most 100")


def _prepare_plots(folder: Path) -> None:
    """Before the runs, which may take minutes."""
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plots needs matplotlib: pip install 'sluice-serve[plots]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--plots: cannot make the folder {folder}: {error.strerror}") from None


def _read_configs(paths: list[Path], app: str | None) -> dict[str, Config]:
    """By their files' names, or by their paths where those are alike."""
    stems = [path.stem for path in paths]
    configs = {}
    for path in paths:
        try:
            name = path.stem if stems.count(path.stem) == 1 else str(path)
            configs[name] = read_app(path, app).config
        except ConfigError as error:
            raise ConfigError(*(f"{path}: {problem}" for problem in error.problems)) from None
    return configs
