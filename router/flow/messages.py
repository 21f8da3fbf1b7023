"""The plain data that enters and leaves the core."""

import enum
from dataclasses import dataclass
from typing import Literal

Stage = Literal["whole", "prefill", "decode"]


class Outcome(enum.StrEnum):
    """Every way that a request can end. The refusals have EPP's names."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    INVALID = "invalid"  # the engine answered 4xx
    ENGINE_ERROR = "engine-error"
    SATURATED = "rejected-saturated"
    FLOW_LIMIT = "rejected-flow-limit"
    TTL_EXPIRED = "rejected-ttl-expired"
    NO_ENDPOINTS = "rejected-no-endpoints"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One start of one engine. A restarted replica keeps its name and gets a new id."""

    id: str
    name: str
    stage: Stage = "whole"
    group: str = ""  # prefill and decode pair up only within a group
    adapters: frozenset[str] = frozenset()
    max_sequences: int | None = None


@dataclass(frozen=True, slots=True)
class Arrival:
    id: int  # ours, and rising in order of arrival
    model: str
    tenant: str
    priority: int = 0
    ttft: float | None = None
    ttl: float | None = None  # None takes the band's
    waits_for_room: bool = False
    adapter: str | None = None
    input_tokens: int = 0
    max_output_tokens: int | None = None
    sequences: int = 1
    body_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Reservation:
    attempt: int
    endpoint: str


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Send the request. With `prefill`, send that step first; both are already reserved."""

    request: int
    answer: Reservation
    prefill: Reservation | None = None


@dataclass(frozen=True, slots=True)
class Reject:
    """The request has ended without an answer."""

    request: int
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Revoke:
    """Abandon the running attempt, then report `requeue` or `finish`, which frees its place."""

    request: int
    attempt: int


Command = Dispatch | Reject | Revoke
