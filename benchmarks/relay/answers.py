"""The paced engine's answers, which are vLLM's chat events byte for byte, made from templates.

A request sets its own pace in `user`, a field that every router passes on. With `20`, it gets a
token at each step of a 20 ms clock, together with all other such streams, as in a batch. `20 stop`
also ends the other streams on that clock. The first token is sent at once, so any time to a first
token is the router's overhead.
"""

import asyncio
import functools
import time
import uuid
from typing import Protocol

import msgspec
from msgspec import Raw, Struct

_HEAD = b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":%d,"model":%b,'
_ROLE = (
    b'"choices":[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,'
    b'"finish_reason":null}]%b,"prompt_token_ids":%b,"prompt_text":null}\n\n'
)
_TOKEN = (
    b'%b"choices":[{"index":0,"delta":{"content":" w%d%b"},"logprobs":null,'
    b'"finish_reason":%b,"token_ids":%b}]%b}\n\n'
)
_USAGE = (
    b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
    b'"completion_tokens_details":null}'
)
DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct, frozen=True):
    """The `stream_options` of a chat request."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatRequest(Struct):
    """The fields of a chat request that the paced engine reads."""

    model: str
    messages: Raw
    user: str
    max_tokens: int
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None


decode_request = msgspec.json.Decoder(ChatRequest).decode


class Sink(Protocol):
    """Where an answer's events are written."""

    def send(self, event: bytes) -> None: ...
    def end(self) -> None: ...


@functools.cache
def text_of(tokens: int) -> bytes:
    """Return the text of a whole answer. Its full stop shows that the end was not lost."""
    return b"".join(b" w%d" % n for n in range(1, tokens + 1)) + b"."


@functools.lru_cache(maxsize=16)
def _prompt_ids(count: int) -> bytes:
    return msgspec.json.encode([n * 7919 % 128_000 for n in range(count)])


class Answer:
    """One streamed answer, which is written a token at a time."""

    def __init__(self, request: ChatRequest, sink: Sink) -> None:
        self._sink = sink
        self._limit = request.max_tokens
        self._written = 0
        self._prompt_tokens = len(request.messages) // 4
        self._with_ids = request.return_token_ids
        options = request.stream_options or StreamOptions()
        self._with_total = options.include_usage
        self._with_usage = options.include_usage and options.continuous_usage_stats
        model = msgspec.json.encode(request.model)
        self._head = _HEAD % (uuid.uuid4().hex.encode(), time.time(), model)

    def begin(self) -> None:
        """Send the opening event, which has the role and no token."""
        ids = _prompt_ids(self._prompt_tokens) if self._with_ids else b"null"
        self._sink.send(self._head + _ROLE % (self._usage() if self._with_usage else b"", ids))

    def step(self, stop: bool = False) -> bool:
        """Send one token, and return whether more will follow. `stop` makes it the last."""
        self._written = n = self._written + 1
        ids = b"[%d]" % (n * 7919 % 128_000) if self._with_ids else b"null"
        usage = self._usage() if self._with_usage else b""
        if n < self._limit and not stop:
            self._sink.send(_TOKEN % (self._head, n, b"", b"null", ids, usage))
            return True
        reason = (b'"stop"' if stop else b'"length"') + b',"stop_reason":null'
        self._sink.send(_TOKEN % (self._head, n, b".", reason, ids, usage))
        if self._with_total:
            self._sink.send(b'%b"choices":[]%b}\n\n' % (self._head, self._usage()))
        self._sink.send(DONE)
        self._sink.end()
        return False

    def _usage(self) -> bytes:
        return _USAGE % (self._prompt_tokens, self._prompt_tokens + self._written, self._written)


class Batch:
    """The answers that share a pace. Each gets one token every `step` seconds."""

    def __init__(self, step: float) -> None:
        self.answers: dict[Sink, Answer] = {}
        self._step = step
        self._ticking = False

    def add(self, sink: Sink, answer: Answer) -> None:
        self.answers[sink] = answer
        if not self._ticking:
            self._ticking = True
            self._schedule(time.monotonic())

    def advance(self, stop: bool = False) -> None:
        """Send every answer's next token, and drop those that have ended."""
        for sink, answer in list(self.answers.items()):
            if not answer.step(stop):
                del self.answers[sink]

    def _schedule(self, last: float) -> None:
        now = time.monotonic()
        due = max(last + self._step, now)
        asyncio.get_running_loop().call_later(due - now, self._tick, due)

    def _tick(self, due: float) -> None:
        self.advance()
        self._ticking = bool(self.answers)
        if self._ticking:
            self._schedule(due)


class Pacer:
    """The paced engine without its HTTP server: starts each answer in the batch for its pace."""

    def __init__(self) -> None:
        self._batches: dict[str, Batch] = {}

    @property
    def running(self) -> int:
        return sum(len(batch.answers) for batch in self._batches.values())

    def start(self, request: ChatRequest, sink: Sink) -> None:
        milliseconds, _, stop = request.user.partition(" ")
        batch = self._batches.setdefault(milliseconds, Batch(float(milliseconds) / 1000))
        if stop:
            batch.advance(stop=True)
        answer = Answer(request, sink)
        answer.begin()
        if answer.step():
            batch.add(sink, answer)

    def abort(self, sink: Sink) -> None:
        for batch in self._batches.values():
            batch.answers.pop(sink, None)
