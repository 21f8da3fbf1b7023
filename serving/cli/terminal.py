"""Status and the effects of a change, for a terminal. Names are users' text, never markup."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from serving.cli.client import (
    AdminClient,
    AdminError,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
)
from serving.plan.rollout import FAILED_STARTS

DECISIONS_SHOWN = 3

Json = dict[str, Any]


def render_status(status: Json) -> Iterator[RenderableType]:
    fleet = "; the fleet is not answering" if status.get("fleet") == "unreachable" else ""
    yield Text(f"Data path: {status['dataPath']}{fleet}")
    for name, model in status["models"].items():
        yield Text(f"\n{name}: {model['queued']} queued, {model['inFlight']} in flight", "bold")
        yield table(
            ("Priority", "Queued", "In flight", "Busiest tenants (queued + in flight)"),
            [(b["priority"], b["queued"], b["inFlight"], _tenants(b)) for b in model["bands"]],
        )
        yield from render_fleet(model)
    if limits := status.get("limits"):
        yield Text("\nTenant limits", "bold")
        yield table(("Tenant", "Objective", "Held", "Used"), list(_limit_rows(limits)))


def render_fleet(model: Json) -> Iterator[RenderableType]:
    if rollout := model.get("rollout"):
        yield Text(progress(model) + (f": {rollout['message']}" if rollout["message"] else ""))
    for decision in model.get("autoscaling", {}).get("decisions", [])[-DECISIONS_SHOWN:]:
        at = time.strftime("%H:%M:%S", time.localtime(decision["at"]))
        yield Text(f"{at} scaled {decision['text']}")
    yield table(
        ("Replica", "State", "Role revision", "GPUs", "In flight", "Note"),
        [_replica_row(replica) for replica in model["replicas"]],
    )


def progress(model: Json) -> str:
    groups, rollout = model["groups"], model["rollout"]
    ready = f"{groups['ready']} of {groups['wanted']} groups ready"
    return f"{ready}; rollout of {rollout['revision']} {rollout['state']}"


def note(replica: Json) -> str:
    errors = [f"adapter {name}: {why}" for name, why in replica.get("adapterErrors", {}).items()]
    failure = replica.get("lastFailure") if replica["state"] != "ready" else None
    return str(next(filter(None, (*errors, replica.get("message"), failure)), "")).split("\n")[0]


def effect_lines(effects: Json, dry_run: bool) -> Iterator[str]:
    yield from effects["changes"] or ["No setting differs."]
    verb = "Would restart" if dry_run else "Restarting"
    yield f"{verb}: {', '.join(effects['restarts']) or 'no engine'}"
    for lack in effects["unplaceable"]:
        yield f"Cannot be placed now: {lack}"


def _tenants(band: Json) -> str:
    busiest = list(band["tenants"].items())[:5]
    return ", ".join(f"{name} {load['queued']}+{load['inFlight']}" for name, load in busiest)


def _limit_rows(limits: Json) -> Iterator[tuple[object, ...]]:
    for tenant, whole in limits.items():
        for objective, own in [("", whole), *whole.get("objectives", {}).items()]:
            uses = [
                f"{name} {use['used']:,} of {use['limit']:,}"
                for name, use in own.items()
                if name not in ("held", "objectives")
            ]
            if uses:
                yield tenant, objective, own["held"], ", ".join(uses)


def _replica_row(replica: Json) -> tuple[object, ...]:
    gpus = f"{replica['gpus']:g}" if "gpus" in replica else ""
    revision, in_flight = replica.get("revision", ""), replica.get("inFlight", "")
    return replica["name"], replica["state"], revision, gpus, in_flight, note(replica)


def plain(text: object, style: str = "") -> Text:
    """A terminal would obey a control character."""
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in str(text)), style)


def table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for header in headers:
        made.add_column(header, no_wrap=header is not headers[-1], overflow="fold")
    for row in rows:
        made.add_row(*map(plain, row))
    return made


# MERGED watch:
# MERGED `sluice status --watch`: what the live page shows, in a terminal.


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


# MERGED waiting:
# MERGED `--wait`: follows a change until every model has settled.


POLL_INTERVAL = 0.5


def follow(client: AdminClient, timeout: float, only: str | None = None) -> Iterator[str]:
    """Yields each new line of progress, and raises if a rollout stops or time runs out."""
    deadline = time.monotonic() + timeout
    said: list[str] = []
    while time.monotonic() < deadline:
        if (models := _launched_models(client, only)) is not None:
            lines = [
                line for name, model in models.items() for line in _progress_lines(name, model)
            ]
            yield from (line for line in lines if line not in said)
            said = lines
            if problems := [p for name, model in models.items() for p in _problems(name, model)]:
                raise AdminError(*problems)
            if all(model["rollout"]["state"] == "complete" for model in models.values()):
                return
        time.sleep(POLL_INTERVAL)
    raise AdminError(f"not settled after {timeout:g} s; the change goes on")


def _launched_models(client: AdminClient, only: str | None) -> dict[str, Json] | None:
    try:
        status = client.call("GET", "status")
    except AdminError as error:
        if error.passing:
            return None
        raise
    if status.get("fleet") == "unreachable":
        return None
    return {n: m for n, m in status["models"].items() if "rollout" in m and only in (None, n)}


def _progress_lines(name: str, model: Json) -> Iterator[str]:
    for replica in model["replicas"]:
        if replica["state"] != "ready":
            why = note(replica) if replica["state"] != "starting" else ""
            yield f"  {replica['name']} is {replica['state']}" + (f": {why}" if why else "")
    blocked = model["rollout"]["message"] if model["rollout"]["state"] == "progressing" else None
    yield f"{name}: {progress(model)}" + (f": {blocked}" if blocked else "")


def _problems(name: str, model: Json) -> Iterator[str]:
    if model["rollout"]["state"] == "stopped":
        yield f"the rollout of {name} has stopped: {model['rollout']['message']}"
    for replica in model["replicas"]:
        if replica.get("adapterErrors"):
            yield f"{replica['name']} could not load {note(replica)}"
        elif _keeps_failing(replica):
            yield f"it keeps failing: {replica['lastFailure']}"


def _keeps_failing(replica: Json) -> bool:
    """An outdated replica's failures may be just what the change is there to end."""
    down = replica["state"] != "ready" and not replica["outdated"]
    return down and int(replica["failures"]) > FAILED_STARTS


