"""Replies of the Responses API and of Anthropic's, in vLLM's shapes. Text only."""

from collections.abc import Iterable, Iterator

import msgspec

from serving.simulated.replies import Json, Reply


class _NamedEvents(Reply):
    end = b""

    def events(self, chunks: Iterable[Json]) -> bytes:
        framed = b"event: %b\ndata: %b\n\n"
        return b"".join(framed % (c["type"].encode(), msgspec.json.encode(c)) for c in chunks)

    def _said(self) -> str:
        choice = self.choices[0]
        choice.take(choice.sequence.generated - choice.tokens)
        return choice.text

    def _counts(self) -> tuple[int, int, int]:
        """Read, cached and written."""
        choice = self.choices[0]
        return choice.sequence.prompt_tokens, self._cached_tokens([choice.sequence]), choice.tokens


class MessageReply(_NamedEvents):
    id_prefix = "chatcmpl"

    def whole(self) -> Json:
        return self._message([{"type": "text", "text": self._said()}], "max_tokens")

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
        read, cached, written = self._counts()
        usage = {"input_tokens": read - cached, "output_tokens": written}
        return usage | {"cache_read_input_tokens": cached}


class ResponseReply(_NamedEvents):
    id_prefix = "resp"
    _PLACE: Json = {"item_id": "msg_0", "output_index": 0, "content_index": 0}

    def whole(self) -> Json:
        output = [self._item([self._part(self._said())])]
        read, cached, written = self._counts()
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage_in_full = usage | {"input_tokens_details": {"cached_tokens": cached}}
        return self._response("incomplete", output) | {"usage": usage_in_full}

    def early_chunks(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress", [])}

    def opening_chunks(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": 0, "item": self._item([])}
        yield {"type": "response.content_part.added", "part": self._part(""), **self._PLACE}

    def token_chunk(self, index: int) -> Json:
        delta = {"delta": self.choices[0].take(1), "logprobs": []}
        return {"type": "response.output_text.delta", **delta, **self._PLACE}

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
        }

    def _item(self, content: list[Json]) -> Json:
        return {"id": "msg_0", "type": "message", "role": "assistant", "content": content}

    def _part(self, words: str) -> Json:
        return {"type": "output_text", "text": words, "annotations": []}
