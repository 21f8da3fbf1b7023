"""The whole simulator, default policies included, against vLLM serving an 8B Llama on one H100."""

import pytest

from serving.simulation import Request, simulate, summarise
from tests.serving.simulation.configs import config


@pytest.mark.parametrize(
    ("rate", "lengths", "measured"),
    [(8, (547, 248), 1.893), (20, (547, 248), 2.278), (4, (1034, 1448), 22.753)],
)
@pytest.mark.slow
def test_steady_load(rate, lengths, measured):
    """github.com/inference-sim/sim-to-real-accuracy-validation at 15bb1de, runs 16 and 46.

    They appear to reuse some 45 prompts. The step model's fixed costs were matched to these runs.
    """
    workload = [
        Request(number / rate, *lengths, prefix_ids=(number % 45,), tokens_per_id=lengths[0])
        for number in range(600)
    ]
    run = simulate(config(engine={"max-num-seqs": 128, "max-num-batched-tokens": 2048}), workload)
    assert summarise(run.results[300:450]).latency_mean == pytest.approx(measured, rel=0.1)


def test_a_burst_of_cold_prompts():
    """Argonne's LLM-Inference-Bench, on an older and slower vLLM."""
    run = simulate(config(), [Request(0, 1024, 1)] * 16)
    assert run.duration == pytest.approx(0.426, rel=0.2)