# MERGED explain:
# MERGED `sluice explain`.


CAUSES = {
    "higher-band": "a higher band had the turn",
    "min-share": "a lower band was owed its minShare",
    "other-tenants": "other tenants in its band had the turn",
    "own-requests": "its tenant's own requests were ahead of it",
    "full-replicas": "it was next, and no replica had room for it",
    "ceiling": "it was next, and the room left was above its band's ceiling",
    "cold-start": "the first replica was starting",
    "no-replica": "no replica was ready",
    "load-unknown": "a new Router was waiting for its gateways to report",
    "tenant-concurrency": "its tenant was at its concurrency limit",
    "tenant-rate": "its tenant was at a limit for the minute",
    "no-suitable-replica": "no replica had its adapter, weights or stored response",
    "elsewhere": "it was on its way to or from the queue, or with an earlier Router",
}
_WHY = {
    "only-ready": "the only ready replica",
    "only-suitable": "the only one of {ready} that it could use",
    "only-room": "the only one of {suitable} with room",
    "cached-prefix": "of {withRoom} with room, it had the most of the prompt cached",
    "least-work": "of {withRoom} with room, none had less work",
    "picker": "chosen by {picker}, of {withRoom} with room",
}
_AFTER = {
    "pause": "Paused, to make room for a higher band.",
    "failure": "That attempt failed.",
    "restart": "Taken over by this Router, which did not see what came before.",
}


def explain(
    request_id: Annotated[str, typer.Argument(help="The x-request-id of its answer.")],
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Tell what a recent request waited on and where it ran, or what refused it."""
    with exit_on_error():
        path = f"requests/{quote(request_id, safe='', errors='replace')}"
        reply = admin_client(config, url, name).call("GET", path)
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        print("\n\n".join("\n".join(map(_printable, _lines(each))) for each in reply["requests"]))


def _lines(request: Json) -> Iterator[str]:
    yield f"{request['requestId']}: {request['outcome']}, arrived {request['arrived']}"
    keys = ("tenant", "model", "adapter", "objective", "priority", "traceId")
    if known := [f"{key} {request[key]}" for key in keys if request.get(key) is not None]:
        yield ", ".join(known)
    for attempt in request.get("attempts", ()):
        yield from _attempt(attempt)
    if seconds := request.get("waitedOn", {}).get("elsewhere"):
        yield f"For {_time(seconds)} more, {CAUSES['elsewhere']}."
    if request.get("ttft") is not None and request["duration"] is not None:
        times = f"First byte after {_time(request['ttft'])}, last {_time(request['duration'])}"
        yield f"{times}. Tokens: {request['inputTokens']} in, {request['outputTokens']} out."
    if refusal := request.get("refusal"):
        message = refusal["message"] or "The engine's own message is not kept."
        yield f"Error {refusal['status']} {refusal['code']}: {message}"
        if refusal["setting"]:
            value = refusal["value"]
            shown = f"[{', '.join(value)}]" if isinstance(value, list) else value
            yield f"Setting: {refusal['setting']} = {shown}"


def _attempt(attempt: Json) -> Iterator[str]:
    if attempt["after"] in _AFTER:
        yield _AFTER[attempt["after"]]
    if waited := attempt["waitedOn"]:
        yield f"Waited {_time(sum(waited.values()))}:"
    for key, seconds in waited.items():
        cause, _, resource = key.partition(":")
        yield f"  {_time(seconds):>9}  {CAUSES[cause]}" + (f" ({resource})" if resource else "")
    if "why" in attempt:
        why = _WHY[attempt["why"]].format(**attempt["replicas"], picker=attempt["picker"])
        prefill = f", with its prefill on {attempt['prefill']}" if attempt["prefill"] else ""
        yield f"Sent{'' if waited else ' at once'} to {attempt['replica']}{prefill}: {why}."
        cached = attempt["cachedTokens"]
        cache = f", and probably {cached} of the prompt's tokens cached" if cached else ""
        yield f"  It had {attempt['inFlight']} running{cache}."
    elif attempt["replica"]:
        yield f"It was running on {attempt['replica']}."


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _printable(line: str) -> str:
    """A message may quote what a caller sent."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
