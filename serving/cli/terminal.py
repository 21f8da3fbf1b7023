"""`sluice status`: shows a running app's queues and replicas, once or, with `--watch`, live.

Names come from users and callers, so they are always shown as plain text and never as markup.
"""

import contextlib
import heapq
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from router.flow.config import format_money, to_nanos
from serving.cli.client import (
    AdminClient,
    AdminError,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
    warn,
)

LIMITS_SHOWN = 20  # rows for each tenant
_NOT_LIMITS = ("held", "objectives", "models", "keys")
DECISIONS_SHOWN = 3  # the autoscaler's latest
HANDOVERS_SHOWN = 3
WORKING_STATES = ("ready", "falling-asleep", "asleep", "waking")  # of a replica
TENANTS_SHOWN = 5  # in each band
NODE_ID_WIDTH = 8  # enough of Ray's 56 digits to tell nodes apart

WATCH_INTERVAL = 2.0  # seconds
SPARKLINE_POINTS = 30
TENANT_NAME_WIDTH = 18
_SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"
_WATCH_HEADERS = (
    "Tenant",
    "Weight",
    "Share/due",
    "Run",
    "Wait",
    "Longest",
    "TTFT95",
    "Refused",
    "For",
)


Json = dict[str, Any]


def status(
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
    every: Annotated[
        bool, typer.Option("--all", help="Show the replicas of idle models too.")
    ] = False,
    live: Annotated[
        bool, typer.Option("--watch", help="Keep showing who is waiting and why, until Ctrl-C.")
    ] = False,
) -> None:
    """Show the queues and replicas of a running app."""
    if live and as_json:
        raise typer.BadParameter("--watch has no JSON form; GET /admin/overview has its figures")
    with exit_on_error():
        client = admin_client(config, url, name)
        if live:
            watch(client)
            return
        reply = client.call("GET", "status")
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        Console().print(*render_status(reply, every), sep="\n")
    warn(reply.get("warnings", ()))


def render_status(reply: Json, every: bool = False) -> Iterator[RenderableType]:
    """Yield the lines and tables that show a reply of `GET /admin/status`, or a team's part."""
    if "tenant" in reply:
        yield plain(f"Tenant: {reply['tenant']}")
    else:
        fleet = "; the fleet is not answering" if reply.get("fleet") == "unreachable" else ""
        yield Text(f"Data path: {reply['dataPath']}{fleet}")
        yield from _render_models(reply["models"], every)
        if holders := _gpu_rows(reply["models"]):
            yield Text("\nGPUs", "bold")
            yield _table(("Node", "GPUs", "Held by", "Asleep on them"), holders)
    yield from _render_jobs(reply)
    if limits := reply.get("limits"):
        yield Text("\nTenant limits", "bold")
        yield _table(("Tenant", "Part", "Held", "Used"), list(_limit_rows(limits)))


def _render_models(models: Json, every: bool) -> Iterator[RenderableType]:
    """Yield the tables of each model that is at work or in trouble, then a line for each other."""
    idle = {name: model for name, model in models.items() if not every and _is_idle(model)}
    for name, model in models.items():
        if name not in idle:
            yield Text(f"\n{name}: {model['queued']} queued, {model['inFlight']} in flight", "bold")
            yield from _render_cache(model)
            if bands := [_band_row(band) for band in model["bands"] if band["tenants"]]:
                busiest = "Busiest tenants (queued + in flight)"
                yield _table(("Priority", "Queued", "In flight", busiest), bands)
            yield from _render_fleet(model)
    if idle:
        yield Text()
    for name, model in idle.items():
        states = Counter(replica["state"] for replica in model["replicas"])
        replicas = ", ".join(f"{count} {state}" for state, count in states.items())
        facts = ["", replicas or "no replicas", *_events(model)[-1:]]
        yield Text.assemble((f"{name}: idle", "bold"), plain("; ".join(facts)))


def _is_idle(model: Json) -> bool:
    """Return whether a model has no request, and nothing else that its operator should see."""
    rollout = model.get("rollout") or {"state": "complete", "message": None}
    return (
        not (model["queued"] or model["inFlight"] or model.get("sessions", {}).get("held"))
        and rollout["state"] == "complete"
        and not (rollout["message"] or model.get("autoscaling", {}).get("problem"))
        and all(
            replica["state"] in ("ready", "asleep")
            and replica.get("schedulerPlugin") != "failed"
            and (replica["state"] == "asleep" or not replica.get("message"))
            and not replica.get("adapterErrors")
            for replica in model["replicas"]
        )
    )


def _gpu_rows(models: Json) -> list[tuple[object, ...]]:
    """Return a row for each engine that has GPUs of its own, and for each set that some share."""
    sets = defaultdict(list)
    for model in models.values():
        for replica in model["replicas"]:
            if replica.get("gpus") and replica.get("node"):
                shared = replica.get("sharedGpus") or replica["name"]
                sets[replica["node"], shared, replica.get("workerIndex", 0)].append(replica)
    rows: list[tuple[object, ...]] = []
    for (node, *_), replicas in sorted(sets.items()):
        asleep = [each["name"] for each in replicas if each["state"] == "asleep"]
        holders = [
            each["name"] + ("" if each["state"] == "ready" else f" ({each['state']})")
            for each in replicas
            if each["state"] != "asleep"
        ]
        gpus = f"{max(each['gpus'] for each in replicas):g}"
        rows.append((node[:NODE_ID_WIDTH], gpus, "\n".join(holders) or "-", ", ".join(asleep)))
    return rows


