"""How long vLLM takes to serve Llama-3.1-8B, in 16 bits, on one H100 80 GB.

The costs of a token follow from the hardware. The two fixed costs were matched by hand to
published runs (github.com/inference-sim/sim-to-real-accuracy-validation, runs 16 and 46).
"""

STEP_MS = 7.0
# 14 GFLOP a token, at about 670 TFLOP/s.
TOKEN_MS = 0.021
# 128 KiB of KV a token, read at 3.3 TB/s.
CONTEXT_TOKEN_MS = 4.0e-5
# 0.52 MFLOP a pair of tokens, at about 500 TFLOP/s. No measurement checks this one.
TOKEN_PAIR_MS = 1.0e-6
# HTTP and tokenising: once a request, before the scheduler sees it.
FRONT_END_MS = 14.0


def step_ms(tokens: int, decode_context: int, prefill_pairs: float) -> float:
    """A step pays for each token computed, the KV its decodes read, and its prefills' attention."""
    return (
        STEP_MS
        + TOKEN_MS * tokens
        + CONTEXT_TOKEN_MS * decode_context
        + TOKEN_PAIR_MS * prefill_pairs
    )
