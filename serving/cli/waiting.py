"""`--wait`: follows a change until every model has settled."""

import time
from collections.abc import Iterator

from serving.cli.client import AdminClient, AdminError
from serving.cli.tables import Json, note, progress
from serving.plan.rollout import FAILED_STARTS

POLL_INTERVAL = 0.5


def follow(client: AdminClient, timeout: float, only: str | None = None) -> Iterator[str]:
    """Yields each new line of progress, and raises if a rollout stops or time runs out."""
    deadline = time.monotonic() + timeout
    said: list[str] = []
    while time.monotonic() < deadline:
        if (models := _launched_models(client, only)) is not None:
            lines = [line for name, model in models.items() for line in _progress_lines(name, model)]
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
