"""What goes wrong at an engine, as the client's error, and whether the engine is to blame."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from router.engines.client import EngineClient
from router.engines.http import HttpError, TooLong
from router.errors import ApiError
from router.flow.messages import Outcome

_KEY_REFUSED = {401, 403, 407}


@dataclass(eq=False)
class EngineFailure(Exception):
    """The engine's fault, not the request's, as far as can be told."""

    engine: EngineClient
    error: ApiError
    unreachable: bool = False


def answered(
    engine: EngineClient,
    status: int,
    body: bytes,
    ours: dict[str, str],
    theirs: dict[str, str] | None = None,
) -> Exception:
    """The engine's own error, with our headers and those of its own that are passed on."""
    if status in _KEY_REFUSED:  # ours, not the client's, and its words may quote the key
        return broken(engine, f"refused the router's key with {status}; check its apiKey")
    headers = ours | {"content-type": "application/json"} | (theirs or {})
    if 400 <= status < 500:
        return ApiError(status, Outcome.INVALID.value, body, headers)
    status = status if status >= 500 else 502
    return EngineFailure(engine, ApiError(status, Outcome.ENGINE_ERROR.value, body, headers))


def broken(engine: EngineClient, what: str, unreachable: bool = False) -> EngineFailure:
    message = f"The engine {engine.backend.endpoint.name} {what}."
    return EngineFailure(engine, ApiError.of(502, Outcome.ENGINE_ERROR.value, message), unreachable)


@contextlib.contextmanager
def dropped_by(engine: EngineClient) -> Iterator[None]:
    try:
        yield
    except TooLong:
        raise
    except HttpError as error:
        what = f"dropped the connection ({type(error).__name__})"
        raise broken(engine, what, unreachable=True) from error
