"""The record of how one request went, by which the Router counts, explains and bills it."""

import time

from msgspec import Struct, field

from router.flow.events import Outcome


class Rejection(Struct, array_like=True, gc=False):
    """The error that a request got, and the setting that caused it, if any did."""

    status: int
    code: str
    message: str
    setting: str | None = None  # its path in the config
    value: int | str | list[str] | None = None


class EarlyRejection(Struct, array_like=True, gc=False):
    """A request that was rejected before it had a `RequestRecord`."""

    request_id: str
    tenant: str | None
    rejection: Rejection
    key: str | None = None  # the name of its API key
    arrived: float = field(default_factory=time.time)  # Unix time


class RequestRecord(Struct, array_like=True, gc=False):
    """What one request asked for, how it ended, and what it used.

    It is opened when the request arrives, so that the Router has one to bill should a gateway die.
    """

    id: int  # the `Arrival`'s
    request_id: str  # the one that the client sees, which need not be unique
    model: str
    tenant: str
    objective: str | None
    priority: int
    streamed: bool
    outcome: Outcome = Outcome.CANCELLED
    wait: float = 0.0  # seconds in the queue, over all attempts
    ttft: float | None = None  # seconds from arrival to the answer's first byte, if one was sent
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # a part of the input tokens
    redone_tokens: int = 0  # computed again after a pause or a failure; not billed
    estimated: bool = False  # whether any of these counts is not the engine's
    duration: float | None = None  # None unless its front end has closed it
    arrived: float = field(default_factory=time.time)  # Unix time
    # What it asked for, from which it can be replayed.
    adapter: str | None = None
    prompt_tokens: int = 0  # an estimate
    max_tokens: int | None = None
    sequences: int = 1
    ttft_target: float | None = None  # its own, not its objective's
    resumable: bool = False
    in_cluster: bool = False  # it came by a Ray handle
    asked_for: str = ""  # the model's name as it was sent
    trace_id: str | None = None
    rejection: Rejection | None = None
    key: str | None = None  # the name of its API key
    batch: str | None = None  # the id of the job, if it is one of its lines
    # Each model that it left for another, and why: "down", "cold", "late" or "failed".
    passed_over: tuple[tuple[str, str], ...] = ()
    moved_on: bool = False  # it left this model too, and a new record will count and bill it
    answer_id: str | None = None  # the `id` in its answer's body
