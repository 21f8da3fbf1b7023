"""The one place where an answer is read: counts its tokens, restores the model's name, and hides
the usage and ids that the client did not ask for. All else goes out as the bytes that came in.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from router.relay.body import Body, Fields, Size
from router.relay.seam import Seam
from router.relay.transcript import Transcript

END = b"data: [DONE]\n\n"
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Usage(Struct):
    prompt_tokens: Size | None = None
    completion_tokens: Size | None = None


class _Choice(Struct):
    index: int = 0
    finish_reason: str | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_read_event = msgspec.json.Decoder(_Event).decode
_read_fields = msgspec.json.Decoder(Fields).decode


def _read(payload: bytes) -> tuple[Fields, _Event]:
    """Any JSON object is passed on, though nothing is counted from one of an odd shape."""
    fields = _read_fields(payload)
    try:
        return fields, _read_event(payload)
    except UNREADABLE:
        return fields, _Event()


def frame(payload: bytes) -> bytes:
    return b"data: " + payload.replace(b"\n", b"\ndata: ") + b"\n\n"


def payload_of(event: bytes) -> bytes | None:
    """The data of one server-sent event. A comment has none."""
    data = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(data) if data else None


class Rewriter:
    """Once it has `started`, it serves every later attempt at the same answer."""

    def __init__(self, body: Body, resumable: bool = False) -> None:
        self.transcript = Transcript(body) if resumable else None
        self.input_tokens = body.prompt.tokens
        self.output_tokens = 0
        self.started = False
        self.error: bytes | None = None  # the engine's own error event
        self.error_status = 502
        self._model = Raw(msgspec.json.encode(body.model))
        self._one_prompt = body.prompt.count == 1
        self._sequences = body.sequences
        self._wants_total = body.asks_for("include_usage")
        self._wants_each = self._wants_total and body.asks_for("continuous_usage_stats")
        self._owed_total: Fields | None = None
        self._output_by_choice: dict[int, int] = {}
        self._finished: set[int] = set()
        self._done = False
        self._partial = b""
        self._seam: Seam | None = None

    @property
    def ended(self) -> bool:
        return self._done or self.error is not None

    @property
    def complete(self) -> bool:
        """Some engines send no `[DONE]`; a finish reason for every choice says the same."""
        return self._done or len(self._finished) >= self._sequences

    @property
    def can_continue(self) -> bool:
        """Whether another attempt could give the rest of this answer, or all of it."""
        if not self.started:
            return True
        return self.transcript is not None and self.transcript.can_continue and not self.complete

    def next_attempt(self, seam: Seam | None) -> None:
        self._seam, self._partial, self.error = seam, b"", None

    def whole(self, answer: bytes) -> bytes | None:
        """None if it is not a JSON object."""
        try:
            fields, parsed = _read(answer)
        except UNREADABLE:
            return None
        self.started = True
        self._take_totals(parsed.usage or _Usage())
        return self._encode(fields)

    def feed(self, data: bytes) -> bytes:
        """Only whole events go out, so that an error event can follow. `END` is not among them."""
        *events, self._partial = (self._partial + data).replace(b"\r\n", b"\n").split(b"\n\n")
        return b"".join([self._rewrite(event) for event in events if not self.ended])

    def missing_total(self) -> bytes:
        """For an engine that gave its totals on the last choice, where they were hidden."""
        if not self._owed_total:
            return b""
        return frame(self._encode(self._owed_total | {"choices": Raw(b"[]")}))

    def _rewrite(self, event: bytes) -> bytes:
        payload = payload_of(event)
        if not payload:
            return event + b"\n\n" if self.started else b""
        if payload == b"[DONE]":
            self.started = self._done = True
            return b""
        try:
            fields, parsed = _read(self._seam.mend(payload) if self._seam else payload)
        except UNREADABLE:
            self.started = True
            if self.transcript:
                self.transcript.spoil()
            return event + b"\n\n"
        if parsed.error:
            self.error, self.error_status = payload, _status_of(parsed.error)
            return b""
        self.started = True
        return self._rewrite_chunk(fields, parsed)

    def _rewrite_chunk(self, fields: Fields, chunk: _Event) -> bytes:
        if chunk.usage and not chunk.choices:
            self._take_totals(chunk.usage)
            self._owed_total = None
            return frame(self._encode(fields)) if self._wants_total else b""
        if self.transcript:
            self.transcript.record(fields)
        for choice in chunk.choices or ():
            self._count(choice, chunk.usage)
        if chunk.usage and not self._wants_each:
            self._owed_total = dict(fields) if self._wants_total else None
            del fields["usage"]
        return frame(self._encode(fields))

    def _count(self, choice: _Choice, usage: _Usage | None) -> None:
        """vLLM's running usage is for each choice. With none, an event counts as one token."""
        before = self._output_by_choice.get(choice.index, 0)
        usage = usage or _Usage()
        after = before + 1 if usage.completion_tokens is None else usage.completion_tokens
        self._output_by_choice[choice.index] = after
        self.output_tokens += after - before
        if self._one_prompt and usage.prompt_tokens:
            self.input_tokens = usage.prompt_tokens
        if choice.finish_reason:
            self._finished.add(choice.index)

    def _take_totals(self, usage: _Usage) -> None:
        self.input_tokens = usage.prompt_tokens or self.input_tokens
        if usage.completion_tokens is not None:
            self.output_tokens = usage.completion_tokens

    def _encode(self, fields: Fields) -> bytes:
        if "model" in fields:
            fields["model"] = self._model
        return msgspec.json.encode(fields)


def _status_of(error: object) -> int:
    """vLLM puts the status it would have sent in `code`."""
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 502
