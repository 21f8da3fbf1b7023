"""Bounds the memory of the bodies that are still arriving or waiting to be parsed.

The budget follows from `maxBodyBytes`, and counts only bytes that have come:

- The tenants that are uploading share one body's worth equally. Past its share, a tenant's uploads
  go on one at a time, and the rest wait unread.
- If all uploads together pass four bodies' worth, the tenant that holds the most loses its newest.

So no upload ever waits for another tenant's.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from router.errors import ApiError

BODIES_IN_ALL = 4
LEAST_BODY_BYTES = 64 * 2**20  # a lower `maxBodyBytes` does not shrink the budget


@dataclass(eq=False, slots=True)
class _TenantUploads:
    """One tenant's uploads in progress, the oldest first."""

    uploads: dict["Upload", None] = field(default_factory=dict)
    size: int = 0
    past_share: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(eq=False, slots=True)
class Upload:
    """One body in progress."""

    tenant: str
    body_bytes: float  # one body's worth, when it began
    scope: asyncio.Timeout  # by which it is ended
    size: int = 0
    past_share: bool = False  # whether it is the one that goes on past its tenant's share


class UploadBudget:
    """The uploads in progress in one front end."""

    def __init__(self, least_body_bytes: int = LEAST_BODY_BYTES) -> None:
        self.size = 0  # of them all
        self._least_body_bytes = least_body_bytes
        self._tenants: dict[str, _TenantUploads] = {}

    @contextlib.asynccontextmanager
    async def open(self, tenant: str, max_body_bytes: float) -> AsyncIterator[Upload]:
        """Count an upload for as long as the block runs. Raise a 429 out of it if it must go."""
        try:
            async with asyncio.timeout(None) as scope:
                upload = Upload(tenant, max(max_body_bytes, self._least_body_bytes), scope)
                self._tenants.setdefault(tenant, _TenantUploads()).uploads[upload] = None
                try:
                    yield upload
                finally:
                    self._forget(upload)
        except TimeoutError:
            raise _too_many_uploads() from None

    def count(self, upload: Upload, size: int) -> None:
        """Count bytes that have come, and make room for them."""
        own = self._holder(upload)
        if not own:
            raise _too_many_uploads()
        upload.size += size
        own.size += size
        self.size += size
        while self.size > BODIES_IN_ALL * upload.body_bytes:
            largest = max(self._tenants.values(), key=lambda tenant: tenant.size)
            newest = next(each for each in reversed(largest.uploads) if each.size)
            self._forget(newest)
            if newest is upload:
                raise _too_many_uploads()
            newest.scope.reschedule(0)

    async def wait_for_room(self, upload: Upload) -> None:
        """Return when an upload may be read further."""
        own = self._holder(upload)
        if own and not upload.past_share and own.size > upload.body_bytes / len(self._tenants):
            await own.past_share.acquire()
            upload.past_share = True
            if not self._holder(upload):  # it was ended just as its wait was
                own.past_share.release()

    def _holder(self, upload: Upload) -> _TenantUploads | None:
        own = self._tenants.get(upload.tenant)
        return own if own and upload in own.uploads else None

    def _forget(self, upload: Upload) -> None:
        if own := self._holder(upload):
            del own.uploads[upload]
            own.size -= upload.size
            self.size -= upload.size
            if upload.past_share:
                own.past_share.release()
            if not own.uploads:
                del self._tenants[upload.tenant]


def _too_many_uploads() -> ApiError:
    message = "Too many bytes are being uploaded at once, and this tenant has the most of them."
    error = ApiError.of(429, "too_many_uploads", message)
    error.headers["retry-after"] = "1"
    return error
