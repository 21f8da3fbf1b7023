"""The ways in which an engine can fail an attempt, and which of them are worth another."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router.engines.client import KEY_REFUSED, EngineClient, refuses_key
from router.engines.connection import HttpError, NoConnection, TooLong
from router.errors import ApiError
from router.flow.events import Outcome

# One retry covers a replica that has gone bad. More would let a bad request visit every replica.
RETRIES_AFTER_ERRORS = 1
_VLLM_IS_FULL = b"again later or on a different instance"  # past its `--max-num-queued-*`


class Fault(enum.Enum):
    """What an engine did with a request."""

    ERROR = enum.auto()  # it gave an error, or nonsense
    SILENCE = enum.auto()
    CRASH = enum.auto()  # it died, hung or broke the connection while it had the request
    UNSENT = enum.auto()  # it could not be reached, so it never had the request
    DECLINED = enum.auto()  # it would not start on the request, though another might


NEVER_STARTED = (Fault.UNSENT, Fault.DECLINED)


@dataclass(eq=False)
class EngineFailure(Exception):
    """An attempt failed, and as far as can be told the fault is the engine's, not the request's."""

    engine: EngineClient
    what: str  # what the engine did, for the status; it quotes neither engine nor request
    error: ApiError  # what the client gets if no retry succeeds
    fault: Fault = Fault.ERROR
    forbidden: bool = False  # a 403, which may be for our key or for what the request says


def may_retry(failures: Sequence[EngineFailure]) -> bool:
    """Return whether a request may have another attempt after these, the latest of which is last.

    A crash uses up no retry, since `router.relay.suspects` stops the request that caused it.
    """
    *earlier, last = failures
    if last.fault in NEVER_STARTED:
        return not any(e.engine.id == last.engine.id and e.fault is last.fault for e in earlier)
    errors = [each for each in failures if each.fault in (Fault.ERROR, Fault.SILENCE)]
    return len(errors) <= RETRIES_AFTER_ERRORS


def failure_of(engine: EngineClient, what: str, fault: Fault = Fault.ERROR) -> EngineFailure:
    """Return a failure for which the client would get a 502 that says what the engine did."""
    message = f"The engine {engine.backend.endpoint.name} {what}."
    return EngineFailure(engine, what, ApiError.of(502, Outcome.ENGINE_ERROR.value, message), fault)


def content_refused(engine: EngineClient) -> EngineFailure:
    """Return the failure for a 403 from an engine that takes our key, as from its moderation."""
    what = "refused this request with 403"
    message = f"The engine {engine.backend.endpoint.name} {what}, though it takes others."
    error = ApiError.of(403, Outcome.INVALID.value, message)
    return EngineFailure(engine, what, error, Fault.DECLINED)


def error_from(
    engine: EngineClient, status: int, body: bytes, headers: dict[str, str], path: str | None
) -> Exception:
    """Return the exception for an engine's own error. Of the 4xx, most are the request's fault.

    `path` is the route, unless a 404 would be about something that the request names.
    """
    if status in KEY_REFUSED:  # the key is ours, not the client's, and the body may quote it
        failure = failure_of(engine, refuses_key(status), Fault.DECLINED)
        failure.error.final()
        failure.forbidden = status == 403
        return failure
    if status == 429 or (status == 503 and _VLLM_IS_FULL in body):
        error = ApiError(status, Outcome.ENGINE_ERROR.value, body, headers)
        return EngineFailure(engine, f"answered {status}, as it is too busy", error, Fault.DECLINED)
    if not (400 <= status < 500 or status == 501):  # a 501 is for what its model cannot do
        error = ApiError(502 if status < 500 else status, Outcome.ENGINE_ERROR.value, body, headers)
        return EngineFailure(engine, f"answered {status}", error)
    error = ApiError(status, Outcome.INVALID.value, body, headers)
    if status == 404 and path and engine.backend.external:
        what = f"answered 404 to {path}; check its address and the model's name"
        return EngineFailure(engine, what, error, Fault.DECLINED)
    return error


@contextlib.contextmanager
def blaming_drops_on(engine: EngineClient) -> Iterator[None]:
    """Turn a broken connection inside the block into a failure of this engine."""
    try:
        yield
    except TooLong:
        raise
    except NoConnection as error:
        raise failure_of(engine, "took no connection", Fault.UNSENT) from error
    except HttpError as error:
        raise failure_of(engine, "dropped the connection", Fault.CRASH) from error
