"""`sluice explain`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import typer

from serving.cli.options import AppName, AsJson, ConfigFile, Url, admin_client, exit_on_error

Json = dict[str, Any]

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
