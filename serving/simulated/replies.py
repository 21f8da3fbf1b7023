"""The simulated engine's replies, whole and streamed, in the shapes that vLLM gives them.

`Reply` is a text completion, and each other API has a subclass. All are text only.
"""

import base64
import struct
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar

import msgspec

from serving.simulated.protocol import (
    Embedding,
    Generation,
    StreamOptions,
    continuation,
    count_tokens,
    embedding,
    token_ids,
)
from serving.simulated.scheduler import Sequence

Json = dict[str, Any]

EMBEDDING_DIMENSIONS = 32


class ReplyChoice:
    """One sequence of a reply, and the text that the client has been given of it so far."""

    def __init__(self, prompt: bytes, sequence: Sequence) -> None:
        self.prompt = prompt
        self.sequence = sequence
        self.tokens = 0
        self.text = ""
        self._words = continuation(prompt)

    @property
    def finish_reason(self) -> str | None:
        length = self.sequence.prompt_tokens + self.tokens
        return "length" if length == self.sequence.max_length else None

    def take(self, tokens: int) -> str:
        """Return the text of the next `tokens`, and count them as given."""
        self.tokens += tokens
        words = "".join(islice(self._words, tokens))
        self.text += words
        return words


class Reply:
    """The reply to a text completion, and the base of the other APIs' replies.

    An unstreamed reply is `whole`. A stream is `early_chunks`, `opening_chunks`, a `token_chunk`
    for each token, `closing_chunks` and `stream_end`. `choices` has `n` in a row for each prompt.
    """

    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"
    stream_end: ClassVar = b"data: [DONE]\n\n"

    def __init__(
        self, request_id: str, model: str, body: Generation, choices: list[ReplyChoice]
    ) -> None:
        self.choices = choices
        self._body = body
        self._id = body.reply_id() or f"{self.id_prefix}-{request_id}"
        self._model = model
        self._created = int(time.time())
        options = body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._continuous_usage = options.include_usage and options.continuous_usage_stats

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(choice.take(choice.sequence.generated)))
            for index, choice in enumerate(self.choices)
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._total_usage()}

    def encode_events(self, chunks: Iterable[Json]) -> bytes:
        """Return chunks as server-sent events."""
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

    def early_chunks(self) -> Iterator[Json]:
        """Yield the chunks that are sent at once, before the prefill."""
        yield from ()

    def opening_chunks(self) -> Iterator[Json]:
        """Yield the chunks that are sent just before the first token."""
        yield from ()

    def token_chunk(self, index: int) -> Json:
        """Return the chunk with the next token of choice number `index`."""
        word = self.choices[index].take(1)
        return self._chunk(index, self._delta(word) | self._chunk_ids(index, word))

    def closing_chunks(self) -> Iterator[Json]:
        if self._final_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._total_usage()}

    def _content(self, words: str) -> Json:
        return {"text": words}

    def _delta(self, words: str) -> Json:
        return {"text": words}

    def _chunk_ids(self, index: int, word: str) -> Json:
        """Return a chunk's token ids. A choice's first chunk has the prompt's ids too."""
        prompt = self._prompt_ids(index) if self.choices[index].tokens == 1 else {}
        return prompt | self._ids("token_ids", word.encode())

    def _prompt_ids(self, index: int) -> Json:
        return self._ids("prompt_token_ids", self.choices[index].prompt)

    def _ids(self, name: str, tokens: bytes) -> Json:
        """Return the tokens' ids as the field `name`, if the body asks for ids."""
        return {name: token_ids(tokens)} if self._body.return_token_ids else {}

    def _chunk(self, index: int, delta: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [self._choice(index, delta)])
        if self._continuous_usage:
            choice = self.choices[index]
            chunk["usage"] = _usage(choice.sequence.prompt_tokens, choice.tokens)
        return chunk

    def _choice(self, index: int, content: Json) -> Json:
        finish_reason = self.choices[index].finish_reason
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _total_usage(self) -> Json:
        prompts = [choice.sequence for choice in self.choices[:: self._body.n]]
        prompt_tokens = sum(prompt.prompt_tokens for prompt in prompts)
        usage = _usage(prompt_tokens, sum(choice.tokens for choice in self.choices))
        return usage | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens(prompts)}}

    def _cached_tokens(self, prompts: list[Sequence]) -> int:
        params = self._body.kv_transfer_params
        if params and params.do_remote_prefill:  # a decode reports its prefill engine's hit
            return params.remote_prefill_cached_tokens or 0
        return sum(prompt.cached_tokens or 0 for prompt in prompts)


