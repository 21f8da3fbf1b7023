"""Picks the few lines that matter out of vLLM's `/metrics`, which runs to 100 KB."""

import contextlib
import math
import re
from collections import defaultdict

from policies import Reading

# What one engine can plausibly report. Anything beyond these was garbled on its way.
MAX_WAITING = 2**20
KV_CAPACITIES = range(16, 2**32)

_WAITING = b"num_requests_waiting"
_KV_USAGE = b"kv_cache_usage_perc"
_ACTIVITY = (b"prompt_tokens_total", b"generation_tokens_total", _KV_USAGE)
_BY_REASON = b"num_requests_waiting_by_reason"
_CACHE_INFO = b"cache_config_info"
_SAMPLE = re.compile(
    rb"\nvllm:(%b)(?:\{(.*)\}|(?=\s))[ \t]*(\S*)"
    % b"|".join((_WAITING, _BY_REASON, _CACHE_INFO, *_ACTIVITY))
)
_DEFERRED = b'reason="deferred"'
_NUMERIC_LABEL = re.compile(rb'\b(\w++)="(\d{1,18})"')


def parse_metrics(text: bytes, at: float) -> tuple[Reading | None, tuple[float, ...]]:
    """Return a page's reading, and figures that keep changing while the engine gets work done.

    One impossible figure spoils the whole reading. The gates then go by the router's own counts.
    """
    samples = defaultdict(list)  # a data-parallel server has a sample for each of its engines
    caches = []
    for name, labels, value in _SAMPLE.findall(b"\n" + text):
        if name == _CACHE_INFO:
            caches.append(labels)
        elif name != _BY_REASON or _DEFERRED in labels:
            samples[name].append(_number(value))
    activity = tuple(sum(n for n in samples[name] if 0 <= n < 2**63) for name in _ACTIVITY)

    waiting = samples[_WAITING]
    usages = samples[_KV_USAGE]
    deferred = samples[_BY_REASON]
    counts_possible = all(0 <= n <= MAX_WAITING for n in waiting + deferred)
    usages_possible = all(0 <= n <= 1 for n in usages)
    if not (waiting and counts_possible and usages_possible):
        return None, activity

    kv_usage = sum(usages) / len(usages) if usages else 0.0
    # With a capacity and no usage, the cache would be taken for empty.
    kv_capacity = _total_capacity(caches) if usages else None
    total_deferred = round(min(sum(deferred), sum(waiting)))
    return Reading(at, round(sum(waiting)), kv_usage, kv_capacity, total_deferred), activity


def _number(written: bytes) -> float:
    with contextlib.suppress(ValueError):
        return float(written)
    return math.nan


def _total_capacity(caches: list[bytes]) -> int | None:
    """Return the tokens that the KV caches of all a server's engines hold, if that is known."""
    each = [_engine_capacity(labels, len(caches)) for labels in caches]
    return sum(each) if each and all(tokens in KV_CAPACITIES for tokens in each) else None


def _engine_capacity(labels: bytes, engines: int) -> int:
    """Return one engine's KV capacity. vLLM gives each its own tokens, but the blocks of all."""
    info = {name: int(value) for name, value in _NUMERIC_LABEL.findall(labels)}
    in_all_blocks = info.get(b"num_gpu_blocks", 0) * info.get(b"block_size", 0)
    return info.get(b"kv_cache_size_tokens", in_all_blocks // engines)
