"""The step model against published measurements of vLLM serving an 8B Llama on one H100."""

from collections import deque
from statistics import mean

import pytest

from serving.simulated.scheduler import FRONT_END_MS, Scheduler, SchedulerLimits, Sequence


def latencies_ms(scheduler, arrivals):
    """Run (time, sequence) pairs in virtual time, and return each one's end-to-end latency."""
    pending, now, ended = deque(arrivals), 0.0, {}
    while len(ended) < len(arrivals):
        while pending and pending[0][0] <= now:
            scheduler.add(pending.popleft()[1])
        if step := scheduler.begin_step():
            now += step.ms
            ended |= {sequence: now for sequence in scheduler.end_step(step) if sequence.ended}
        else:
            now = pending[0][0]
    return [FRONT_END_MS + ended[sequence] - arrived for arrived, sequence in arrivals]


@pytest.mark.parametrize(
    ("per_second", "prompt_tokens", "output_tokens", "measured_ms"),
    [(8, 547, 248, 1893), (20, 547, 248, 2278), (4, 1034, 1448, 22_753)],
)
def test_steady_load(per_second, prompt_tokens, output_tokens, measured_ms):
    """github.com/inference-sim/sim-to-real-accuracy-validation at 15bb1de, runs 16 and 46.

    They appear to reuse some 45 prompts, so the prompts are cached. The model's fixed costs were
    matched to these runs: this guards the fit, and is no independent check of it.
    """

    def request(number):
        hashes = [(number % 45, block) for block in range(prompt_tokens // 16)]
        return number * 1000 / per_second, Sequence(prompt_tokens, output_tokens, hashes)

    scheduler = Scheduler(SchedulerLimits(max_num_seqs=128, max_num_batched_tokens=2048))
    latencies = latencies_ms(scheduler, [request(number) for number in range(600)])
    assert mean(latencies[300:450]) == pytest.approx(measured_ms, rel=0.1)


def test_a_burst_of_cold_prompts():
    """Argonne's LLM-Inference-Bench: 16 prompts of 1,024 tokens, on an older and slower vLLM."""
    latencies = latencies_ms(
        Scheduler(SchedulerLimits()), [(0, Sequence(1024, 1)) for _ in range(16)]
    )
    assert max(latencies) == pytest.approx(426, rel=0.2)
