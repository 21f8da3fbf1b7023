"""`/v1/files` and `/v1/batches`, for the callers that gateways have identified.

Every look-up is by tenant, so another tenant's id is as unknown as one that was made up.
"""

import asyncio
import contextlib
import email.message
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, BinaryIO, Literal, TypeVar

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Meta, Struct

from router.api.batches import OWNER_HEADER
from router.batches.records import (
    KEEP_SECONDS,
    File,
    Job,
    Output,
    Owner,
    Status,
    new_id,
)
from router.batches.runner import Runner
from router.batches.store import Store, as_store_errors, open_private, sync
from router.clock import Clock
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.body import JSON_ERRORS

# For each tenant.
MAX_UPLOADED_FILES = 10_000
MAX_UNFINISHED_JOBS = 1000
MAX_UPLOADS_AT_ONCE = 64

MAX_UNFINISHED_JOBS_IN_ALL = 10_000  # without keys, a caller can make up any number of tenants
FORM_OVERHEAD = 2**16  # the most bytes in an upload besides its file, and in any other body
PIECE_BYTES = 2**18

Parsed = TypeVar("Parsed")
_KeepSeconds = Annotated[int, Meta(ge=3600, le=KEEP_SECONDS)]
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class _Upload(Struct):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = msgspec.field(
        default="created_at", name="expires_after[anchor]"
    )
    seconds: _KeepSeconds = msgspec.field(default=KEEP_SECONDS, name="expires_after[seconds]")


class _Expiry(Struct):
    seconds: _KeepSeconds
    anchor: Literal["created_at"] = "created_at"


class _NewJob(Struct):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"] = "24h"
    metadata: _Metadata | None = None
    output_expires_after: _Expiry | None = None


