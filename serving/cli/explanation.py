"""`sluice explain` tells what happened to a request, and `sluice requests` lists the worst."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from router.telemetry.diagnosis import CAUSES, PHASE_NAMES, words_for
from serving.cli.client import (
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
    printable,
)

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
    "owed": "Its tenant or key was well under its share, so it could take room from others.",
    "light": "Its tenant or key was light, so it could take room from others and have them slowed.",
}
# What came before an attempt that was not the first, by its `after`.
_INTERRUPTIONS = {
    "pause": "Paused, to make room for a higher band, or a tenant or key that was owed it.",
    "failure": "That attempt failed.",
    "restart": "Taken over by this Router, which did not see what came before.",
}
# Why it went on to a fallback.
_PASSED_OVER = {
    "down": "which was down",
    "cold": "which had no replica running",
    "late": "which would have missed its target",
    "failed": "which failed to answer",
}


def explain(
    request_id: Annotated[str, typer.Argument(help="The answer's id, or its x-request-id header.")],
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Show where a recent request's time went, and why it was slow or rejected."""
    with exit_on_error():
        path = f"requests/{quote(request_id, safe='', errors='replace')}"
        reply = admin_client(config, url, name).call("GET", path)
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        print("\n\n".join(map(_describe, reply["requests"])))  # clients may reuse an id


def requests(
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    slow: Annotated[bool, typer.Option("--slow", help="List only the slow.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="List only the failed.")] = False,
    tenant: Annotated[str | None, typer.Option(help="List only this tenant's.")] = None,
    key: Annotated[
        str | None, typer.Option(help="List only those of the key of this name.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="List only this model's.")] = None,
    limit: Annotated[int, typer.Option(help="List at most this many.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the latest requests that were slow or that failed, each with its cause."""
    only = None if slow == failed else "slow" if slow else "failed"
    asked = {"only": only, "tenant": tenant, "key": key, "model": model, "limit": limit}
    query = urlencode({k: v for k, v in asked.items() if v is not None}, errors="replace")
    with exit_on_error():
        reply = admin_client(config, url, name).call("GET", f"requests?{query}")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif reply["requests"]:
        print("\n".join(printable(line) for each in reply["requests"] for line in _summary(each)))
    else:
        print(f"There is no recent {only or 'slow or failed'} request.")


def _summary(request: Json) -> Iterator[str]:
    """Yield two lines for a request, since a table would cut its id or its cause."""
    arrived = datetime.fromisoformat(request["arrived"]).astimezone()
    who = "/".join(filter(None, (request["tenant"], request.get("key"))))
    took = request.get("duration") and _duration(request["duration"])
    facts = (f"{arrived:%b %d %H:%M:%S}", request["requestId"], who, request.get("model"), took)
    yield "  ".join(filter(None, facts))
    if refusal := request["refusal"]:
        yield f"  {_refusal(refusal)}"
    elif request["slow"]:
        most = request["beside"]["most"] if request["slow"]["cause"].endswith("-load") else ()
        whose = f" Most were of {_whose(most[0])}." if most else ""
        yield f"  {_verdict(request['slow'])}{whose}"
    else:
        yield f"  {request['outcome']}"


def _describe(request: Json) -> str:
    return "\n".join(map(printable, _request_lines(request)))


def _request_lines(request: Json) -> Iterator[str]:
    yield f"{request['requestId']}: {request['outcome']}, arrived {request['arrived']}"
    keys = ("tenant", "key", "batch", "model", "adapter", "objective", "priority", "traceId")
    if known := [f"{key} {request[key]}" for key in keys if request.get(key) is not None]:
        yield ", ".join(known)
    if len(request.get("phases", ())) > 1:
        yield from _phase_lines(request)
    for left in request.get("passedOver", ()):
        yield f"It left {left['model']}, {_PASSED_OVER[left['reason']]}."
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
        yield _refusal(refusal)
        if refusal["setting"]:
            value = refusal["value"]
            shown = f"[{', '.join(value)}]" if isinstance(value, list) else value
            yield f"Setting: {refusal['setting']} = {shown}"


def _phase_lines(request: Json) -> Iterator[str]:
    """Yield whether it was slow and why, what ran beside it, and its phases against the usual."""
    usual = request["usual"]
    if request["slow"]:
        yield _verdict(request["slow"])
    elif None in usual.values():
        yield "Too few answers are known to say whether it was slow."
    else:
        yield "It was not much slower than usual."
    beside = request["beside"]
    if beside["most"]:
        where = beside["replica"] or "its model"
        whose = ", ".join(f"{each['running']:g} of {_whose(each)}" for each in beside["most"])
        yield f"Other requests on {where} meanwhile, on average: {beside['running']:g} ({whose})."
    yield f"  {'':<18} {'took':>9} {'usual':>9}"
    phases = request["phases"]
    for phase in usual:
        seconds = phases[phase] if phase in phases else phases["prefill"] + phases["decode"]
        expected = "-" if usual[phase] is None else _duration(usual[phase])
        yield f"  {PHASE_NAMES[phase]:<18} {_duration(seconds):>9} {expected:>9}"


def _verdict(slow: Json) -> str:
    return f"Slow in {PHASE_NAMES[slow['phase']]}: {slow['why']}."


def _whose(neighbour: Json) -> str:
    if neighbour["key"]:
        return f"key {neighbour['key']}"
    return "other tenants" if neighbour["tenant"] is None else f"tenant {neighbour['tenant']}"


def _refusal(refusal: Json) -> str:
    message = refusal["message"] or "The engine's own message is not kept."
    return f"Error {refusal['status']} {refusal['code']}: {message}"


def _attempt_lines(attempt: Json) -> Iterator[str]:
    """Yield what one attempt waited for, and which replica it was sent to and why."""
    if attempt["after"] in _INTERRUPTIONS:
        yield _INTERRUPTIONS[attempt["after"]]
    if waited := attempt["waitedOn"]:
        yield f"Waited {_duration(sum(waited.values()))}:"
    for key, seconds in waited.items():
        yield f"  {_duration(seconds):>9}  {words_for(key)}"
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
    if not seconds:
        return "0"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
