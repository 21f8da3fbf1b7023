"""`sluice batch`: runs a file of requests as a job, lists jobs, and cancels them."""

import contextlib
import hashlib
import http.client
import itertools
import json
import os
import secrets
import shutil
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from serving.cli.client import (
    KEY_VARIABLE,
    NO_PROXY,
    TIMEOUT,
    AdminError,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
)

Json = dict[str, Any]
Tenant = Annotated[str | None, typer.Option(help="Act as this tenant, where there are no keys.")]

MAX_POLL_INTERVAL = 2.0
LOG_INTERVAL = 30.0  # between two lines of progress, when they do not go to a terminal

_ENDINGS = ("completed", "failed", "expired", "cancelled")
_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_BYTES = 2**20
_PIPE_WIDTH = 500

app = typer.Typer(
    no_args_is_help=True,
    help=f"Run files of requests in idle time, with the key in {KEY_VARIABLE}.",
)


@dataclass(frozen=True)
class _Client:
    """Calls the Files and Batch API as a tenant does."""

    url: str
    tenant: str | None

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        data = None if body is None else json.dumps(body).encode()
        with self._open(method, path, data, {"content-type": "application/json"}) as response:
            return dict(json.load(response))

    def jobs(self) -> Iterator[Json]:
        """Yield the tenant's jobs, the newest first."""
        page: Json = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = self.call("GET", f"batches?limit=100&after={page['last_id']}")
            yield from page["data"]

    def upload(self, file: Path) -> str:
        boundary = secrets.token_hex(16)
        part = f"--{boundary}\r\ncontent-disposition: form-data; name="
        name = quote(os.fsencode(file.name))
        head = f'{part}"purpose"\r\n\r\nbatch\r\n{part}"file"; filename="{name}"\r\n\r\n'.encode()
        tail = f"\r\n--{boundary}--\r\n".encode()
        headers = {
            "content-type": f"multipart/form-data; boundary={boundary}",
            "content-length": str(len(head) + file.stat().st_size + len(tail)),
        }
        with file.open("rb") as contents:
            form = itertools.chain([head], iter(lambda: contents.read(_PIECE_BYTES), b""), [tail])
            with self._open("POST", "files", form, headers) as response:
                return str(json.load(response)["id"])

    def discard(self, file_id: str) -> None:
        """Delete a file from the server, if it is there and no job is reading it."""
        with contextlib.suppress(AdminError):
            self.call("DELETE", f"files/{file_id}")

    def download(self, file_id: str, to: Path) -> None:
        """Write a file whole, or leave what was there."""
        draft = to.with_name(f"{to.name}.part")
        try:
            with draft.open("wb") as out, self._open("GET", f"files/{file_id}/content") as response:
                shutil.copyfileobj(response, out, _PIECE_BYTES)
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
            draft.replace(to)
        finally:
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _open(
        self,
        method: str,
        path: str,
        data: bytes | Iterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):  # http's error would show it
            raise AdminError(f"{KEY_VARIABLE} has a character that no header can carry")
        sent = {"authorization": f"Bearer {key}"} if key else {}
        if self.tenant:
            sent["x-sluice-tenant"] = self.tenant.encode().decode("latin-1")
        try:
            url = f"{self.url.rstrip('/')}/v1/{path}"
            request = urllib.request.Request(url, data, sent | (headers or {}), method=method)
            with NO_PROXY.open(request, timeout=TIMEOUT) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise AdminError(_problem_in(error), transient=error.code in (502, 503, 504)) from None
        except (
            urllib.error.URLError,
            ConnectionError,
            TimeoutError,
            ValueError,
            http.client.HTTPException,
        ) as error:
            problem = f"cannot reach Sluice at {self.url}: {getattr(error, 'reason', error)}"
            raise AdminError(problem, transient=True) from None


def _problem_in(error: urllib.error.HTTPError) -> str:
    text = error.read().decode(errors="replace")
    try:
        message = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"the server answered {error.code}: {text[:200]}"
    return f"{message} Set {KEY_VARIABLE}." if error.code == 401 else message


