"""Replies, whole and streamed, in vLLM's shapes."""

import base64
import struct
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar

import msgspec

from serving.simulated import bodies, text
from serving.simulated.sequence import Sequence

Json = dict[str, Any]

EMBEDDING_DIMENSIONS = 32


class ReplyChoice:
    """One sequence, and how much of its text the client has been given."""

    def __init__(self, prompt: bytes, sequence: Sequence) -> None:
        self.prompt = prompt
        self.sequence = sequence
        self.tokens = 0
        self.text = ""
        self._words = text.continuation(prompt)

    @property
    def finish_reason(self) -> str | None:
        length = self.sequence.prompt_tokens + self.tokens
        return "length" if length == self.sequence.max_length else None

    def take(self, tokens: int) -> str:
        self.tokens += tokens
        self.text += (words := "".join(islice(self._words, tokens)))
        return words


class Reply:
    """A text completion. `choices` has `n` in a row for each prompt."""

    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"
    end: ClassVar = b"data: [DONE]\n\n"

    def __init__(
        self, request_id: str, model: str, body: bodies.Generation, choices: list[ReplyChoice]
    ) -> None:
        self.choices = choices
        self._body = body
        self._id = body.reply_id() or f"{self.id_prefix}-{request_id}"
        self._model = model
        self._created = int(time.time())
        options = body.stream_options or bodies.StreamOptions()
        self._final_usage = options.include_usage
        self._continuous_usage = options.include_usage and options.continuous_usage_stats

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(choice.take(choice.sequence.generated)))
            for index, choice in enumerate(self.choices)
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._total_usage()}

    def events(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

    def early_chunks(self) -> Iterator[Json]:
        """Those that do not wait for the prefill."""
        yield from ()

    def opening_chunks(self) -> Iterator[Json]:
        yield from ()

    def token_chunk(self, index: int) -> Json:
        word = self.choices[index].take(1)
        return self._chunk(index, self._delta(word) | self._new_ids(index, word))

    def closing_chunks(self) -> Iterator[Json]:
        if self._final_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._total_usage()}

    def _content(self, words: str) -> Json:
        return {"text": words}

    def _delta(self, words: str) -> Json:
        return {"text": words}

    def _new_ids(self, index: int, word: str) -> Json:
        """A completion gives the prompt's ids in its first choice."""
        prompt = self._prompt_ids(index) if self.choices[index].tokens == 1 else {}
        return prompt | self._ids("token_ids", word.encode())

    def _prompt_ids(self, index: int) -> Json:
        return self._ids("prompt_token_ids", self.choices[index].prompt)

    def _ids(self, name: str, tokens: bytes) -> Json:
        return {name: text.token_ids(tokens)} if self._body.return_token_ids else {}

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
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(len(self.choices)):
            opening = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
            yield opening | self._prompt_ids(index)

    def _new_ids(self, index: int, word: str) -> Json:
        return self._ids("token_ids", word.encode())

    def _content(self, words: str) -> Json:
        return {"message": {"role": "assistant", "content": words}}

    def _delta(self, words: str) -> Json:
        return {"delta": {"content": words}}


def embeddings(request_id: str, model: str, body: bodies.Embedding, prompts: list[bytes]) -> Json:
    return {
        "id": f"embd-{request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": [
            {"index": index, "object": "embedding", "embedding": _embed(prompt, body)}
            for index, prompt in enumerate(prompts)
        ],
        "usage": _usage(sum(map(text.count_tokens, prompts)), 0),
    }


def _embed(prompt: bytes, body: bodies.Embedding) -> list[float] | str:
    vector = text.embedding(prompt, body.dimensions or EMBEDDING_DIMENSIONS)
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }
