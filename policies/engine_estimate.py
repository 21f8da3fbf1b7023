"""What the `token_budget` gate learns about one engine, from its answers and its `/metrics`.

`EngineEstimate` answers the gate's questions. It has one part for each of the engine's limits:

    MemoryForecast   The most KV cache that the engine's requests will need before they end.
    PrefillWindow    How many prompt tokens may be outstanding at once.
    SequenceLimit    How many sequences the engine runs at once.

Tokens are the unit of both memory and prefill, and times are in seconds.
"""

import math
from collections.abc import Iterable

from policies.averages import TenantAverages
from policies.saturation import DEFAULT_CONCURRENCY
from policies.views import Attempt, Reading, Replica, Request

USABLE_KV_SHARE = 0.98  # the rest of the cache covers part-filled blocks and bad luck
READING_FRESH_SECONDS = 5.0  # after this, the router's own counts stand in for a reading
# Prefill whose end the router cannot see is paced by the readings. Between two of them, the engine
# may be sent this share of its KV cache, or this multiple of what it began last time if more.
UNSEEN_KV_SHARE = 0.125
UNSEEN_GROWTH = 1.5
FORECAST_SECONDS = 0.5  # readings that come sooner than this do not redo the memory forecast
# While the forecast is under this share of the KV cache, it keeps no request out, and is redone
# this many times less often.
ROOMY_KV_SHARE = 0.5
ROOMY_SLOWDOWN = 4
TOKEN_GAP_STEPS = 32  # the time between tokens is a mean over about this many engine steps


