"""A file and a job as they are stored, and as OpenAI's API shows them. Times are Unix seconds."""

import enum
import secrets
import time
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from router.jobs import JobSummary

WINDOW = "24h"
WINDOW_SECONDS = 86_400
KEEP_SECONDS = 30 * 86_400  # a file unless it asks for less, and a job once it has ended


def new_id(prefix: str) -> str:
    """Return an id that sorts by age, so that a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


class Owner(Struct, frozen=True):
    """The caller that a gateway has identified. A job's lines are sent as its owner's requests."""

    tenant: str
    key: str | None = None
    key_hash: str = ""


class File(Struct, frozen=True):
    """An uploaded file, or one of a job's results."""

    id: str
    tenant: str
    filename: str
    purpose: str
    size: int
    created_at: int
    expires_at: int

    def shown(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.size,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "processed",
        }


class Status(enum.StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


ENDINGS = frozenset({Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED})


class Problem(Struct, frozen=True):
    """What is wrong with a job, or with one of its lines."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Stop(Struct, frozen=True):
    """Why a job ends early. Each line that has no result yet gets `problem` for one."""

    ending: Status
    problem: Problem


class Plan(Struct, frozen=True):
    """What validation has found out about a job's input."""

    problems: list[Problem] = []
    lines: int = 0
    model: str = ""  # empty if the lines name none
    encoding: str = "utf-8"


class Output(Struct, frozen=True):
    """How much of a result file counts. Any more in it was written just before a crash."""

    file_id: str
    lines: int = 0
    size: int = 0


class Usage(Struct, frozen=True):
    """The tokens that a job has been billed."""

    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0

    def __add__(self, other: Self) -> "Usage":
        return Usage(
            self.input + other.input,
            self.cached + other.cached,
            self.output + other.output,
            self.reasoning + other.reasoning,
        )


class Job(Struct, frozen=True):
    """A batch, with all that is needed to go on with it after a restart."""

    id: str
    owner: Owner
    endpoint: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    keep_output: int  # for how many seconds
    answers: Output
    errors: Output
    status: Status = Status.VALIDATING
    reached: dict[Status, int] = {}  # when it got each later status
    plan: Plan = Plan()
    stop: Stop | None = None
    usage: Usage = Usage()
    # Each of the plan's first `taken` lines has its result, but for those at these places.
    taken: int = 0
    unfinished: list[int] = []

    @property
    def expires_at(self) -> int:
        return self.created_at + WINDOW_SECONDS

    @property
    def ended_at(self) -> int | None:
        return self.reached[self.status] if self.status in ENDINGS else None

    @property
    def lines_left(self) -> int:
        return self.plan.lines - self.answers.lines - self.errors.lines

    @property
    def summary(self) -> JobSummary:
        return JobSummary(
            *(self.id, self.owner.tenant, self.owner.key, self.plan.model, self.status.value),
            *(self.plan.lines, self.answers.lines, self.errors.lines),
            *(self.created_at, self.expires_at),
        )

    def moved_to(self, status: Status, now: float) -> Self:
        return replace(self, status=status, reached=self.reached | {status: int(now)})

    def shown(self) -> dict[str, Any]:
        problems = self.plan.problems
        if self.stop and self.stop.ending is Status.FAILED:
            problems = [self.stop.problem]
        ended = self.status in ENDINGS
        usage = self.usage
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.plan.model or None,
            "input_file_id": self.input_file_id,
            "completion_window": WINDOW,
            "status": self.status,
            "errors": {"object": "list", "data": problems} if problems else None,
            "output_file_id": self.answers.file_id if ended and self.answers.lines else None,
            "error_file_id": self.errors.file_id if ended and self.errors.lines else None,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            **{f"{s}_at": self.reached.get(s) for s in Status if s is not Status.VALIDATING},
            "request_counts": {
                "total": self.plan.lines,
                "completed": self.answers.lines,
                "failed": self.errors.lines,
            },
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.cached},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.input + usage.output,
            },
            "metadata": self.metadata,
        }
