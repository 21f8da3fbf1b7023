"""Summarises a request for the flow core, and opens the record by which it is billed."""

import math
from collections.abc import Sequence

from msgspec import Struct

from router.config.routing import MAX_NAME_LENGTH, Objective
from router.flow.events import Arrival
from router.request.access import NO_OBJECTIVE, Target
from router.request.agents import meant_limit
from router.request.body import Body
from router.request.caller import Caller
from router.request.prompt import BLOCK_TOKENS
from router.request.record import RequestRecord
from router.request.resumable import is_resumable


class Work(Struct, gc=False):
    """What a request asks an engine to do. It is read off a body, or off a simulated workload."""

    input_tokens: int
    max_output_tokens: int | None
    sequences: int
    body_bytes: int
    streamed: bool
    resumable: bool
    prefix_hashes: Sequence[int]
    session: int | None = None


def work_in(body: Body, target: Target) -> Work:
    """Return the work that a body asks for. It takes the body's prefix hashes, so call it once."""
    return Work(
        input_tokens=body.prompt.tokens,
        max_output_tokens=body.max_output_tokens,
        sequences=body.sequences,
        body_bytes=body.size,
        streamed=body.streamed,
        resumable=is_resumable(body),
        prefix_hashes=body.take_prefix_hashes(target.model, target.adapter),
        session=body.session,
    )


def summarise(
    request: int,
    work: Work,
    caller: Caller,
    target: Target,
    objective: Objective,
    ttft: float | None,
) -> Arrival:
    """Return the event by which the flow core learns of a request, live or simulated."""
    return Arrival(
        id=request,
        model=target.model,
        tenant=caller.tenant,
        priority=objective.priority,
        ttft=ttft,
        ttl=objective.ttl,
        max_wait=caller.max_wait,
        waits_for_room=(caller.in_cluster or bool(caller.batch)) and objective.ttl == math.inf,
        adapter=target.adapter,
        endpoint=target.endpoint,
        objective=None if objective is NO_OBJECTIVE else objective.name,
        input_tokens=work.input_tokens,
        max_output_tokens=meant_limit(caller.agent, work.max_output_tokens),
        sequences=work.sequences,
        body_bytes=work.body_bytes,
        streamed=work.streamed,
        resumable=work.resumable,
        sheds_on_miss=objective.on_miss == "shed",
        prefix_hashes=work.prefix_hashes,
        prefix_block_tokens=BLOCK_TOKENS,
        session=work.session if caller.session is None else caller.session,
        job_left=caller.job_left,
        key=caller.key,
    )


def open_record(arrival: Arrival, caller: Caller, body: Body) -> RequestRecord:
    """Return a new request's record, which says what it asked for and nothing yet of its end."""
    return RequestRecord(
        id=arrival.id,
        request_id=caller.request_id,
        model=arrival.model,
        tenant=arrival.tenant,
        objective=arrival.objective,
        priority=arrival.priority,
        streamed=arrival.streamed,
        adapter=arrival.adapter,
        prompt_tokens=arrival.input_tokens,
        max_tokens=arrival.max_output_tokens,
        sequences=arrival.sequences,
        ttft_target=caller.ttft,
        resumable=arrival.resumable,
        in_cluster=caller.in_cluster,
        asked_for=body.model[:MAX_NAME_LENGTH],
        trace_id=caller.trace["traceparent"].split("-")[1] if caller.trace else None,
        key=caller.key,
        batch=caller.batch,
    )
