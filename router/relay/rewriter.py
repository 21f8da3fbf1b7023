"""The one place where an answer is read: counts its tokens, restores the model's name, and hides
the usage that the client did not ask for. Everything else goes out as the bytes that came in.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from router.relay.body import Body

DONE = b"[DONE]"


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Choice(Struct):
    index: int = 0
    finish_reason: str | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_read_event = msgspec.json.Decoder(_Event).decode
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def frame(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"


def payload_of(event: bytes) -> bytes | None:
    """The data of one server-sent event. A comment has none."""
    data = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(data) if data else None


class Rewriter:
    def __init__(self, body: Body) -> None:
        self.input_tokens = body.input_tokens
        self.output_tokens = 0
        self.started = False
        self.error: bytes | None = None  # the engine's own error event, which ends the stream
        self._model = Raw(msgspec.json.encode(body.model))
        self._one_prompt = body.prompts == 1
        self._wants_total = bool(body.stream_options.get("include_usage"))
        self._wants_each = self._wants_total and body.stream_options.get("continuous_usage_stats")
        self._owed_total: dict[str, Raw] | None = None
        self._output_by_choice: dict[int, int] = {}
        self._unfinished: set[int] = set()
        self._done = False
        self._partial = b""

    @property
    def complete(self) -> bool:
        """Some engines send no `[DONE]`; a finish reason for every choice says the same."""
        return self._done or (bool(self._output_by_choice) and not self._unfinished)

    def whole(self, answer: bytes) -> bytes:
        try:
            fields, usage = _read_fields(answer), _read_event(answer).usage
        except msgspec.DecodeError:
            return answer
        self._take_totals(usage or _Usage())
        return self._encode(fields)

    def feed(self, data: bytes) -> bytes:
        """Only whole events go out, so that an error event can follow at any point."""
        *events, self._partial = (self._partial + data).replace(b"\r\n", b"\n").split(b"\n\n")
        return b"".join([self._rewrite(event) for event in events if not self.error])

    def _rewrite(self, event: bytes) -> bytes:
        payload = payload_of(event)
        if payload is None:
            return event + b"\n\n" if self.started else b""
        if payload == DONE:
            self.started = self._done = True
            return self._missing_total() + frame(DONE)
        try:
            fields, parsed = _read_fields(payload), _read_event(payload)
        except msgspec.DecodeError:
            self.started = True
            return event + b"\n\n"
        if parsed.error:
            self.error = payload
            return b""
        self.started = True
        return self._rewrite_chunk(fields, parsed)

    def _rewrite_chunk(self, fields: dict[str, Raw], chunk: _Event) -> bytes:
        if chunk.usage and not chunk.choices:
            self._take_totals(chunk.usage)
            self._owed_total = None
            return frame(self._encode(fields)) if self._wants_total else b""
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
            self._unfinished.discard(choice.index)
        else:
            self._unfinished.add(choice.index)

    def _take_totals(self, usage: _Usage) -> None:
        self.input_tokens = usage.prompt_tokens or self.input_tokens
        if usage.completion_tokens is not None:
            self.output_tokens = usage.completion_tokens

    def _missing_total(self) -> bytes:
        """For an engine that gave its totals on the last choice, where they were hidden."""
        if not self._owed_total:
            return b""
        return frame(self._encode(self._owed_total | {"choices": Raw(b"[]")}))

    def _encode(self, fields: dict[str, Raw]) -> bytes:
        if "model" in fields:
            fields["model"] = self._model
        return msgspec.json.encode(fields)
