"""Status and the effects of a change, for a terminal. Names are users' text, never markup."""

import time
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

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
