"""The ids of stored responses, in the Responses API.

An engine stores a response under the id that the router gives it. The id says whose the response
is and which engine has it, so the router keeps nothing. The id needs no secret: one that is altered
to name another tenant is one that no engine has.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass
from typing import Self

import msgspec

from router.errors import ApiError

_ID = re.compile(r"resp_([0-9a-f]{24})([0-9a-f]{8})([0-9a-f]{8})([0-9a-f]{24})")


@dataclass(frozen=True, slots=True)
class ResponseId:
    """A response's id: a random nonce, and hashes of that with its endpoint, model and tenant."""

    nonce: str
    endpoint: str
    model: str
    owner: str

    @classmethod
    def new(cls, tenant: str, endpoint: str, model: str) -> Self:
        nonce = secrets.token_hex(12)
        tags = _tag(nonce, endpoint, 8), _tag(nonce, model, 8), _tag(nonce, tenant, 24)
        return cls(nonce, *tags)

    @classmethod
    def owned(cls, text: str, tenant: str) -> Self:
        """Parse an id that belongs to this tenant, or raise a 404.

        Another tenant's id gets the same error as one that never existed.
        """
        match = _ID.fullmatch(text)
        if not match or match[4] != _tag(match[1], tenant, 24):
            raise not_found(text)
        return cls(*match.groups())

    def is_on(self, endpoint: str) -> bool:
        """Return whether the response is stored on this endpoint."""
        return self.endpoint == _tag(self.nonce, endpoint, 8)

    def is_of(self, model: str) -> bool:
        """Return whether the response was asked for under this model name."""
        return self.model == _tag(self.nonce, model, 8)

    def __str__(self) -> str:
        return f"resp_{self.nonce}{self.endpoint}{self.model}{self.owner}"


def not_found(response: str) -> ApiError:
    """Return the 404 for the id of a response that is not stored."""
    return ApiError.of(404, "response_not_found", f"There is no stored response {response[:80]!r}.")


def _tag(nonce: str, name: str, digits: int) -> str:
    """Return a short hash of a name, which differs from one id to the next."""
    return hashlib.sha256(msgspec.json.encode((nonce, name))).hexdigest()[:digits]
