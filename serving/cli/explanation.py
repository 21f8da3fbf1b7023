"""`sluice explain`: tells in sentences what happened to one request."""

import json
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import typer

from serving.cli.client import AppName, AsJson, ConfigFile, Url, admin_client, exit_on_error

Json = dict[str, Any]

# Why a replica was chosen, by an attempt's `why`.
_CHOICES = {
    "only-ready": "the only ready replica",
    "only-suitable": "the only one of {ready} that it could use",
    "only-room": "the only one of {suitable} with room",
    "cached-prefix": "of {withRoom} with room, it had the most of the prompt cached",
    "least-work": "of {withRoom} with room, none had less work",
    "picker": "chosen by {picker}, of {withRoom} with room",
}
# What the engine was told of its tenant, by an attempt's `standing`.
_STANDINGS = {
    "owed": "Its tenant was well under its fair share, so it could take room from others.",
    "light": "Its tenant was light, so it could take room from others and have them slowed.",
}
# What came before an attempt that was not the first, by its `after`.
_INTERRUPTIONS = {
    "pause": "Paused, to make room for a higher band or for a tenant that was owed it.",
    "failure": "That attempt failed.",
    "restart": "Taken over by this Router, which did not see what came before.",
}


# Why a request waited, by the keys of an attempt's `waitedOn`.
CAUSES = {
    "higher-band": "a higher band had the turn",
    "min-share": "a lower band was owed its minShare",
    "other-tenants": "other tenants in its band had the turn",
    "own-requests": "its tenant's own requests were ahead of it",
    "full-replicas": "it was next, and no replica had room for it",
    "ceiling": "it was next, and the room left was above its band's ceiling",
    "cold-start": "the first replica was starting",
    "asleep": "its model was asleep, and waiting for its turn on a GPU",
    "waking": "its model was waking",
    "no-replica": "no replica was ready",
    "load-unknown": "a new Router was waiting for its gateways to report",
    "tenant-concurrency": "its tenant was at its concurrency limit",
    "tenant-rate": "its tenant was at a limit for the minute, or other requests held its budget",
    "no-suitable-replica": "no replica had its adapter, weights or stored response",
    "session-turn": "its session waited for its turn in a replica's KV cache",
    "elsewhere": "it was on its way to or from the queue, or with an earlier Router",
}


def explain(
    request_id: Annotated[str, typer.Argument(help="The x-request-id header of the answer.")],
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Show what a recent request waited for and where it ran, or why it was rejected."""
    with exit_on_error():
        path = f"requests/{quote(request_id, safe='', errors='replace')}"
        reply = admin_client(config, url, name).call("GET", path)
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        print("\n\n".join(map(_describe, reply["requests"])))  # clients may reuse an id


def _describe(request: Json) -> str:
    return "\n".join(map(_printable, _request_lines(request)))


def _request_lines(request: Json) -> Iterator[str]:
    yield f"{request['requestId']}: {request['outcome']}, arrived {request['arrived']}"
    keys = ("tenant", "model", "adapter", "objective", "priority", "traceId")
    if known := [f"{key} {request[key]}" for key in keys if request.get(key) is not None]:
        yield ", ".join(known)
    if turn := request.get("sessionTurn"):
        yield f"It was turn {turn} of its session."
    for attempt in request.get("attempts", ()):
        yield from _attempt_lines(attempt)
    if seconds := request.get("waitedOn", {}).get("elsewhere"):
        yield f"For {_duration(seconds)} more, {CAUSES['elsewhere']}."
    if request.get("ttft") is not None and request["duration"] is not None:
        times = (
            f"First byte after {_duration(request['ttft'])}, last {_duration(request['duration'])}"
        )
        cached = f" ({request['cachedTokens']} cached)" if request.get("cachedTokens") else ""
        tokens = f"{request['inputTokens']} in{cached}, {request['outputTokens']} out"
        yield f"{times}. Tokens: {tokens}."
    if refusal := request.get("refusal"):
        message = refusal["message"] or "The engine's own message is not kept."
        yield f"Error {refusal['status']} {refusal['code']}: {message}"
        if refusal["setting"]:
            value = refusal["value"]
            shown = f"[{', '.join(value)}]" if isinstance(value, list) else value
            yield f"Setting: {refusal['setting']} = {shown}"


def _attempt_lines(attempt: Json) -> Iterator[str]:
    """Yield what one attempt waited for, and which replica it was sent to and why."""
    if attempt["after"] in _INTERRUPTIONS:
        yield _INTERRUPTIONS[attempt["after"]]
    if waited := attempt["waitedOn"]:
        yield f"Waited {_duration(sum(waited.values()))}:"
    for key, seconds in waited.items():
        cause, _, resource = key.partition(":")
        yield f"  {_duration(seconds):>9}  {CAUSES[cause]}" + (f" ({resource})" if resource else "")
    if "why" in attempt:
        why = _CHOICES[attempt["why"]].format(**attempt["replicas"], picker=attempt["picker"])
        prefill = f", with its prefill on {attempt['prefill']}" if attempt["prefill"] else ""
        yield f"Sent{'' if waited else ' at once'} to {attempt['replica']}{prefill}: {why}."
        cached = attempt["cachedTokens"]
        cache = f", and probably {cached} of the prompt's tokens cached" if cached else ""
        yield f"  It had {attempt['inFlight']} running{cache}."
        yield from _engine_lines(attempt)
    elif attempt["replica"]:
        yield f"It was running on {attempt['replica']}."


def _engine_lines(attempt: Json) -> Iterator[str]:
    """Yield an attempt's standing in its engine, and what the scheduler plugin did to it."""
    if standing := _STANDINGS.get(attempt.get("standing", "")):
        yield f"  {standing}"
    if count := attempt.get("enginePreemptions"):
        yield f"  The engine preempted it {'once' if count == 1 else f'{count} times'}."
    if attempt.get("paced"):
        yield "  The engine slowed it, to keep other answers quick."


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _printable(line: str) -> str:
    """Escape control characters, since an error message may quote what a caller sent."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
