"""How many sequences one engine runs at once, where Sluice was not told.

vLLM does not report its limit. It shows when the engine is decoding, prefills nothing, has memory
to spare, and still leaves a request waiting from one reading to the next.
"""

import math

from policies.views import Reading, Replica

SPARE_BELOW = 0.9  # of the KV cache, with all that waits counted in
KEPT_FOR = 60.0  # while it holds, nothing waits in the engine to confirm it


class Slots:
    def __init__(self) -> None:
        self._learned, self._until = math.inf, -math.inf
        self._starved_at, self._written = -math.inf, 0

    def limit(self, replica: Replica, now: float) -> float:
        return replica.max_sequences or (self._learned if now < self._until else math.inf)

    def read(self, replica: Replica, reading: Reading) -> None:
        if replica.max_sequences or not _starved(replica, reading):
            self._starved_at = -math.inf
            return
        running = [attempt for attempt in replica.attempts if attempt.answering]
        oldest = next(attempt for attempt in replica.attempts if not attempt.answering)
        written = sum(attempt.output_tokens for attempt in running)
        if oldest.sent_at < self._starved_at and written > self._written:
            self._learned = sum(attempt.request.sequences for attempt in running)
            self._until = reading.at + KEPT_FOR
        self._starved_at, self._written = reading.at, written


def _starved(replica: Replica, reading: Reading) -> bool:
    needed = reading.kv_usage + replica.prefill_tokens / (reading.kv_capacity or math.inf)
    return reading.waiting - reading.deferred >= replica.unanswered > 0 and needed < SPARE_BELOW