class _FilesQuery(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class _JobsQuery(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class Routes:
    """The handlers. Each may raise `ApiError` or `StoreError`."""

    def __init__(self, front: FrontEnd, store: Store, runner: Runner, clock: Clock) -> None:
        self._front = front
        self._store = store
        self._runner = runner
        self._clock = clock
        # By tenant, the bytes so far of each upload in progress.
        self._uploads: dict[str, dict[BinaryIO, int]] = {}

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/files", self._upload),
            web.get("/v1/files", self._list_files),
            web.get("/v1/files/{name}", self._get_file),
            web.get("/v1/files/{name}/content", self._download),
            web.delete("/v1/files/{name}", self._delete_file),
            web.post("/v1/batches", self._create_job),
            web.get("/v1/batches", self._list_jobs),
            web.get("/v1/batches/{name}", self._get_job),
            web.post("/v1/batches/{name}/cancel", self._cancel_job),
        ]

    # Files.

    async def _upload(self, request: web.Request) -> web.Response:
        tenant = _owner(request).tenant
        declared = max((request.content_length or 0) - FORM_OVERHEAD, 0)
        self._check_size(tenant, declared, declared)
        if await self._store.count_uploads(tenant) >= MAX_UPLOADED_FILES:
            message = f"A tenant may keep {MAX_UPLOADED_FILES:,} uploaded files. Delete some."
            raise ApiError.of(429, "too_many_files", message).final()
        file_id = new_id("file-")
        with self._new_contents(tenant, file_id) as contents:
            filename, fields = await self._read_form(request, tenant, contents)
            upload = _parse(fields, _Upload)
            await asyncio.to_thread(sync, contents)
            now = int(self._clock.unix_time)
            times = now, now + upload.seconds
            file = File(file_id, tenant, filename, upload.purpose, contents.tell(), *times)
            await self._store.add_file(file)
        return _json(file.shown())

    @contextlib.contextmanager
    def _new_contents(self, tenant: str, file_id: str) -> Iterator[BinaryIO]:
        """Give the file for an upload in progress, which is removed unless the block succeeds."""
        if len(self._uploads.get(tenant, ())) >= MAX_UPLOADS_AT_ONCE:
            message = f"A tenant may upload {MAX_UPLOADS_AT_ONCE} files at once."
            raise ApiError.of(429, "too_many_uploads", message)
        path = self._store.path(file_id)
        with as_store_errors():
            contents = open_private(path)
        uploads = self._uploads.setdefault(tenant, {})
        uploads[contents] = 0
        try:
            with as_store_errors(), contents:
                yield contents
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        finally:
            del uploads[contents]
            if not uploads:
                del self._uploads[tenant]

    async def _read_form(
        self, request: web.Request, tenant: str, contents: BinaryIO
    ) -> tuple[str, dict[str, str]]:
        """Write a form's file to the disk as it comes, and return its name and the other fields."""
        filename = None
        fields: dict[str, str] = {}
        try:
            if request.content_type != "multipart/form-data":
                raise ValueError("its Content-Type should be multipart/form-data")
            async for part in await request.multipart():
                if not isinstance(part, BodyPartReader):
                    raise ValueError("it has a part that is nested")
                name, given_filename = _names_in(part.headers.get("content-disposition", ""))
                if name in fields or len(fields) > 16:
                    raise ValueError("it has a part that is repeated or one too many")
                if name == "file":
                    filename = given_filename[-255:] or "file"
                    await self._receive(part, tenant, contents)
                fields[name] = "" if name == "file" else await part.text()
        except web.HTTPRequestEntityTooLarge:
            raise ApiError.bad_request("A field of the form is too long.") from None
        except (ValueError, LookupError, RuntimeError, HttpProcessingError, ConnectionError) as e:
            raise ApiError.bad_request(f"The body is not a whole form: {str(e)[:200]}") from None
        if filename is None:
            raise ApiError.bad_request("The form needs a file, named `file`.", param="file")
        return filename, fields

    async def _receive(self, part: BodyPartReader, tenant: str, contents: BinaryIO) -> None:
        sizes = self._uploads[tenant]
        while not part.at_eof():
            piece = await part.read_chunk(PIECE_BYTES)
            self._check_size(tenant, sizes[contents] + len(piece), len(piece))
            sizes[contents] += len(piece)
            await asyncio.to_thread(contents.write, piece)

    def _check_size(self, tenant: str, size: int, more: int) -> None:
        """Raise unless there is room for a file of this size, of which `more` is yet to come."""
        bounds = self._front.config.bounds
        if size > bounds.max_file_bytes:
            raise bounds.error_for("maxFileBytes")
        uploading = sum(self._uploads.get(tenant, {}).values())
        if self._store.used[tenant] + uploading + more > bounds.max_stored_bytes:
            raise bounds.error_for("maxStoredBytes")
        self._store.check_room(more)

    async def _list_files(self, request: web.Request) -> web.Response:
        query = _parse(dict(request.query), _FilesQuery)
        page = query.after, query.limit + 1, query.order == "asc"
        tenant = _owner(request).tenant
        files = await self._store.files(tenant, query.purpose, *page, self._clock.unix_time)
        return _page([file.shown() for file in files], query.limit)

    async def _get_file(self, request: web.Request) -> web.Response:
        return _json((await self._file(request, request.match_info["name"])).shown())

    async def _download(self, request: web.Request) -> web.FileResponse:
        file = await self._file(request, request.match_info["name"])
        headers = {"content-type": "application/octet-stream", "x-content-type-options": "nosniff"}
        return web.FileResponse(self._store.path(file.id), PIECE_BYTES, headers=headers)

    async def _delete_file(self, request: web.Request) -> web.Response:
        file = await self._file(request, request.match_info["name"])
        if not await self._store.delete_file(file.id):
            message = "The file is the input of a batch that has not ended. Cancel that, or wait."
            raise ApiError.of(409, "file_in_use", message)
        return _json({"id": file.id, "object": "file", "deleted": True})

    async def _file(self, request: web.Request, file_id: str) -> File:
        file = await self._store.file(_owner(request).tenant, file_id, self._clock.unix_time)
        if not file:
            raise _not_found("file", file_id)
        return file

    # Jobs.

    async def _create_job(self, request: web.Request) -> web.Response:
        owner = _owner(request)
        try:
            asked = _parse(msgspec.json.decode(await request.read()), _NewJob)
        except (*JSON_ERRORS, web.HTTPRequestEntityTooLarge, ConnectionError) as error:
            raise ApiError.bad_request(f"The body is not a valid request: {error}") from None
        file = await self._file(request, asked.input_file_id)
        if file.purpose != "batch":
            raise ApiError.bad_request("The file's purpose should be `batch`.", "input_file_id")
        runs = self._runner.runs.values()
        own = [run for run in runs if run.job.owner.tenant == owner.tenant]
        if len(own) >= MAX_UNFINISHED_JOBS or len(runs) >= MAX_UNFINISHED_JOBS_IN_ALL:
            message = (
                f"At most {MAX_UNFINISHED_JOBS:,} of a tenant's batches may be unfinished, and "
                f"{MAX_UNFINISHED_JOBS_IN_ALL:,} in all."
            )
            raise ApiError.of(429, "too_many_batches", message).final()
        self._store.check_room()
        job = Job(
            new_id("batch_"),
            owner,
            asked.endpoint,
            file.id,
            asked.metadata,
            created_at=int(self._clock.unix_time),
            keep_output=(asked.output_expires_after or _Expiry(KEEP_SECONDS)).seconds,
            answers=Output(new_id("file-")),
            errors=Output(new_id("file-")),
        )
        if not await self._store.add_job(job):
            raise _not_found("file", file.id)
        self._runner.add(job)
        return _json(self._shown(job))

    async def _list_jobs(self, request: web.Request) -> web.Response:
        query = _parse(dict(request.query), _JobsQuery)
        jobs = await self._store.jobs(_owner(request).tenant, query.after, query.limit + 1)
        return _page([self._shown(job) for job in jobs], query.limit)

    async def _get_job(self, request: web.Request) -> web.Response:
        return _json(self._shown(await self._job(request)))

    async def _cancel_job(self, request: web.Request) -> web.Response:
        if run := self._runner.runs.get((await self._job(request)).id):
            await run.cancel()
        job = run.job if run else await self._job(request)
        if job.status not in (Status.CANCELLING, Status.CANCELLED):
            message = f"The batch cannot be cancelled, as its status is `{job.status}`."
            raise ApiError.of(409, "batch_ended", message)
        return _json(self._shown(job))

    async def _job(self, request: web.Request) -> Job:
        job = await self._store.job(_owner(request).tenant, request.match_info["name"])
        if not job:
            raise _not_found("batch", request.match_info["name"])
        return job

    def _shown(self, job: Job) -> dict[str, Any]:
        run = self._runner.runs.get(job.id) if job.ended_at is None else None
        return job.shown() | {
            "paused": run and run.paused,
            "seconds_left": run and run.seconds_left,
        }


def _owner(request: web.Request) -> Owner:
    return Owner(*msgspec.json.decode(request.headers[OWNER_HEADER]))


def _names_in(disposition: str) -> tuple[str, str]:
    """Return a part's field name and file name. aiohttp finds neither if one has two semicolons."""
    head = email.message.Message()
    head["content-disposition"] = disposition.encode(errors="replace").decode()
    return str(head.get_param("name", "", "content-disposition")), head.get_filename("")


def _parse(fields: object, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ApiError.bad_request(f"{str(error)[:300]}.") from None


def _not_found(kind: str, name: str) -> ApiError:
    return ApiError.of(404, f"{kind}_not_found", f"There is no {kind} {name[:100]!r}.")


def _page(shown: Sequence[dict[str, Any]], limit: int) -> web.Response:
    data = shown[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return _json({"object": "list", "data": data, "has_more": len(shown) > limit, **ends})


def _json(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")