class EngineEstimate:
    """All that the gate knows about one engine, and whether that leaves room for a request."""

    def __init__(self) -> None:
        self.prefill = PrefillWindow()
        self.sequence_limit = SequenceLimit()
        self.kv_capacity = math.inf  # the usable part; unlimited until a reading gives the size
        self._memory = MemoryForecast()
        self._forecast_at = -math.inf  # the time of the last reading that redid it
        self._fresh_until = -math.inf  # when the last reading goes stale
        self._unseen_sent = 0  # unseen prefill left at the last reading, plus that sent since
        self._unseen_cap = math.inf
        self._token_gap = 0.0  # the mean time between two tokens of a stream
        self._last_output: dict[Attempt, tuple[float, int]] = {}  # when, and the tokens by then

    def has_prefill_room(self, request: Request, replica: Replica, now: float) -> bool:
        """Return whether the prefill that the engine already has leaves room for a request."""
        if replica.prefill_tokens and not self.prefill.admits(request, replica, now):
            return False
        return self._unseen_fullness(replica, now) < 1

    def has_memory_for(self, request: Request, output: float, replica: Replica, now: float) -> bool:
        """Return whether a request and its expected `output` tokens fit in the KV cache."""
        if not (replica.sequences or replica.tokens):
            return True
        if request.input_tokens > self.kv_capacity * request.sequences:
            return True  # no wait would make room for it, and only the engine may reject it
        size = request.input_tokens + (0 if replica.stage == "prefill" else output)
        size += self._memory.sequence_overhead * request.sequences
        # A light request will have ended before the others grow by more than it does.
        if request.light and size + replica.tokens + output * replica.sequences <= self.kv_capacity:
            return not self._memory.sequence_overhead or size <= self.free_memory(replica, now)
        return size <= self.free_memory(replica, now)

    def can_make_room(self, request: Request, output: float, replica: Replica) -> bool:
        """Return whether a scheduler plugin could start a request by making others yield.

        `output` is what each of its sequences is expected to write.
        """
        ahead = replica.ahead_of(request) if replica.has_plugin else None
        if not ahead:
            return False
        if not ahead.sequences:
            return True
        sequences = ahead.sequences + request.sequences
        growth = (output + self._memory.sequence_overhead) * sequences
        prefill = ahead.prefill_tokens + request.input_tokens - replica.cached_tokens(request)
        return (
            sequences <= (replica.max_sequences or math.inf)
            and ahead.tokens + request.input_tokens + growth <= self.kv_capacity
            and (not ahead.prefill_tokens or prefill <= max(self.prefill.cap, FIRST_CAP))
        )

    def free_memory(self, replica: Replica, now: float) -> float:
        """Return the KV cache that will be free at the peak. It is negative if overcommitted."""
        return self.kv_capacity - self._memory.needed(replica, now < self._fresh_until)

    def slower_than(self, token_gap: float) -> bool:
        """Return whether the engine has streams, and their tokens are over `token_gap` apart."""
        return bool(self._last_output) and self._token_gap > token_gap

    def fullness(self, replica: Replica, now: float) -> tuple[float, float, float, float]:
        """Return the used share of the sequences, memory, watched prefill and unseen prefill."""
        return (
            replica.sequences / self.sequence_limit.of(replica, now),
            self._memory.needed(replica, now < self._fresh_until) / self.kv_capacity,
            self.prefill.remaining(replica.prefill_tokens, now) / self.prefill.cap,
            self._unseen_fullness(replica, now),
        )

    def on_dispatched(self, attempt: Attempt, answer_lengths: TenantAverages) -> None:
        if attempt.replica.stage != "prefill":  # a prefill replica writes no output
            self._memory.on_dispatched(attempt, answer_lengths)
            # Finding the true peak takes a sort, so wait until about a quarter of the batch is new.
            replica = attempt.replica
            if self._is_stale(replica, self._memory.new_attempts / (5 + replica.in_flight // 4)):
                self._memory.recompute_peak(replica, answer_lengths)
        if not attempt.watched:
            self._unseen_sent += attempt.prefill_tokens
        elif not attempt.answering:
            self.prefill.on_dispatched(attempt)

    def measure_token_gap(self, attempt: Attempt, now: float) -> None:
        """Add a stream's newest tokens to the mean time between tokens."""
        then, tokens_then = self._last_output.get(attempt, (now, attempt.output_tokens))
        self._last_output[attempt] = now, attempt.output_tokens
        steps = (attempt.output_tokens - tokens_then) / (attempt.request.sequences or 1)
        if steps > 0:
            # Every stream reports the same engine steps, so each has only its share of the weight.
            weight = min(steps / (TOKEN_GAP_STEPS * len(self._last_output)), 1.0)
            self._token_gap += weight * ((now - then) / steps - self._token_gap)

    def on_finished(self, attempt: Attempt) -> None:
        self.prefill.remove(attempt)
        self._last_output.pop(attempt, None)

    def on_reading(
        self, replica: Replica, reading: Reading, answer_lengths: TenantAverages
    ) -> None:
        self.sequence_limit.on_reading(replica, reading)
        if not reading.kv_capacity:
            return
        self.kv_capacity = USABLE_KV_SHARE * reading.kv_capacity
        self._fresh_until = reading.at + READING_FRESH_SECONDS
        self._memory.on_reading(replica, reading)
        age = (reading.at - self._forecast_at) / FORECAST_SECONDS
        if replica.stage != "prefill" and self._is_stale(replica, age):
            self._forecast_at = reading.at
            self._memory.recompute_peak(replica, answer_lengths)
        begun = self._unseen_sent - replica.unseen_tokens
        self._unseen_sent = replica.unseen_tokens
        self._unseen_cap = max(UNSEEN_KV_SHARE * reading.kv_capacity, UNSEEN_GROWTH * begun)

    def _is_stale(self, replica: Replica, age: float) -> bool:
        """Return whether to redo the memory forecast, whose usual life is an `age` of 1."""
        if not 1 <= age < ROOMY_SLOWDOWN:
            return age >= 1
        return self._memory.needed(replica, False) >= ROOMY_KV_SHARE * self.kv_capacity

    def _unseen_fullness(self, replica: Replica, now: float) -> float:
        """Return the used share of the cap on unseen prefill.

        With no fresh reading to pace it by, that cap is a plain limit on unanswered requests.
        """
        if not replica.unseen_tokens:
            return 0.0
        if now < self._fresh_until:
            return replica.unseen_tokens / self._unseen_cap
        return replica.unanswered / (replica.max_sequences or DEFAULT_CONCURRENCY)


# Until any answer has ended, a request with no `max_tokens` is expected to write this much.
FIRST_OUTPUT_GUESS = 256
# Until then, one with `max_tokens` is expected to write all of that, but no more than this.
LONGEST_FIRST_OUTPUT_GUESS = 1024
# An answer that is already longer than usual is expected to grow by this share of its length.
OVERRUN_SHARE = 0.15
# A tenant's answers are taken to be at least this many times as long as its running ones are so
# far, if it has this many on a replica.
RUNNING_GROWTH = 1.3
MIN_RUNNING_ANSWERS = 4


class MemoryForecast:
    """Predicts the most KV cache that one engine's requests will need before they end.

    A request's memory grows with each token that it writes, and is freed when it ends. Requests
    end at different times, so the peak is well below the sum of their final sizes. Readings then
    correct for what the router cannot count: shared blocks, and memory that others use.
    """

    __slots__ = (
        "_growth",
        "_uncounted",
        "_unshared",
        "_unwatched",
        "new_attempts",
        "sequence_overhead",
    )

    def __init__(self) -> None:
        self._growth = 0.0  # the tokens that each sequence adds, on average, from now to the peak
        self.new_attempts = 0  # since the peak was last computed
        # These three are as of the last reading.
        self._unshared = 1.0  # memory used over tokens counted: below 1 if requests share blocks
        self._uncounted = 0.0  # memory used by other clients, or by unstreamed output
        self._unwatched = 0  # attempts whose output the router could not see
        # What a sequence takes beyond its tokens, as with Mamba. Only a plugin's reports show it.
        self.sequence_overhead = 0.0

    def needed(self, replica: Replica, reading_is_fresh: bool) -> float:
        """Return the tokens of KV cache that will be in use at the peak."""
        growth = (self._growth + self.sequence_overhead) * replica.sequences
        if not reading_is_fresh:
            return replica.tokens + growth
        starting = replica.prefill_tokens + replica.unseen_tokens
        uncounted = self._uncounted
        if replica.unanswered < self._unwatched:  # each that has ended has freed its unseen output
            uncounted *= replica.unanswered / self._unwatched
        return starting + (replica.tokens - starting) * self._unshared + max(growth, uncounted)

    def on_dispatched(self, attempt: Attempt, answer_lengths: TenantAverages) -> None:
        """Average a new attempt's expected output into the growth."""
        request, replica = attempt.request, attempt.replica
        share = request.sequences / max(replica.sequences, request.sequences, 1)
        self._growth += (output_to_come(answer_lengths, request) - self._growth) * share
        self.new_attempts += 1

    def recompute_peak(self, replica: Replica, answer_lengths: TenantAverages) -> None:
        """Work out the growth afresh, from every attempt on the replica."""
        _learn_from_running(replica, answer_lengths)
        peak = _peak([_outlook(attempt, answer_lengths) for attempt in replica.attempts])
        self._growth = max(peak - replica.tokens, 0) / max(replica.sequences, 1)
        self.new_attempts = 0

    def on_reading(self, replica: Replica, reading: Reading) -> None:
        """Compare the memory that the engine really uses with the tokens that the router counts."""
        used = reading.kv_usage * (reading.kv_capacity or 0)
        beyond_tokens = max(used - replica.tokens, 0)
        if replica.has_plugin:  # every token is counted, so the rest is what sequences take anyway
            self.sequence_overhead = beyond_tokens / max(replica.sequences - reading.waiting, 1)
            self._uncounted = self._unwatched = 0
        else:
            self.sequence_overhead = 0.0
            self._uncounted = beyond_tokens
            self._unwatched = sum(1 for a in replica.attempts if not (a.watched or a.answering))
        started = replica.tokens - replica.prefill_tokens - replica.unseen_tokens
        # A request that the engine has preempted holds no memory. That looks like sharing, but the
        # request will need its memory again.
        preempted = reading.waiting > replica.unanswered
        self._unshared = min(used / started, 1.0) if started > 0 and not preempted else 1.0


def output_to_come(answer_lengths: TenantAverages, request: Request, written: int = 0) -> float:
    """Predict how many more tokens each sequence of a request will write.

    The guess is the length of its tenant's recent answers. `written` is what each sequence has
    written so far in this attempt.
    """
    limit = request.max_output_tokens
    usual = answer_lengths.get(request.tenant)
    if usual is None:
        usual = FIRST_OUTPUT_GUESS if limit is None else LONGEST_FIRST_OUTPUT_GUESS
    so_far = request.resumed_at + written
    overrun = OVERRUN_SHARE * so_far
    expected = usual - so_far if usual - so_far > overrun else overrun  # faster than `max`
    return expected if limit is None else max(min(expected, limit - written), 0)


def _learn_from_running(replica: Replica, answer_lengths: TenantAverages) -> None:
    """Raise a tenant's usual length if its running answers have outgrown it.

    The answers that have ended are the short ones, so they alone would overfill the engine.
    """
    written: dict[str, list[int]] = {}
    for attempt in replica.attempts:
        if attempt.output_tokens:
            request = attempt.request
            length = request.resumed_at + attempt.output_tokens // (request.sequences or 1)
            written.setdefault(request.tenant, []).append(length)
    for tenant, lengths in written.items():
        if len(lengths) >= MIN_RUNNING_ANSWERS:
            at_least = RUNNING_GROWTH * sum(lengths) / len(lengths)
            if at_least > (answer_lengths.get(tenant) or FIRST_OUTPUT_GUESS):
                answer_lengths.set(tenant, at_least)


def _outlook(attempt: Attempt, answer_lengths: TenantAverages) -> tuple[float, int, int]:
    """Return an attempt's (output to come for each sequence, tokens held now, sequences)."""
    request = attempt.request
    written = attempt.output_tokens
    to_come = output_to_come(answer_lengths, request, written // (request.sequences or 1))
    return to_come, attempt.input_tokens + written, request.sequences


def _peak(outlooks: Iterable[tuple[float, int, int]]) -> float:
    """Return the most tokens that attempts with these outlooks will hold at one time.

    All sequences grow at the same pace, so use peaks just before some attempt ends. At that moment
    only the attempts with at least as much to come are left, each grown by that much.
    """
    peak = 0.0
    held = sequences = 0
    for to_come, own_tokens, own_sequences in sorted(outlooks, reverse=True):
        held += own_tokens
        sequences += own_sequences
        use = held + sequences * to_come
        if use > peak:
            peak = use
    return peak


# The cap is what the engine prefills in this many latencies. With less, its steps are too small to
# be efficient. With more, a newcomer only waits longer.
CAP_LATENCIES = 6.0
CAP_TRANSITS = 3.0  # fewer, since time in transit is measured lately and not at its least
FIRST_CAP = 2048.0  # the cap until the engine has been seen under load
# With no more than this share of the cap left to do, a prompt of any length may follow.
NEARLY_DONE_SHARE = 0.18
# A sparse request, whose tenant has nothing else queued, may fill this many caps. It then seldom
# waits for another tenant's flood.
SPARSE_ALLOWANCE = 1.4
# A scheduler plugin puts urgent requests first by itself, so its engine may be kept better fed.
PLUGIN_ALLOWANCE = 3.0
BURST_SECONDS = 1.0  # a request that has waited longer than this is in an overload, not a burst
TRANSIT_WEIGHT = 0.1  # of one attempt, in the mean time in transit
RATE_MEMORY = 16  # how far back the rate looks, as a multiple of the time to a first token
# A rate that is too low explains a whole wait for a first token as prefill. The latency is then
# near 0, and the small cap that follows keeps the rate too low. So the latency is at least this
# share of that wait, or the time to prefill this many tokens if that is shorter.
MIN_LATENCY_SHARE = 0.5
MIN_LATENCY_TOKENS = 900
# The quickest first token is raised by this factor when even a request that went alone was far
# slower, since the engine itself must then have slowed.
QUICKEST_RISE = 1.02
# The time between probes, in latencies. It doubles after each probe, from the first to the longest.
FIRST_PROBE_INTERVAL = 8
LONGEST_PROBE_INTERVAL = 2048
MAX_PROBE_SECONDS = 120.0


class PrefillWindow:
    """Caps the prompt tokens that one engine has outstanding, as TCP's window caps bytes.

    The amount that keeps an engine fed is a small multiple of its rate times its latency:

    - The rate is the prompt tokens answered for each second in which any were outstanding.
    - The latency is the part of the quickest first token that was not spent on its own prefill.
      To it is added the recent time in transit, or a busy gateway would starve the engine.

    Both are measured, so the same multiple suits a small model or a large one, on a GPU or a CPU.

    Under steady load every first token has queued behind others, which hides the latency. So now
    and then the window lets the engine drain, and sends one request alone. That is a probe.
    """

    def __init__(self) -> None:
        self.cap = FIRST_CAP
        self.latency = math.inf
        self._rate = 0.0  # in tokens a second, or 0 until it has been measured

        # The attempts that await a first token, oldest first, each with its tokens to prefill.
        self._pending: dict[Attempt, int] = {}
        self._pending_sparse = 0  # how many of them are sparse
        self._last_progress = 0.0  # the last first token, or when the engine stopped being empty
        self._loaded = False  # whether, since it was empty, it has had enough work to show its rate

        # The rate is the ratio of these two sums, in which old samples fade.
        self._sampled_tokens = 0.0
        self._sampled_seconds = 0.0
        # The latency comes from the quickest first token, and the size of its prompt.
        self._quickest = math.inf
        self._quickest_tokens = 0
        self._transit = 0.0  # the mean of the attempts' own

        self._alone: Attempt | None = None  # the last attempt that was sent with none ahead of it
        self._alone_is_probe = False
        self._probed_at = -math.inf
        self._probe_latencies = FIRST_PROBE_INTERVAL

    def admits(self, request: Request, replica: Replica, now: float) -> bool:
        """Return whether a request's prompt may join those that are outstanding."""
        if self._is_closed_for_probe(request, now):
            return False
        remaining = self.remaining(replica.prefill_tokens, now)
        # An engine's step ends for all of its prompts at once. So a flood's long prompt must not
        # use this rule to join a sparse request, which it would delay.
        nearly_done = remaining <= NEARLY_DONE_SHARE * self.cap
        if nearly_done and (request.sparse or not self._pending_sparse):
            return True
        cap = self.cap * SPARSE_ALLOWANCE if request.sparse else self.cap
        if replica.has_plugin:
            cap = self.cap * PLUGIN_ALLOWANCE
        cached = replica.cached_tokens(request)
        if now - request.arrival < BURST_SECONDS:
            cap += cached  # waiting behind that many tokens is no worse than a cache miss elsewhere
        return remaining + request.input_tokens - cached <= cap

    def remaining(self, outstanding: int, now: float) -> float:
        """Return the `outstanding` tokens, less what the engine should have prefilled by now.

        Counting that progress lets the gate send more before the engine runs dry.
        """
        done = 0.0
        if self._pending:
            done = min(self._rate * (now - self._last_progress), self._max_assumed_progress())
        return max(outstanding - done, 0.0)

    def is_draining(self, now: float) -> bool:
        """Return whether `remaining` is still falling as time passes."""
        if not self._pending:
            return False
        return 0 <= self._rate * (now - self._last_progress) < self._max_assumed_progress()

    def on_dispatched(self, attempt: Attempt) -> None:
        if not self._pending:
            self._on_sent_alone(attempt)
        self._pending[attempt] = attempt.prefill_tokens
        if attempt.request.sparse:
            self._pending_sparse += 1
        if attempt.replica.prefill_tokens >= self.cap / 2:
            self._loaded = True

    def on_tokens(self, attempt: Attempt, now: float) -> None:
        """Learn the rate and the latency from an attempt's first token. Ignore its later ones."""
        tokens = self.remove(attempt)
        if tokens is None:
            return
        ttft = now - attempt.sent_at
        elapsed = now - self._last_progress
        self._last_progress = now
        if ttft <= 0:
            return
        self._update_quickest(ttft, tokens, alone=attempt is self._alone)
        if ttft > CAP_LATENCIES * self._quickest:
            self._loaded = True
        # An engine with little to do shows how much it was given, not how fast it is.
        if self._loaded:
            kept = math.exp(-elapsed / (RATE_MEMORY * ttft))
            self._sampled_tokens = self._sampled_tokens * kept + tokens
            self._sampled_seconds = self._sampled_seconds * kept + elapsed
        self._transit += (attempt.transit - self._transit) * TRANSIT_WEIGHT
        self._update_cap()

    def remove(self, attempt: Attempt) -> int | None:
        """Stop waiting for an attempt's first token. Return its prefill, if it was pending."""
        tokens = self._pending.pop(attempt, None)
        if tokens is not None and attempt.request.sparse:
            self._pending_sparse -= 1
        return tokens

    def _on_sent_alone(self, attempt: Attempt) -> None:
        """Start a busy spell with this attempt, which serves as the probe if one is due."""
        self._alone = attempt
        self._loaded = False
        self._last_progress = attempt.sent_at
        self._alone_is_probe = attempt.sent_at - self._probed_at >= self._probe_interval()
        if self._alone_is_probe:
            self._probed_at = attempt.sent_at
            self._probe_latencies = min(2 * self._probe_latencies, LONGEST_PROBE_INTERVAL)

    def _is_closed_for_probe(self, request: Request, now: float) -> bool:
        """Return whether a request must wait so that a probe can go alone.

        It waits while the engine drains, and then until the probe has had time to start its step.
        A sparse request is stopped later, and does not wait for the probe itself.
        """
        since_probe = now - self._probed_at
        if self._alone_is_probe and self._alone in self._pending:
            return not request.sparse and since_probe < self.latency / 2 < math.inf
        allowance = SPARSE_ALLOWANCE if request.sparse else 1.0
        return bool(self._pending) and since_probe > allowance * self._probe_interval()

    def _probe_interval(self) -> float:
        return min(self._probe_latencies * self.latency, MAX_PROBE_SECONDS)

    def _max_assumed_progress(self) -> float:
        """Cap the prefill presumed done before a first token shows it: the engine may be stuck."""
        oldest_prompt = next(iter(self._pending.values()))
        return max(oldest_prompt, self.cap)

    def _update_quickest(self, ttft: float, tokens: int, alone: bool) -> None:
        """Keep this first token if it shows the least latency so far."""
        if self._rate:
            is_quickest = self._latency_of(ttft, tokens) < self.latency
        else:
            is_quickest = ttft < self._quickest
        if is_quickest:
            self._quickest = ttft
            self._quickest_tokens = tokens
        elif alone and ttft > CAP_LATENCIES * self._quickest + tokens / (self._rate or math.inf):
            self._quickest *= QUICKEST_RISE

    def _latency_of(self, ttft: float, tokens: int) -> float:
        """Return the part of a wait for a first token that was not spent prefilling `tokens`."""
        floor = min(MIN_LATENCY_SHARE * ttft, MIN_LATENCY_TOKENS / self._rate)
        return max(ttft - tokens / self._rate, floor)

    def _update_cap(self) -> None:
        if self._sampled_tokens and self._sampled_seconds:
            self._rate = self._sampled_tokens / self._sampled_seconds
            self.latency = self._latency_of(self._quickest, self._quickest_tokens)
            self.cap = self._rate * (CAP_LATENCIES * self.latency + CAP_TRANSITS * self._transit)


# An engine has memory to spare below this share of its KV cache, with the waiting prompts counted.
SPARE_MEMORY_BELOW = 0.9
# A learned limit expires, because while the gate keeps to it, nothing waits to confirm it.
LEARNED_LIMIT_SECONDS = 60.0


class SequenceLimit:
    """Learns how many sequences one engine runs at once, where Sluice was not told.

    vLLM does not report its limit. The limit shows when the engine is decoding, prefills nothing,
    has memory to spare, and still leaves a request waiting from one reading to the next.
    """

    def __init__(self) -> None:
        self._learned = math.inf
        self._expires_at = -math.inf
        self._suspected_at = -math.inf  # the last reading's time, if it suggested a limit
        self._output_then = 0  # the output of the running attempts at that reading

    def of(self, replica: Replica, now: float) -> float:
        """Return the replica's configured limit, or else the learned one, or else infinity."""
        return replica.max_sequences or (self._learned if now < self._expires_at else math.inf)

    def on_reading(self, replica: Replica, reading: Reading) -> None:
        if replica.max_sequences or not _waits_despite_spare_memory(replica, reading):
            self._suspected_at = -math.inf
            return
        running = [attempt for attempt in replica.attempts if attempt.answering]
        oldest_waiting = next(attempt for attempt in replica.attempts if not attempt.answering)
        output = sum(attempt.output_tokens for attempt in running)
        if oldest_waiting.sent_at < self._suspected_at and output > self._output_then:
            self._learned = sum(attempt.request.sequences for attempt in running)
            self._expires_at = reading.at + LEARNED_LIMIT_SECONDS
        self._suspected_at = reading.at
        self._output_then = output


def _waits_despite_spare_memory(replica: Replica, reading: Reading) -> bool:
    """Return whether the engine has started none of its unanswered requests, though they fit."""
    all_waiting = reading.waiting - reading.deferred >= replica.unanswered > 0
    needed = reading.kv_usage + replica.prefill_tokens / (reading.kv_capacity or math.inf)
    return all_waiting and needed < SPARE_MEMORY_BELOW
