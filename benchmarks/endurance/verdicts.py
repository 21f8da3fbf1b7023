"""A request, its only right answer, and the verdict on what came back."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from serving.simulated import protocol

Json = dict[str, Any]

_SHAPES: dict[str, type[protocol.Generation]] = {
    "chat/completions": protocol.Chat,
    "completions": protocol.Completion,
    "messages": protocol.Messages,
    "responses": protocol.Responses,
}
DONE: Json = {"type": "[DONE]"}
_CLOSING = ("[DONE]", "message_stop", "response.completed", "response.incomplete")


class Ending(enum.StrEnum):
    """How a request ended, as its client saw it."""

    WHOLE = "whole"  # the right answer, all of it
    LEFT = "left"  # the client left on purpose
    REFUSED = "refused"  # by its tenant's own limit
    ERROR = "error"  # a status, an error event or an exception
    BROKEN = "broken"  # the connection failed, which every HTTP client raises
    # Never right:
    WRONG = "wrong"
    CUT_SILENTLY = "cut silently"
    HUNG = "hung"


Verdict = tuple[Ending, str]  # with details for the report


@dataclass(frozen=True, slots=True)
class Request:
    """A request to send. The simulated engine's answer to it is known in advance."""

    tenant: str
    number: int
    model: str
    objective: str
    prompt: str
    tokens: int
    route: str = "chat/completions"
    streamed: bool = True
    resumable: bool = True
    by_handle: bool = False
    leaves_after: float | None = None  # the seconds after which its client gives up

    @property
    def name(self) -> str:
        return f"{self.tenant}.{self.number}"

    @property
    def body(self) -> Json:
        common = {"model": self.model, "stream": self.streamed}
        if not self.resumable:
            common["presence_penalty"] = 0.5
        if self.route == "responses":
            return common | {"input": self.prompt, "max_output_tokens": self.tokens, "store": False}
        turns = {"messages": [{"role": "user", "content": self.prompt}]}
        prompt = {"prompt": self.prompt} if self.route == "completions" else turns
        return {**common, **prompt, "max_tokens": self.tokens}

    @property
    def answer(self) -> str:
        (prompt,) = msgspec.convert(self.body, _SHAPES[self.route]).prompts()
        return "".join(itertools.islice(protocol.continuation(prompt), self.tokens))


def events_of(stream: bytes) -> list[Json]:
    lines = (line[6:] for line in stream.splitlines() if line.startswith(b"data: "))
    return [DONE if line == b"[DONE]" else msgspec.json.decode(line) for line in lines]


def judge_stream(request: Request, events: list[Json]) -> Verdict:
    """Judge a stream, which must have the right text and exactly one ending, as its last event."""
    ends = [event for event in events if _is_error(event) or event.get("type") in _CLOSING]
    said = _joined_text(events)
    if not ends:
        return Ending.CUT_SILENTLY, said
    if len(ends) > 1 or ends[0] is not events[-1] or not request.answer.startswith(said):
        return Ending.WRONG, repr(events)
    if _is_error(ends[0]):
        return Ending.ERROR, repr(ends[0])
    return (Ending.WHOLE, "") if said == request.answer else (Ending.CUT_SILENTLY, said)


def judge_whole(request: Request, answer: Json) -> Verdict:
    return (
        (Ending.WHOLE, "")
        if _joined_text([answer]) == request.answer
        else (Ending.WRONG, repr(answer))
    )


def judge_error(message: str) -> Verdict:
    return (Ending.REFUSED, "") if "rejected-rate-limit" in message else (Ending.ERROR, message)


def _is_error(event: Json) -> bool:
    return "error" in event or event.get("type") in ("error", "response.failed")


def _joined_text(events: Iterable[Json]) -> str:
    return "".join(map(_text_of, events))


def _text_of(event: Json) -> str:
    match event:
        case (
            {"choices": [{"text": str(said)}]}
            | {"choices": [{"delta": {"content": str(said)}}]}
            | {"choices": [{"message": {"content": str(said)}}]}
            | {"type": "content_block_delta", "delta": {"text": str(said)}}
            | {"type": "response.output_text.delta", "delta": str(said)}
        ):
            return said
    return ""
