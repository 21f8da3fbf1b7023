"""Rewrites an engine's answer for the client, and counts its tokens on the way.

This is the one place where an answer is read. The model's name is put back as the client sent it,
and the usage and token ids that only the router asked for are removed. All else goes out as it
came in.

There are two kinds of stream. A chat or a completion is a series of chunks, and then `[DONE]`. The
Responses API and Anthropic's send named events, the last of which closes the stream.
"""

import msgspec
from msgspec import Raw

from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.resume import Splicer, Transcript, read_ids_or_null
from router.relay.stream import (
    Choice,
    Chunk,
    Ending,
    EventSplitter,
    NamedEvent,
    WithUsage,
    any_aborted,
    error_in,
    fields_of,
    frame_event,
    has_content,
    id_in,
    is_answer,
    is_utf8,
    is_well_formed,
    payload_of,
    read_as,
    usage_in,
)
from router.relay.token_chunk import END, NO_HEAD, head_of
from router.relay.token_count import TokenCount, Usage, estimate_output
from router.relay.whole import RewrittenAnswer, WholeAnswer
from router.request.body import CHUNKED_ROUTES, JSON_ERRORS, Body, Fields

DONE_EVENT = b"data: [DONE]\n\n"

# vLLM sends these named events before its prefill, so they are no sign that it will answer.
_PREAMBLE_TYPES = ("response.created", "response.in_progress", "ping", "")
_CLOSING_TYPES = ("message_stop", "response.completed", "response.incomplete")
_TYPES_THAT_SHOW_ABORTS = ("message_delta", "response.completed")
_SNAPSHOT_FIELDS = ("message", "response")  # each holds the answer so far, with its model and usage

_ABORTED = ApiError.of(502, Outcome.ENGINE_ERROR.value, "The engine aborted the answer.").body
_GARBLED = ApiError.of(502, Outcome.ENGINE_ERROR.value, "The engine's stream is garbled.").body
_EMPTY = ApiError.of(502, Outcome.ENGINE_ERROR.value, "The engine's stream had no answer.").body
_QUOTE = ord('"')

_encode = msgspec.json.Encoder().encode