class ChatReply(Reply):
    """The reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(len(self.choices)):
            opening = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
            yield opening | self._prompt_ids(index)

    def _chunk_ids(self, index: int, word: str) -> Json:
        return self._ids("token_ids", word.encode())

    def _content(self, words: str) -> Json:
        return {"message": {"role": "assistant", "content": words}}

    def _delta(self, words: str) -> Json:
        return {"delta": {"content": words}}


class _NamedEventReply(Reply):
    """The base of replies that have one choice, and whose stream names each event."""

    stream_end = b""

    def encode_events(self, chunks: Iterable[Json]) -> bytes:
        framed = b"event: %b\ndata: %b\n\n"
        return b"".join(framed % (c["type"].encode(), msgspec.json.encode(c)) for c in chunks)

    def _whole_text(self) -> str:
        choice = self.choices[0]
        choice.take(choice.sequence.generated - choice.tokens)
        return choice.text

    def _token_counts(self) -> tuple[int, int, int]:
        """Return the tokens of the prompt, those of it that were cached, and those generated."""
        choice = self.choices[0]
        return choice.sequence.prompt_tokens, self._cached_tokens([choice.sequence]), choice.tokens


class MessageReply(_NamedEventReply):
    """The reply of Anthropic's `/v1/messages`."""

    id_prefix = "chatcmpl"

    def whole(self) -> Json:
        return self._message([{"type": "text", "text": self._whole_text()}], "max_tokens")

    def opening_chunks(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], None)}
        block = {"type": "text", "text": ""}
        yield {"type": "content_block_start", "index": 0, "content_block": block}

    def token_chunk(self, index: int) -> Json:
        delta = {"type": "text_delta", "text": self.choices[0].take(1)}
        return {"type": "content_block_delta", "index": 0, "delta": delta}

    def closing_chunks(self) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": 0}
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._model,
            "stop_reason": stop_reason,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        prompt, cached, generated = self._token_counts()
        usage = {"input_tokens": prompt - cached, "output_tokens": generated}
        return usage | {"cache_read_input_tokens": cached}


class ResponseReply(_NamedEventReply):
    """The reply of `/v1/responses`."""

    id_prefix = "resp"
    output_limit = 0  # as vLLM repeats it: the client's, or else all the rest of the context
    _TEXT_POSITION: Json = {"item_id": "msg_0", "output_index": 0, "content_index": 0}

    def whole(self) -> Json:
        output = [self._item([self._part(self._whole_text())])]
        prompt, cached, generated = self._token_counts()
        usage = {
            "input_tokens": prompt,
            "output_tokens": generated,
            "total_tokens": prompt + generated,
        }
        usage_in_full = usage | {"input_tokens_details": {"cached_tokens": cached}}
        return self._response("incomplete", output) | {"usage": usage_in_full}

    def early_chunks(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress", [])}

    def opening_chunks(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": 0, "item": self._item([])}
        yield {"type": "response.content_part.added", "part": self._part(""), **self._TEXT_POSITION}

    def token_chunk(self, index: int) -> Json:
        delta = {"delta": self.choices[0].take(1), "logprobs": []}
        return {"type": "response.output_text.delta", **delta, **self._TEXT_POSITION}

    def closing_chunks(self) -> Iterator[Json]:
        yield {"type": "response.completed", "response": self.whole()}

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": output,
            "max_output_tokens": self.output_limit,
        }

    def _item(self, content: list[Json]) -> Json:
        return {"id": "msg_0", "type": "message", "role": "assistant", "content": content}

    def _part(self, words: str) -> Json:
        return {"type": "output_text", "text": words, "annotations": []}


def embeddings_reply(request_id: str, model: str, body: Embedding, prompts: list[bytes]) -> Json:
    return {
        "id": f"embd-{request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": [
            {"index": index, "object": "embedding", "embedding": _embed(prompt, body)}
            for index, prompt in enumerate(prompts)
        ],
        "usage": _usage(sum(map(count_tokens, prompts)), 0),
    }


def _embed(prompt: bytes, body: Embedding) -> list[float] | str:
    vector = embedding(prompt, body.dimensions or EMBEDDING_DIMENSIONS)
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }
