"""Checks that real vLLM, on CPU, is nearly as fast through Sluice as it is directly."""

import argparse
import contextlib
import json
import statistics
import sys
import uuid
from contextlib import AbstractContextManager

from benchmarks.processes import Server, free_port, started
from benchmarks.relay.report import Finding, median_and_range

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIN_THROUGHPUT_RATIO = 0.97
REQUESTS = 32
TOKENS = 32  # in each answer

_ENGINE = f"""-m vllm.entrypoints.openai.api_server --model {MODEL} --host 127.0.0.1
    --enforce-eager --dtype float32 --max-model-len 2048"""
_ENGINE_ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}
_LOAD = f"""--backend openai-chat --endpoint /v1/chat/completions --model {MODEL}
    --dataset-name random --random-input-len 64 --random-output-len {TOKENS} --ignore-eos
    --max-concurrency 16 --disable-tqdm"""


def engine() -> AbstractContextManager[Server]:
    port = free_port()
    return started([sys.executable, *_ENGINE.split(), "--port", port], port, _ENGINE_ENV)


def measure(sluice: Server, vllm: Server, rounds: int) -> Finding:
    """Run the same load through Sluice and directly, in turn, and compare the throughput."""
    vllm.wait_for("/health")
    sluice.wait_for("/ready")
    _tokens_a_second(vllm, requests=4)  # a warm-up
    ours: list[float] = []
    direct: list[float] = []
    for number in range(rounds):
        for rates, server in [(ours, sluice), (direct, vllm)][:: -1 if number % 2 else 1]:
            rates.append(_tokens_a_second(server, REQUESTS))
    ratio = statistics.mean(ours) / statistics.mean(direct)
    text = (
        f"Real vLLM: {median_and_range(ours)} tokens a second "
        f"against {median_and_range(direct)} direct, {ratio:.1%}"
    )
    return Finding(text, ratio >= MIN_THROUGHPUT_RATIO)


def _tokens_a_second(server: Server, requests: int) -> float:
    """Return the output throughput that `vllm bench serve` measures.

    It is called in this process, so that its slow import is paid only once.
    """
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser: argparse.ArgumentParser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    salt = json.dumps({"cache_salt": uuid.uuid4().hex})  # the same prompts, none of them cached
    flags = ["--base-url", server.url, "--num-prompts", str(requests), "--extra-body", salt]
    with contextlib.redirect_stdout(sys.stderr):
        result = serve.main(parser.parse_args([*_LOAD.split(), *flags]))
    if result["total_output_tokens"] != requests * TOKENS:
        raise RuntimeError(f"Not every answer from {server.url} was whole.")
    return float(result["output_throughput"])
