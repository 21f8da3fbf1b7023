"""Reads and rewrites an unstreamed answer. It needs no state, so a child process can do it."""

from dataclasses import dataclass

import msgspec
from msgspec import Raw

from router.relay.stream import Ending, fields_of, id_in, is_answer, is_utf8, read_as, usage_in
from router.relay.token_count import Usage, estimate_output


@dataclass(frozen=True, slots=True)
class RewrittenAnswer:
    """An unstreamed answer as its client gets it, and what it is billed by."""

    data: bytes
    id: str | None
    usage: Usage
    estimated_output: int  # if `usage` does not give it


@dataclass(frozen=True, slots=True)
class WholeAnswer:
    """An unstreamed answer as it came from its engine."""

    data: bytes
    model: Raw  # the name that the client is to see
    generates: bool

    def parse(self) -> RewrittenAnswer | None:
        """Return None if the answer was aborted, or is no answer at all."""
        fields = fields_of(self.data) if is_utf8(self.data) else None
        if fields is None or not is_answer(fields):
            return None
        if self.generates and read_as(Ending, self.data).aborted:
            return None
        usage = usage_in(fields)
        is_uncounted = self.generates and usage.total_output is None
        if "model" in fields:
            fields["model"] = self.model
        estimate = estimate_output(self.data) if is_uncounted else 0
        return RewrittenAnswer(msgspec.json.encode(fields), id_in(fields), usage, estimate)
