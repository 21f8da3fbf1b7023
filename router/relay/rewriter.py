"""The one place where an answer is read: counts its tokens, restores the model's name, and hides
the usage and ids that the client did not ask for. All else goes out as it came in.
"""

import msgspec
from msgspec import UNSET, Raw

from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.resume import Seam, Transcript
from router.relay.stream import (
    Choice,
    Chunk,
    Ending,
    Named,
    Scanner,
    TotalsChunk,
    any_aborted,
    error_in,
    fields_of,
    frame,
    is_text,
    is_well_formed,
    payload_of,
    read_as,
    read_token,
)
from router.relay.token_count import TokenCount, Usage, estimate_output
from router.request.body import CHUNKED, UNREADABLE, Body, Fields

END = b"data: [DONE]\n\n"

# vLLM sends these before its prefill, so they are no sign that it will answer.
_PREAMBLE = ("response.created", "response.in_progress", "ping")
_CLOSING = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_SNAPSHOTS = ("message", "response")  # the answer so far, with its model and usage
_ENDINGS = ("message_delta", "response.completed")
_ABORTED = ApiError.of(502, Outcome.ENGINE_ERROR.value, "The engine aborted the answer.").body
_GARBLED = ApiError.of(502, Outcome.ENGINE_ERROR.value, "The engine's stream is garbled.").body
_LF, _CR = b"\n\r"  # as numbers, which are quicker to search for

_encode = msgspec.json.Encoder().encode