def _render_jobs(reply: Json) -> Iterator[RenderableType]:
    if jobs := reply.get("batches"):
        yield Text("\nBatches", "bold")
        yield _table(("Batch", "Tenant", "Progress"), [_job_row(job) for job in jobs])


def _job_row(job: Json) -> tuple[object, ...]:
    done = f"{job['completed'] + job['failed']:,} of {job['total']:,} lines on {job['model']}"
    facts = (
        "paused" if job["paused"] else job["status"],
        job["total"] and done,
        job["failed"] and f"{job['failed']:,} failed",
        job["secondsLeft"] and f"{timedelta(seconds=math.ceil(job['secondsLeft']))} left",
    )
    return job["id"], job["tenant"], ", ".join(filter(None, facts))


def _render_cache(model: Json) -> Iterator[RenderableType]:
    """Yield a line on a model's cache hits and one on its sessions, if it has either."""
    if model.get("cacheHits") is not None:
        yield Text(f"Cache hits: {model['cacheHits']:.0%} of recent input")
    sessions = model.get("sessions")
    if sessions and (sessions["held"] or sessions["waiting"]):
        tokens = f"{sessions['heldTokens']:,} of {sessions['cacheTokens']:,} tokens"
        yield Text(
            f"Sessions: {sessions['held']:,} held ({tokens}), {sessions['waiting']:,} waiting"
        )


def _render_fleet(model: Json) -> Iterator[RenderableType]:
    """Yield a model's rollout, its latest scaling decisions and the table of its replicas."""
    if rollout := model.get("rollout"):
        message = f": {rollout['message']}" if rollout["message"] else ""
        yield Text(rollout_summary(model) + message)
    yield from map(plain, _events(model))
    yield _table(
        ("Replica", "State", "Role revision", "GPUs", "In flight", "Plugin", "Note"),
        [_replica_row(replica) for replica in model["replicas"]],
    )


def _events(model: Json) -> list[str]:
    """Return a model's latest scaling decisions and handovers of GPUs, oldest first."""
    decisions = model.get("autoscaling", {}).get("decisions", [])[-DECISIONS_SHOWN:]
    events = [(each["at"], f"scaled {each['text']}") for each in decisions]
    events += [(each["at"], each["text"]) for each in model.get("handovers", [])[-HANDOVERS_SHOWN:]]
    return [f"{_clock(at)} {text}" for at, text in sorted(events)]


def rollout_summary(model: Json) -> str:
    """Return one line on how many of a model's groups are ready, and how its rollout stands."""
    groups = model["groups"]
    rollout = model["rollout"]
    ready = f"{groups['ready']} of {groups['wanted']} groups ready"
    return f"{ready}; rollout of {rollout['revision']} {rollout['state']}"


def replica_note(replica: Json) -> str:
    """Return one line about a replica: an adapter's error, else its message, else its failure."""
    notes = [f"adapter {name}: {why}" for name, why in replica.get("adapterErrors", {}).items()]
    notes.append(replica.get("message") or "")
    if replica["state"] not in WORKING_STATES:
        notes.append(replica.get("lastFailure") or "")
    return next(filter(None, notes), "").split("\n")[0]


def _band_row(band: Json) -> tuple[object, ...]:
    busiest = list(band["tenants"].items())[:TENANTS_SHOWN]
    tenants = ", ".join(f"{name} {load['queued']}+{load['inFlight']}" for name, load in busiest)
    return band["priority"], band["queued"], band["inFlight"], tenants


def _limit_rows(limits: Json) -> Iterator[tuple[object, ...]]:
    """Yield a row for each tenant's overall limits, and for those of its parts that are fullest."""
    for tenant, overall in limits.items():
        parts = {"": overall}
        for kind in ("objective", "model", "key"):
            parts |= {f"{kind} {name}": own for name, own in overall.get(f"{kind}s", {}).items()}
        uses = {
            part: {name: use for name, use in own.items() if name not in _NOT_LIMITS}
            for part, own in parts.items()
        }
        fullness = {
            part: max(use["used"] / use["limit"] for use in own.values()) if part else math.inf
            for part, own in uses.items()
            if own
        }
        for part in heapq.nlargest(LIMITS_SHOWN, fullness, fullness.__getitem__):
            described = (
                f"{name} {_amount(use['used'])} of {_amount(use['limit'])}"
                for name, use in uses[part].items()
            )
            yield tenant, part, parts[part]["held"], ", ".join(described)
        if len(fullness) > LIMITS_SHOWN:
            yield tenant, f"{len(fullness) - LIMITS_SHOWN:,} more", "", "less full; see --json"


