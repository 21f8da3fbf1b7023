"""What is told of a request, in place of its body: to the core, and for the record."""

import math

from router.config.routing import MAX_NAME_LENGTH, Objective
from router.flow.events import Arrival
from router.request.access import NO_OBJECTIVE, Target
from router.request.body import Body
from router.request.caller import Caller
from router.request.prompt import BLOCK_TOKENS
from router.request.record import RequestRecord
from router.request.resumable import is_resumable


def summarise(
    request: int,
    body: Body,
    caller: Caller,
    target: Target,
    objective: Objective,
    ttft: float | None,
) -> Arrival:
    return Arrival(
        id=request,
        model=target.model,
        tenant=caller.tenant,
        priority=objective.priority,
        ttft=ttft,
        ttl=objective.ttl,
        max_wait=caller.max_wait,
        waits_for_room=caller.in_cluster and objective.ttl == math.inf,
        adapter=target.adapter,
        endpoint=target.endpoint,
        objective=None if objective is NO_OBJECTIVE else objective.name,
        input_tokens=body.prompt.tokens,
        max_output_tokens=body.max_output_tokens,
        sequences=body.sequences,
        body_bytes=body.size,
        streamed=body.streamed,
        resumable=is_resumable(body),
        sheds_on_miss=objective.on_miss == "shed",
        prefix_hashes=body.take_prefix_hashes(target.model, target.adapter),
        prefix_block_tokens=BLOCK_TOKENS,
    )


def open_record(arrival: Arrival, caller: Caller, body: Body) -> RequestRecord:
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
    )
