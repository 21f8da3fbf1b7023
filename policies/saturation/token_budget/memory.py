"""How much of one engine's KV cache its requests will need, at the most, before they end."""

from collections.abc import Iterable

from policies.averages import TenantAverages
from policies.views import Attempt, Reading, Replica, Request

# Until an answer has ended: for a request with no limit, and the most that a limit is believed.
FIRST_GUESS, LONGEST_FIRST_GUESS = 256, 1024
OVERRUN = 0.15  # an answer already longer than usual is expected to grow by this much again


def output_to_come(lengths: TenantAverages, request: Request, written: int = 0) -> float:
    """For each sequence, once it has `written` tokens in this attempt."""
    limit, usual = request.max_output_tokens, lengths.get(request.tenant)
    if usual is None:
        usual = FIRST_GUESS if limit is None else LONGEST_FIRST_GUESS
    so_far = request.resumed_at + written
    expected = usual - so_far if usual - so_far > OVERRUN * so_far else OVERRUN * so_far
    return expected if limit is None else max(min(expected, limit - written), 0)


def peak(attempts: Iterable[tuple[float, int, int]]) -> float:
    """Each is (output to come, tokens held, sequences). Use peaks just before one of them ends."""
    most, held, sequences = 0.0, 0, 0
    for to_come, tokens, count in sorted(attempts, reverse=True):
        held += tokens
        sequences += count
        if (use := held + sequences * to_come) > most:
            most = use
    return most


class Memory:
    __slots__ = ("_changes", "_growth", "_silent", "_unknown", "_unshared")

    def __init__(self) -> None:
        self._growth = 0.0  # for each sequence, from now to the peak
        self._changes = 0
        self._unshared = 1.0  # below 1 when running requests share blocks
        self._unknown = 0.0  # used beyond the ledger: by other clients, or by unstreamed output
        self._silent = 0  # unstreamed attempts at the last reading

    def needed(self, replica: Replica, read_lately: bool) -> float:
        growth = self._growth * replica.sequences
        if not read_lately:
            return replica.tokens + growth
        starting = replica.prefill_tokens + replica.unseen_tokens
        unknown = self._unknown
        if replica.unanswered < self._silent:  # each that leaves takes its unseen output with it
            unknown *= replica.unanswered / self._silent
        return starting + (replica.tokens - starting) * self._unshared + max(growth, unknown)

    def sent(self, attempt: Attempt, lengths: TenantAverages) -> None:
        request, replica = attempt.request, attempt.replica
        share = request.sequences / max(replica.sequences, request.sequences, 1)
        self._growth += (output_to_come(lengths, request) - self._growth) * share
        # Finding the peak takes a sort, so wait until a good part of the batch is new.
        self._changes += 1
        if self._changes > 4 + replica.in_flight // 4:
            self.project(replica, lengths)

    def project(self, replica: Replica, lengths: TenantAverages) -> None:
        most = peak([_outlook(attempt, lengths) for attempt in replica.attempts])
        self._growth = max(most - replica.tokens, 0) / max(replica.sequences, 1)
        self._changes = 0

    def correct(self, replica: Replica, reading: Reading) -> None:
        used = reading.kv_usage * (reading.kv_capacity or 0)
        self._unknown = max(used - replica.tokens, 0)
        self._silent = sum(not (a.watched or a.answering) for a in replica.attempts)
        started = replica.tokens - replica.prefill_tokens - replica.unseen_tokens
        # What the engine has preempted holds no memory either, but will again.
        preempted = reading.waiting > replica.unanswered
        self._unshared = min(used / started, 1.0) if started > 0 and not preempted else 1.0


def _outlook(attempt: Attempt, lengths: TenantAverages) -> tuple[float, int, int]:
    request, written = attempt.request, attempt.output_tokens
    to_come = output_to_come(lengths, request, written // (request.sequences or 1))
    return to_come, attempt.input_tokens + written, request.sequences