def _amount(figure: float) -> str:
    """Return a count, or an amount of money in full."""
    return f"{figure:,}" if isinstance(figure, int) else format_money(to_nanos(figure))


def _replica_row(replica: Json) -> tuple[object, ...]:
    revision = replica.get("revision", "")
    gpus = f"{replica['gpus']:g}" if "gpus" in replica else ""
    in_flight = replica.get("inFlight", "")
    plugin = replica.get("schedulerPlugin", "")
    note = replica_note(replica)
    return replica["name"], replica["state"], revision, gpus, in_flight, plugin, note


def watch(client: AdminClient, interval: float = WATCH_INTERVAL) -> None:
    """Show what the live page shows, afresh every `interval` seconds, until Ctrl-C.

    It keeps trying while the app restarts, but stops if the admin token is rejected.
    """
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
            time.sleep(interval)


def _frame(client: AdminClient) -> list[RenderableType]:
    """Return one screen of `--watch`, or a line that says why the app did not answer."""
    try:
        overview = client.call("GET", "overview")
        return list(_render_overview(overview, client.call("GET", "status")))
    except AdminError as error:
        if not error.transient:
            raise
        return [plain(f"{'; '.join(error.problems)}. Trying again.", "red")]


def _render_overview(overview: Json, status_reply: Json) -> Iterator[RenderableType]:
    if status_reply.get("fleet") == "unreachable":
        yield Text("The fleet is not answering.", "red")
    for warning in status_reply.get("warnings", ()):
        yield plain(f"WARNING: {warning}", "yellow")
    # The longest queues go first, since the screen may not hold every model.
    for name, model in sorted(overview["models"].items(), key=lambda item: -item[1]["queued"]):
        yield from _render_queues(name, model, overview)
        if name in status_reply.get("models", ()):
            yield from _render_fleet(status_reply["models"][name])
    yield from _render_jobs(status_reply)


def _render_queues(name: str, model: Json, overview: Json) -> Iterator[RenderableType]:
    """Yield one model's part of the overview: how full it is, and who is waiting."""
    labels = overview["labels"]
    style = "bold yellow" if model["queued"] else "bold green"
    yield plain(f"\n{name}: {model['headline']}", style)
    yield plain(model["detail"])
    pressures = [f"{labels.get(key, key)} {value:.0%}" for key, value in model["pressures"].items()]
    yield plain(f"Saturation: {', '.join(pressures) or 'no replica is ready'}")
    yield Text(f"Queue depth: {_sparkline(model['history'][-SPARKLINE_POINTS:])}")
    yield from _render_cache(model)
    preempted, paced = model.get("enginePreemptions", 0), model.get("pacedStepsPerSecond", 0)
    if preempted or paced:
        yield Text(f"In the engines: {preempted:,} preempted, {paced:g} paced steps a second")
    rejected = ", ".join(f"{each['count']:,} {each['reason']}" for each in model["refusals"])
    yield Text(f"Refused in {_duration(overview['window'])}: {rejected or 'none'}\n")
    if rows := [row for band in model["bands"] for row in _watch_rows(band, labels)]:
        tenants = _table(_WATCH_HEADERS, rows)
        tenants.padding = (0, 1, 0, 0)  # to fit 80 columns
        yield tenants
        yield Text()


def _watch_rows(band: Json, labels: Json) -> Iterator[tuple[object, ...]]:
    """Yield the row of a band's totals, then a row for each of its tenants."""
    yield f"priority {band['priority']}", "", "", *_figures(band), ""
    for tenant in band["tenants"]:
        name = Text(f"  {tenant['name'] or 'all others'}")
        name.truncate(TENANT_NAME_WIDTH, overflow="ellipsis")
        weight = "-" if tenant["weight"] is None else f"{tenant['weight']:g}"
        share = "/".join("-" if tenant[k] is None else f"{tenant[k]:.0%}" for k in ("share", "due"))
        cause = labels.get(tenant["cause"], tenant["cause"] or "")
        yield name, weight, share, *_figures(tenant), cause


def _figures(stats: Json) -> tuple[object, ...]:
    """Return the columns that bands and tenants have in common, from Run to Refused."""
    longest = _duration(stats["longestWait"] if stats["queued"] else None)
    return (
        stats["inFlight"],
        stats["queued"],
        longest,
        _duration(stats["ttftP95"]),
        stats["refused"],
    )


def _sparkline(points: list[Json]) -> str:
    depths = [sum(queued for _, queued in point["queued"]) for point in points]
    peak = max(depths, default=0)
    tallest = len(_SPARKLINE_BLOCKS) - 1
    line = "".join(_SPARKLINE_BLOCKS[depth * tallest // (peak or 1)] for depth in depths)
    return f"{line} (peak {peak:,})"


def _clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(at))


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{round(seconds, 1):g}s"


def plain(text: object, style: str = "") -> Text:
    """Return text with `?` in place of each control character, which a terminal would obey."""
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in str(text)), style)


def _table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, no_wrap=header is not headers[-1], overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table