@app.command()
def run(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="Requests in OpenAI's JSONL form.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Default: FILE.results.jsonl."),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Start a new job, though this file has had one.")
    ] = False,
    tenant: Tenant = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Run a file as a job, and write its results. Run it again to pick the same job up."""
    stem = file.stem if file.suffix.lower() in _SUFFIXES else file.name  # as in `in.aa` and `in.ab`
    output = output or file.with_name(f"{stem}.results.jsonl")
    errors = output.with_name(f"{output.stem.removesuffix('.results')}.errors.jsonl")
    with exit_on_error():
        client = _Client(admin_client(config, url, name).url, tenant)
        try:
            _check_paths(file, output, errors)
            job = _follow(client, _find_or_start(client, file, again))
            _write_results(client, job, output, errors)
        except OSError as error:
            raise AdminError(f"{error.filename or output}: {error.strerror}") from None
        except KeyboardInterrupt:
            _say("\nA job that has begun goes on. Run the same command to pick it up.")
            raise typer.Exit(130) from None
        client.discard(job["input_file_id"])  # an earlier run may have done so
        _raise_unless_all_answered(job, file, errors)


@app.command("list")
def list_jobs(
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 20,
    as_json: AsJson = False,
    tenant: Tenant = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """List your tenant's jobs, the newest first."""
    with exit_on_error():
        client = _Client(admin_client(config, url, name).url, tenant)
        jobs = list(itertools.islice(client.jobs(), limit))
    if as_json:
        print(json.dumps(jobs, indent=2))
        return
    table = Table("Job", "Created", "Model", "Progress", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for job in jobs:
        created = f"{datetime.fromtimestamp(job['created_at']):%Y-%m-%d %H:%M}"
        table.add_row(*map(Text, (job["id"], created, job["model"] or "", _progress(job))))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    console.print(table if jobs else "This tenant has no jobs.")


@app.command()
def cancel(
    job: Annotated[str, typer.Argument(help="The job's id, as `sluice batch list` shows it.")],
    tenant: Tenant = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Cancel a job. The results that it has so far are kept."""
    with exit_on_error():
        client = _Client(admin_client(config, url, name).url, tenant)
        print(_progress(client.call("POST", f"batches/{quote(job, safe='')}/cancel", {})))


def _check_paths(file: Path, output: Path, errors: Path) -> None:
    if not file.is_file():
        raise AdminError(f"{file} is read twice, so it must be a file and not a pipe")
    if file.resolve() in (output.resolve(), errors.resolve()):
        raise AdminError(f"the results would overwrite {file}; choose another --output")
    if not os.access(output.parent, os.W_OK) or (output.exists() and not output.is_file()):
        raise AdminError(f"cannot write the file {output}; choose another --output")


def _find_or_start(client: _Client, file: Path, again: bool) -> Json:
    """Return the latest job of a file with these contents, unless it came to nothing."""
    with file.open("rb") as contents:
        metadata = {"sha256": hashlib.file_digest(contents, "sha256").hexdigest()}
    job = None if again else next((j for j in client.jobs() if j["metadata"] == metadata), None)
    if job and (job["status"] not in _ENDINGS or job["output_file_id"]):
        _say(f"Picking up {job['id']}. To run the file anew, give --again.")
        return job
    _say(f"Uploading {file}.")
    asked = {"endpoint": _endpoint_of(file), "completion_window": "24h", "metadata": metadata}
    file_id = client.upload(file)
    try:
        job = client.call("POST", "batches", asked | {"input_file_id": file_id})
    except AdminError:
        client.discard(file_id)  # which the server refuses if the job was made after all
        raise
    _say(f"Started {job['id']}.")
    return job


def _endpoint_of(file: Path) -> str:
    """Return the first line's `url`. If that line is bad, the server's validation says how."""
    with file.open("rb") as contents:
        encoding = json.detect_encoding(contents.read(4))
    with (
        file.open(encoding=encoding, errors="replace") as lines,
        contextlib.suppress(ValueError, LookupError, TypeError, RecursionError),
    ):
        return str(json.loads(next(filter(str.strip, lines), ""))["url"])
    return "/v1/chat/completions"


def _follow(client: _Client, job: Json) -> Json:
    """Show a job's progress until it ends. It outlasts a restart of the server, and so do we."""
    console = Console(stderr=True)
    interval = 0.02
    logged_at = 0.0
    with console.status("") as status:
        while job["status"] not in _ENDINGS:
            time.sleep(interval := min(interval * 1.5, MAX_POLL_INTERVAL))
            try:
                job = client.call("GET", f"batches/{job['id']}")
                shown = _progress(job)
            except AdminError as error:
                if not error.transient:
                    raise
                shown = f"waiting: {error.problems[0]}"
            status.update(Text(shown))
            if not console.is_terminal and time.monotonic() - logged_at > LOG_INTERVAL:
                _say(shown)
                logged_at = time.monotonic()
    _say(_progress(job))
    return job


def _progress(job: Json) -> str:
    counts = job["request_counts"]
    text = str(job["status"])
    if counts["total"]:
        text += ": {completed:,} of {total:,} answered, {failed:,} failed".format(**counts)
    if job["paused"]:
        return f"{text}; paused: {job['paused']}"
    if job["seconds_left"] is not None:
        return f"{text}; about {timedelta(seconds=round(job['seconds_left']))} left"
    return text


def _write_results(client: _Client, job: Json, output: Path, errors: Path) -> None:
    if not job["request_counts"]["total"]:
        return
    for file_id, path in ((job["output_file_id"], output), (job["error_file_id"], errors)):
        if file_id:
            client.download(file_id, path)
            _say(f"Wrote {path}.")
        elif path.exists():
            _say(f"note: {path} is not from this job, and was left as it is.")


def _raise_unless_all_answered(job: Json, file: Path, errors: Path) -> None:
    problems = [
        f"{file}:{each['line']}: {each['message']}" if each["line"] else each["message"]
        for each in (job["errors"] or {}).get("data", ())
    ]
    if failed := job["request_counts"]["failed"]:
        problems.append(f"{failed:,} of the requests have no answer; {errors} says why")
    if problems or job["status"] != "completed":
        raise AdminError(*problems or [f"the job's status is {job['status']}"])


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
