"""Reads the few lines that matter out of vLLM's `/metrics`, which runs to 100 KB."""

import contextlib
import math
import re
from collections import defaultdict

from policies import Reading

# Of one engine. Anything beyond these was garbled on its way.
MOST_WAITING = 2**20
CAPACITIES = range(16, 2**32)

_WAITING, _KV_USAGE = b"num_requests_waiting", b"kv_cache_usage_perc"
_WORK = (b"prompt_tokens_total", b"generation_tokens_total", _KV_USAGE)
_SAMPLE = re.compile(rb"\nvllm:(%b)(?:\{.*\}|(?=\s))[ \t]*(\S*)" % b"|".join((_WAITING, *_WORK)))
_DEFERRED = b'reason="deferred"'
_BY_REASON = re.compile(rb"\nvllm:num_requests_waiting_by_reason\{(.*)\}[ \t]*(\S*)")
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_NUMERIC_LABEL = re.compile(rb'\b(\w++)="(\d{1,18})"')


def parse_metrics(text: bytes, at: float) -> tuple[Reading | None, tuple[float, ...]]:
    """The reading, and figures that change for as long as the engine gets any work done.

    One impossible figure spoils the whole reading, and the gates go by the ledger.
    """
    text = b"\n" + text
    samples = defaultdict(list)  # a data-parallel server has a sample for each of its engines
    for name, value in _SAMPLE.findall(text):
        samples[name].append(_number(value))
    work = tuple(sum(n for n in samples[name] if 0 <= n < 2**63) for name in _WORK)
    waiting, usages = samples[_WAITING], samples[_KV_USAGE]
    deferred = [_number(n) for labels, n in _BY_REASON.findall(text) if _DEFERRED in labels]
    possible = all(0 <= n <= MOST_WAITING for n in waiting + deferred)
    possible &= all(0 <= n <= 1 for n in usages)
    if not (waiting and possible):
        return None, work
    # With a capacity and no usage, the cache would be taken for empty.
    cache = (sum(usages) / len(usages), _capacity(text)) if usages else (0.0, None)
    return Reading(at, round(sum(waiting)), *cache, round(min(sum(deferred), sum(waiting)))), work


def _number(written: bytes) -> float:
    with contextlib.suppress(ValueError):
        return float(written)
    return math.nan


def _capacity(text: bytes) -> int | None:
    engines = _CACHE_INFO.findall(text)
    each = [_kv_capacity(labels, len(engines)) for labels in engines]
    return sum(each) if each and all(tokens in CAPACITIES for tokens in each) else None


def _kv_capacity(labels: bytes, engines: int) -> int:
    """One engine's. vLLM gives each its own tokens, but the blocks of them all."""
    info = {name: int(value) for name, value in _NUMERIC_LABEL.findall(labels)}
    blocks = info.get(b"num_gpu_blocks", 0) * info.get(b"block_size", 0)
    return info.get(b"kv_cache_size_tokens", blocks // engines)