class Rewriter(TokenCount):
    """Once it has `started`, it serves every later attempt at the same answer."""

    def __init__(self, body: Body, resumable: bool = False) -> None:
        super().__init__(body)
        self.transcript = Transcript(body) if resumable else None
        self.started = False
        self.ended = False  # this attempt has nothing more to give
        self.closing = END  # the last event, which `feed` holds back
        self.error: bytes | None = None  # the engine's own error event
        self.error_status = 502
        self._model = Raw(_encode(body.model))
        self._chunked = body.route in CHUNKED
        self._one_prompt = body.prompt.count == 1
        self._sequences = body.sequences
        self._wants_total = body.asks_for("include_usage")
        self._wants_each = self._wants_total and body.asks_for("continuous_usage_stats")
        self._plain = self._chunked and self._sequences == 1 and not self._wants_each
        self._steady = False  # whether the next event may be one for `_token`
        self._owed_total: Fields | None = None
        self._output_by_choice: dict[int, int] = {}
        self._finished: dict[int, None] = {}
        self._scanner = Scanner()
        self._preamble = b""
        self._seam: Seam | None = None

    @property
    def complete(self) -> bool:
        """Some engines send no `[DONE]`; a finish reason for every choice says the same."""
        return (self.ended and not self.error) or len(self._finished) >= self._sequences

    @property
    def can_continue(self) -> bool:
        """Whether another attempt could give the rest of this answer, or all of it."""
        if not self.started:
            return True
        return self.transcript is not None and self.transcript.can_continue and not self.complete

    def next_attempt(self, seam: Seam | None) -> None:
        self._seam, self._scanner, self._preamble = seam, Scanner(), b""
        self.error, self.ended, self._steady = None, False, False
        self._redo()

    def interrupted(self) -> None:
        """By a failure or a pause. If the client has had nothing yet, it owes nothing."""
        if not self.started:
            self.forgive()

    def whole(self, answer: bytes) -> bytes | None:
        """None if it is not a JSON object, or was aborted."""
        if not is_text(answer) or (fields := fields_of(answer)) is None:
            return None
        if self._writes and read_as(Ending, answer).aborted:
            return None
        self._start()
        if "usage" in fields and self._billed:
            self._take_totals(
                read_as(TotalsChunk, _encode({"usage": fields["usage"]})).usage or Usage()
            )
        if self._output_guessed:
            self.output_tokens = estimate_output(answer)
        return self._renamed(fields)

    def feed(self, data: bytes) -> bytes:
        """Only whole events go out, so that an error event can follow. `closing` is not one."""
        if not self._scanner.partial and (token := self._token(data)):
            return token
        events = self._scanner.events(data)
        return b"".join([self._token(event + b"\n\n") or self._rewrite(event) for event in events])

    def missing_total(self) -> bytes:
        """For an engine that gave its totals on the last choice, where they were hidden."""
        if not self._owed_total:
            return b""
        return frame(self._renamed(self._owed_total | {"choices": Raw(b"[]")}))

    def _token(self, event: bytes) -> bytes | None:
        """Does what `_rewrite` would in a quarter of the time, or nothing."""
        if not self._steady or event[:6] != b"data: " or event[-2:] != b"\n\n":
            return None
        if event.find(_LF) != len(event) - 2 or _CR in event or not is_text(event):
            return None  # it is several lines, or garbled
        try:
            token = read_token(self._seam.mend(event[6:]) if self._seam else event[6:])
        except UNREADABLE:
            return None
        if not (usage := token.usage) or usage.prompt_tokens != self.input_tokens:
            return None
        if self.transcript:
            self.transcript.record_token(token.choices[0], usage)
        self.output_tokens = self._output_by_choice[0] = usage.completion_tokens
        token.model, token.usage, self._owed_total = self._model, UNSET, None
        return b"data: %b\n\n" % _encode(token)

    def _rewrite(self, event: bytes) -> bytes:
        if self.ended:
            return b""
        if self.transcript:
            event = self.transcript.take_prompt(event)
        rewritten = self._rewrite_any(event) if is_well_formed(event) else self._fail(_GARBLED)
        self._steady = self._plain and self.started and not (self.ended or self.estimated)
        return rewritten

    def _rewrite_any(self, event: bytes) -> bytes:
        payload = payload_of(event)
        if not payload:
            return event + b"\n\n" if self.started else b""
        if payload == b"[DONE]" and self._chunked:  # the other APIs end with an event of their own
            self._start()
            self.ended = True
            return b""
        payload = self._seam.mend(payload) if self._seam else payload
        if (fields := fields_of(payload)) is None:
            return self._fail(_GARBLED)
        if error := error_in(fields):
            return self._fail(payload, error)
        if not self._chunked:
            return self._rewrite_named(event, payload)
        if not (chunk := read_as(Chunk, payload)).choices:  # odd usage must not hide an abort
            chunk.choices = read_as(Ending, payload).choices
        if any_aborted(chunk.choices):
            return self._fail(_ABORTED)
        self._start()
        return self._rewrite_chunk(fields, chunk)

    def _rewrite_chunk(self, fields: Fields, chunk: Chunk) -> bytes:
        if chunk.usage and not chunk.choices:
            self._take_totals(chunk.usage)
            self._owed_total = None
            return frame(self._renamed(fields)) if self._wants_total else b""
        if self.transcript:
            self.transcript.record(fields, chunk.usage)
        for choice in chunk.choices or ():
            self._count(choice, chunk.usage or Usage())
        if chunk.usage and not self._wants_each:
            self._owed_total = dict(fields) if self._wants_total else None
            del fields["usage"]
        return frame(self._renamed(fields))

    def _count(self, choice: Choice, usage: Usage) -> None:
        """vLLM's running usage is for each choice. With none, an event counts as one token."""
        before = self._output_by_choice.get(choice.index, 0)
        after = before + 1 if usage.completion_tokens is None else usage.completion_tokens
        self._output_by_choice[choice.index] = after
        self.output_tokens = max(self.output_tokens + after - before, 0)
        self._output_guessed = usage.completion_tokens is None
        if self._one_prompt:
            self._take_input(usage)
        if choice.finish_reason and 0 <= choice.index < self._sequences:
            self._finished[choice.index] = None

    def _rewrite_named(self, event: bytes, payload: bytes) -> bytes:
        """These APIs count only at the end, so until then each delta counts as one token."""
        named = read_as(Named, payload)
        if named.type == "error":
            return self._fail(payload)
        if named.type in _ENDINGS and read_as(Ending, payload).aborted:
            return self._fail(_ABORTED)
        if named.type not in _PREAMBLE:
            self._start()
        if usage := read_as(TotalsChunk, payload).usage:
            self._take_totals(usage)
        elif named.type.endswith("delta"):
            self.output_tokens, self._output_guessed = self.output_tokens + 1, True
        else:
            event = self._with_snapshot_read(event, payload)
        self._preamble += event + b"\n\n"
        if not self.started:
            return b""
        events, self._preamble = self._preamble, b""
        if named.type not in _CLOSING:
            return events
        self.closing, self.ended = events, True
        return b""

    def _with_snapshot_read(self, event: bytes, payload: bytes) -> bytes:
        fields = fields_of(payload) or {}
        for name in _SNAPSHOTS:
            if name in fields and (snapshot := fields_of(fields[name])):
                self._take_totals(read_as(TotalsChunk, fields[name]).usage or Usage())
                fields[name] = Raw(self._renamed(snapshot))
                others = [line for line in event.split(b"\n") if not line.startswith(b"data:")]
                return b"\n".join([*others, frame(_encode(fields))[:-2]])
        return event

    def _start(self) -> None:
        if not self.started:
            self.started = True
            self.guess(0)

    def _fail(self, payload: bytes, error: object = None) -> bytes:
        """vLLM puts the status it would have sent in `code`."""
        code = error.get("code") if isinstance(error, dict) else None
        self.error_status = code if isinstance(code, int) and 400 <= code < 600 else 502
        self.error, self.ended = payload, True
        return b""

    def _renamed(self, fields: Fields) -> bytes:
        if "model" in fields:
            fields["model"] = self._model
        return _encode(fields)
