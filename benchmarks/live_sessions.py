"""Sessions whose contexts outgrow the KV cache of real vLLM, with no gate and with the defaults.

    python -m benchmarks.live_sessions [--sessions 12]

Each session sends its whole context and a little more, reads the answer, pauses, and goes on. Both
configs run on one engine on CPU, each with prompts of its own. The engine has two layers of random
weights, so that it reads quickly; its scheduler and its cache are the real ones. The figures are
of the second half of each run, since a session is held only once it has come back twice.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.live_flood import ENGINE, ENGINE_ENV, SETUPS, routed
from benchmarks.processes import free_port, started
from benchmarks.targets.setups import Setup
from router.api.handle import HandleApi

BLOCK_TOKENS = 32
NEW_TOKENS = 2  # that each turn adds to its context
ANSWER_TOKENS = 2
TOKEN_IDS = range(100, 40_000)


@dataclass
class Turn:
    """One request of a session."""

    sent_at: float
    prompt_tokens: int
    ttft: float | None = None
    cached_tokens: int | None = None  # as the engine counted them, once it has answered
    refused: bool = False
    ended_at: float | None = None


async def take_turn(api: HandleApi, session: str, prompt: list[int], turn: Turn) -> None:
    body = {"model": "chat", "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    body["stream_options"] = {"include_usage": True}
    try:
        async for chunk in await api.stream_completions(body, session=session):
            turn.ttft = turn.ttft or time.monotonic() - turn.sent_at
            if usage := chunk.get("usage"):
                details = usage.get("prompt_tokens_details") or {}
                turn.cached_tokens = details.get("cached_tokens", 0)
    except RuntimeError:
        turn.refused = True
    turn.ended_at = time.monotonic()


async def converse(
    api: HandleApi, session: str, options: argparse.Namespace, turns: list[Turn]
) -> None:
    """Take turns until cancelled, and add each to `turns` as it is sent."""
    draw = random.Random(session)
    prompt = draw.choices(TOKEN_IDS, k=options.context)
    while True:
        turns.append(turn := Turn(time.monotonic(), len(prompt)))
        await take_turn(api, session, prompt, turn)
        await asyncio.sleep(options.pause * draw.uniform(0.5, 1.5))
        prompt = prompt + draw.choices(TOKEN_IDS, k=NEW_TOKENS)


def summary(turns: list[Turn], seconds: float) -> str:
    """Return figures of the last `seconds`. The longest wait includes turns that still wait."""
    now = time.monotonic()
    turns = [turn for turn in turns if (turn.ended_at or now) > now - seconds]
    answered = [turn for turn in turns if turn.cached_tokens is not None]
    if not answered:
        return "no turn was answered; raise --seconds"
    cached = sum(turn.cached_tokens or 0 for turn in answered)
    longest = max(turn.ttft or now - turn.sent_at for turn in turns if not turn.refused)
    return (
        f"{cached / sum(turn.prompt_tokens for turn in answered):.0%} cached; "
        f"{len(answered) / seconds:.2f} turns/s; "
        f"TTFT median {statistics.median(turn.ttft or 0 for turn in answered):.2f} s, "
        f"longest {longest:.1f} s; {sum(turn.refused for turn in turns)} refused; "
        f"load average {os.getloadavg()[0]:.1f}"
    )


async def run(url: str, setup: Setup, options: argparse.Namespace) -> str:
    turns: list[Turn] = []
    async with routed(url, setup) as api:
        tasks = [
            asyncio.create_task(converse(api, f"{setup.name} {number}", options, turns))
            for number in range(options.sessions)
        ]
        await asyncio.sleep(options.seconds)
        line = summary(turns, options.seconds / 2)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return line


@contextlib.contextmanager
def vllm_engine(options: argparse.Namespace) -> Iterator[str]:
    """Run vLLM on CPU with a small cache, and give its URL once it is healthy."""
    port = free_port()
    command = [sys.executable, "-m", "serving.replica.vllm_serve", options.model, *ENGINE]
    command += ["--port", port, "--load-format", "dummy"]
    command += ["--hf-overrides", '{"num_hidden_layers": 2}']
    command += ["--block-size", BLOCK_TOKENS, "--max-num-batched-tokens", 1024]
    command += ["--num-gpu-blocks-override", options.cache // BLOCK_TOKENS]
    command += ["--scheduler-plugin", "--enable-prompt-tokens-details"]
    in_one_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # so that no worker spins beside it
    with started(command, port, ENGINE_ENV | in_one_process | os.environ) as server:
        server.wait_for("/health")
        yield server.url


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--seconds", type=float, default=80, help="how long each config is run")
    flags.add_argument("--sessions", type=int, default=12)
    flags.add_argument("--context", type=int, default=640, help="tokens of a first prompt")
    flags.add_argument("--cache", type=int, default=5120, help="tokens of the engine's KV cache")
    flags.add_argument("--pause", type=float, default=0.25, help="mean seconds between turns")
    options = flags.parse_args()
    with vllm_engine(options) as url:
        for setup in SETUPS:
            print(f"{setup.name:>8}: {asyncio.run(run(url, setup, options))}", flush=True)


if __name__ == "__main__":
    main()