class Rewriter(TokenCount):
    """Rewrites the answer to one request, over all its attempts, and keeps its token count.

    A stream is given to `feed` as it comes, and an unstreamed answer to `rewrite_whole`.
    """

    def __init__(self, body: Body, resumable: bool = False) -> None:
        super().__init__(body)
        self.transcript = Transcript(body) if resumable else None
        self.started = False  # whether any of the answer has been passed on
        self.begun = False  # whether this attempt's engine has got as far as opening its answer
        self._content_seen = False
        self.ended = False  # whether this attempt has nothing more to give
        self.closing = DONE_EVENT  # the stream's last event, which `feed` holds back
        self.error: bytes | None = None  # the body of the error that ended this attempt
        self.error_status = 502
        self.answer_id: str | None = None  # the `id` that the client sees
        self._model = Raw(_encode(body.model))
        self._chunked = body.route in CHUNKED_ROUTES
        self._one_prompt = body.prompt.count == 1
        self._sequences = body.sequences
        self._wants_total_usage = body.has_stream_option("include_usage")
        self._wants_running_usage = self._wants_total_usage and body.has_stream_option(
            "continuous_usage_stats"
        )
        self._fast_path_possible = (
            self._chunked and self._sequences == 1 and not self._wants_running_usage
        )
        self._fast_path_open = False  # whether the next event may take it
        self._head = NO_HEAD  # of the last that took it
        self._hidden_total: Fields | None = None  # the last chunk, if its usage is still owed
        self._output_by_choice: dict[int, int] = {}
        self._finished_choices: dict[int, None] = {}  # a set, which is smaller as a dict
        self._splitter = EventSplitter()
        self._preamble = b""  # events that are held back until the answer starts
        self._splicer: Splicer | None = None  # set while this attempt continues an earlier one

    @property
    def complete(self) -> bool:
        """Whether the whole answer has come.

        Some engines send no `[DONE]`, and a finish reason for every choice says the same.
        """
        return (self.ended and not self.error) or len(self._finished_choices) >= self._sequences

    @property
    def has_content(self) -> bool:
        """Whether the engine has written anything, beyond the events that open every answer."""
        return self._content_seen or (self.output_tokens > 0 and not self._output_estimated)

    @property
    def can_continue(self) -> bool:
        """Whether another attempt could give the rest of this answer, or all of it."""
        if not self.started:
            return True
        return self.transcript is not None and self.transcript.can_continue and not self.complete

    def next_attempt(self, splicer: Splicer | None) -> None:
        """Get ready for a new attempt. It needs a splicer if it continues an answer."""
        self._splicer = splicer
        self._splitter = EventSplitter()
        self._preamble = b""
        self.error = None
        self.begun = self.ended = False
        self._fast_path_open = False
        self._count_redone()
        if not self.started:
            self.answer_id = None
            self._output_by_choice.clear()
            self._hidden_total = None
            if self.transcript:
                self.transcript.clear()

    def release_preamble(self) -> bytes:
        """Start the answer, and return the events that were held back until now."""
        self.started = True
        events, self._preamble = self._preamble, b""
        return events

    def interrupted(self) -> None:
        """Note that an attempt failed or was paused. A client that has had nothing owes nothing."""
        if not self.started:
            self.forgive()

    def rewrite_whole(self, answer: bytes) -> bytes | None:
        """Rewrite an unstreamed answer. Return None if it was aborted, or is no answer at all."""
        return self.count_whole(self.whole(answer).parse())

    def whole(self, answer: bytes) -> WholeAnswer:
        """Return the slow half of `rewrite_whole`, which another process can do."""
        return WholeAnswer(answer, self._model, self._generates)

    def count_whole(self, rewritten: RewrittenAnswer | None) -> bytes | None:
        """Do the other half of `rewrite_whole`, with what the first gave."""
        if not rewritten:
            return None
        self._begin()
        self.started = self._content_seen = True
        if self._billed:
            self._take_totals(rewritten.usage)
        if self._output_estimated:
            self.output_tokens = rewritten.estimated_output
        self.answer_id = rewritten.id
        return rewritten.data

    def rewrite_metadata(self, answer: bytes, metadata: str) -> str | None:
        """Count an answer that is not JSON, and rewrite the header that vLLM describes one in."""
        self._begin()
        self.started = self._content_seen = True
        if self._output_estimated:
            self.output_tokens = estimate_output(answer)
        fields = fields_of(metadata.encode())
        if fields is None:
            return None
        self._take_totals(usage_in(fields))
        return self._with_clients_model(fields).decode()

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes of a stream, and return the events to send to the client.

        Only whole events are returned, so that an error event can always follow. The closing event
        is not returned, but kept in `closing`.
        """
        events = self._splitter.feed(data)
        return b"".join([self._rewrite(event) for event in events])

    def missing_total(self) -> bytes:
        """Return the chunk of total usage that the client asked for, if the engine sent none.

        Some engines give their totals only with the last choice, from which they were removed.
        """
        if not self._hidden_total:
            return b""
        return frame_event(self._with_clients_model(self._hidden_total | {"choices": Raw(b"[]")}))

    def rewrite_token(self, event: bytes) -> bytes | None:
        """Do as `feed` would, only far faster, if the bytes are one whole chunk of `token_chunk`.

        For any others, return None, and leave them to `feed`.
        """
        if self._fast_path_open and not self._splitter.partial:
            return self._rewrite_fast(event)
        return None

    def _rewrite_fast(self, event: bytes) -> bytes | None:
        head = self._head
        if not event.startswith(head.from_engine):
            head = self._head = head_of(event, bytes(self._model))
            if head is NO_HEAD:
                return None
        rest = head.match_rest(event, len(head.from_engine))
        if not (rest and (event.isascii() or is_utf8(event))):
            return None
        choice, id_fields, ids_json, input_tokens, output_tokens, details = rest.groups()
        has_text = choice[0] != _QUOTE
        if int(input_tokens) != self.input_tokens or not (has_text or head.is_plain):
            return None
        try:
            ids = read_ids_or_null(ids_json)
        except JSON_ERRORS:
            return None
        self.output_tokens = self._output_by_choice[0] = count = int(output_tokens)
        self._hidden_total = None
        if transcript := self.transcript:
            transcript.record_ids(ids, has_text, count, head.is_plain and not details)
            if not transcript.client_sees_ids:
                return head.for_client + choice + END
        return head.for_client + choice + id_fields + END

    def _rewrite(self, event: bytes) -> bytes:
        """Rewrite any one event, and return what the client should get for it, if anything."""
        if self.ended:
            return b""
        if self._fast_path_open and (rewritten := self._rewrite_fast(event + b"\n\n")):
            return rewritten
        if self.transcript:
            event = self.transcript.take_prompt_ids(event)
        rewritten = self._rewrite_valid(event) if is_well_formed(event) else self._fail(_GARBLED)
        self._fast_path_open = (
            self._fast_path_possible
            and self.started
            and self.begun
            and not (self.ended or self.estimated)
            and not self._splicer  # a continuation's chunks must be parsed to be spliced
        )
        return rewritten

    def _rewrite_valid(self, event: bytes) -> bytes:
        payload = payload_of(event)
        if not payload:  # a comment, such as a keep-alive
            return event + b"\n\n" if self.started else b""
        if payload == b"[DONE]" and self._chunked:  # the other APIs end with an event of their own
            return self._end(DONE_EVENT)
        if self._splicer:
            payload = self._splicer.splice(payload)
        fields = fields_of(payload)
        if fields is None:
            return self._fail(_GARBLED)
        if error := error_in(fields):
            return self._fail(payload, error)
        if self._chunked:
            return self._rewrite_chunk(fields, payload)
        return self._rewrite_named(event, payload)

    def _rewrite_chunk(self, fields: Fields, payload: bytes) -> bytes:
        """Count and rewrite an event of a chat or a completion."""
        chunk = read_as(Chunk, payload)
        # Malformed usage may have spoiled the decoding. The choices alone still show an abort.
        if not chunk.choices:
            chunk.choices = read_as(Ending, payload).choices
        if any_aborted(chunk.choices):
            return self._fail(_ABORTED)
        if chunk.usage and not chunk.choices:
            if not self.begun:
                return b""
            self._take_totals(chunk.usage)
            self._hidden_total = None
            total = frame_event(self._with_clients_model(fields))
            return self._pass_on(total if self._wants_total_usage else b"")
        self._content_seen = self._content_seen or has_content(fields)
        if chunk.choices or self._content_seen:
            self._begin()
        if self.transcript:
            self.transcript.record_chunk(fields, chunk.usage)
        for choice in chunk.choices or ():
            self._count_choice(choice, chunk.usage or Usage())
        if chunk.usage and not self._wants_running_usage:
            self._hidden_total = dict(fields) if self._wants_total_usage else None
            del fields["usage"]
        return self._pass_on(frame_event(self._with_clients_model(fields)))

    def _count_choice(self, choice: Choice, usage: Usage) -> None:
        """Count a choice's new tokens, and note whether it has finished.

        vLLM's running usage counts this choice only. With no usage, a chunk counts as one token.
        """
        before = self._output_by_choice.get(choice.index, 0)
        after = before + 1 if usage.completion_tokens is None else usage.completion_tokens
        self._output_by_choice[choice.index] = after
        self.output_tokens = max(self.output_tokens + after - before, 0)
        self._output_estimated = usage.completion_tokens is None
        if self._one_prompt:
            self._take_input(usage)
        if choice.finish_reason and 0 <= choice.index < self._sequences:
            self._finished_choices[choice.index] = None

    def _rewrite_named(self, event: bytes, payload: bytes) -> bytes:
        """Count and rewrite an event of the Responses API or of Anthropic's.

        These APIs give the output's usage only at the end, so until then a delta is one token.
        """
        event_type = read_as(NamedEvent, payload).type
        if event_type == "error":
            return self._fail(payload)
        if event_type == "response.failed":
            return self._fail(_ABORTED)
        if event_type in _TYPES_THAT_SHOW_ABORTS and read_as(Ending, payload).aborted:
            return self._fail(_ABORTED)
        if event_type not in _PREAMBLE_TYPES:
            self._begin()
        if event_type.endswith("delta"):
            self._content_seen = True
        if usage := read_as(WithUsage, payload).usage:
            self._take_totals(usage)
        elif event_type.endswith("delta"):
            self.output_tokens += 1
            self._output_estimated = True
        else:
            event = self._rewrite_snapshot(event, payload)
        if event_type in _CLOSING_TYPES:
            return self._end(event + b"\n\n")
        return self._pass_on(event + b"\n\n")

    def _rewrite_snapshot(self, event: bytes, payload: bytes) -> bytes:
        """If a named event holds the answer so far, take its usage and restore its model's name."""
        fields = fields_of(payload) or {}
        for name in _SNAPSHOT_FIELDS:
            if name in fields and (snapshot := fields_of(fields[name])):
                self._take_totals(read_as(WithUsage, fields[name]).usage or Usage())
                if name == "response" and self.begun and is_answer(snapshot):
                    self._content_seen = True
                fields[name] = Raw(self._with_clients_model(snapshot))
                others = [line for line in event.split(b"\n") if not line.startswith(b"data:")]
                return b"\n".join([*others, frame_event(_encode(fields))[:-2]])
        return event

    def _begin(self) -> None:
        """Note that the engine has opened its answer. From now on, the prompt is billed."""
        if not (self.begun or self.started):
            self.bill_estimate(0)
        self.begun = True

    def _pass_on(self, events: bytes) -> bytes:
        """Return the events for the client. None go out until the answer has some content."""
        if self.started:
            return events
        self._preamble += events
        return self.release_preamble() if self.begun and self.has_content else b""

    def _end(self, closing: bytes) -> bytes:
        """End the attempt at its stream's closing event, and fail it if nothing came before."""
        if not (self.begun and self.has_content):
            return self._fail(_EMPTY)
        self.closing = closing
        self.ended = True
        return self.release_preamble()

    def _fail(self, payload: bytes, error: object = None) -> bytes:
        """End the attempt with the error in `payload`, and return no events for the client."""
        # vLLM puts the status that it would have sent in the error's `code`.
        code = error.get("code") if isinstance(error, dict) else None
        self.error_status = code if isinstance(code, int) and 400 <= code < 600 else 502
        self.error = payload
        self.ended = True
        return b""

    def _with_clients_model(self, fields: Fields) -> bytes:
        """Return the fields as JSON, with the model named as the client named it. Note the id."""
        self.answer_id = self.answer_id or id_in(fields)
        if "model" in fields:
            fields["model"] = self._model
        return _encode(fields)
