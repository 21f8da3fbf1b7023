"""What the Router and the scheduler plugin inside an engine tell each other.

The Router sends a `Rank` with each request, in a header. The engine streams `EngineReport`s back,
one line of JSON each. Engines import this module, so it imports nothing else of ours.
"""

import enum

from msgspec import Struct

RANK_HEADER = "x-sluice-rank"  # a `Rank` as JSON
REPORTS_PATH = "/sluice/reports"

# A tenant gives way to one that is owed service only if it holds this many times as much. Anything
# nearer would only make the two change places.
YIELD_RATIO = 2.0
REPORT_INTERVAL = 0.25  # seconds between reports, unless there is a first token to tell of
MAX_WATCHED_PROMPTS = 1024  # an engine reports on the prompts of its latest requests, so many


class Standing(enum.IntEnum):
    """What the Router found a request's tenant to be owed in its band, or its key in its tenant."""

    PLAIN = 0
    OWED = 1  # it is well under its fair share, so it may take room from one that is over
    LIGHT = 2  # it also has no backlog, so others are slowed to keep its answers quick


class Rank(Struct, array_like=True, frozen=True, gc=False):
    """The Router's word on one request, which the engine obeys. It names no tenant."""

    request: int = -1  # the Router's id, by which reports name it
    priority: int = 0  # its band; higher goes first
    flow: int = 0  # the same for all of one tenant's requests
    weight: float = 0.0  # its tenant's share, relative to others; 0 if tenants are not isolated
    standing: Standing = Standing.PLAIN
    pinned: bool = False  # it must not be preempted
    unseen: bool = False  # the Router cannot see its tokens, so reports must tell of them
    key: int = 0  # the same for all the requests of one of its tenant's API keys
    key_standing: Standing = Standing.PLAIN  # against its tenant's other keys alone


UNRANKED = Rank()  # of a request that did not come through the Router's queues


class EngineProgress(Struct, array_like=True, gc=False):
    """How one request stands inside an engine, summed over the sequences that are still there."""

    request: int
    input_tokens: int
    output_tokens: int
    prefilled: bool  # whether every sequence has had its first token
    preemptions: int
    paced: bool  # whether it was held back in the last step, to keep another's answer quick


class EngineReport(Struct, gc=False):
    """An engine's state after a step.

    It lists each `unseen` request, and any other that has been preempted or paced.
    """

    kv_usage: float = 0.0  # the share of its blocks that are not free
    kv_capacity: int = 0  # tokens
    max_sequences: int = 0
    waiting: int = 0  # sequences
    requests: list[EngineProgress] = []
    # Totals since the engine started.
    preemptions: int = 0  # those that the plugin ordered
    paced_steps: int = 0
    # The prompts that have lately been evicted from the prefix cache, in whole or in part: by
    # request, the share of its prompt that is left. None if the engine cannot tell.
    evicted: dict[int, float] | None = None
    offload_tokens: int = 0  # the size of its cache in CPU memory
    # Why the plugin has left the engine to schedule by itself. No other field then counts.
    fault: str | None = None


def usage(tokens: float, sequences: float, kv_capacity: float, max_sequences: float) -> float:
    """Return the share of an engine that some requests hold: of its memory or slots, the larger."""
    memory = tokens / kv_capacity
    slots = sequences / max_sequences
    return memory if memory > slots else slots
