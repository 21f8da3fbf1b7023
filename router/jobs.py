"""What the process that runs batches tells the Router about its jobs."""

from msgspec import Struct

RUNNER_PREFIX = "batches-"  # that process joins the Router as a gateway, whose name begins so


class JobSummary(Struct, rename="camel", frozen=True):
    """How one job stands, for the status, the page and the autoscaler."""

    id: str
    tenant: str
    key: str | None  # the name of the API key that made it
    model: str  # as its lines name it, so perhaps an alias; empty until it is validated
    status: str  # as in OpenAI's API
    total: int  # lines
    completed: int
    failed: int
    created_at: int  # Unix time
    expires_at: int
    seconds_left: float | None = None  # at its recent pace, if it has one
    paused: str | None = None  # why it sends no lines, such as a full disk
    late: bool = False  # whether at its recent pace it would expire unfinished
