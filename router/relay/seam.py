"""Makes the events of a continuation read as the rest of the stream that it continues."""

from dataclasses import dataclass
from typing import Any

import msgspec

from router.relay.known import Fields

ENVELOPE = ("id", "object", "created")

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Seam:
    envelope: Fields
    carried: int  # output tokens that the continuation takes for part of its prompt
    is_chat: bool

    def mend(self, payload: bytes) -> bytes:
        """An error, or an event of an odd shape, is left as it came."""
        try:
            event = msgspec.json.decode(payload)
            for choice in event["choices"]:
                self._mend_choice(choice)
            if event.get("usage"):
                self._mend_usage(event["usage"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return payload
        return msgspec.json.encode(event | self.envelope)

    def _mend_choice(self, choice: Json) -> None:
        choice.pop("prompt_token_ids", None)
        if self.is_chat:
            choice["delta"] = {"content": choice.pop("text")}

    def _mend_usage(self, usage: Json) -> None:
        usage["prompt_tokens"] -= self.carried
        usage["completion_tokens"] += self.carried
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
