"""Reads the few lines that matter out of vLLM's `/metrics`, which runs to 100 KB."""

import re
from collections import defaultdict

from policies import Reading

_WAITING, _KV_USAGE = b"num_requests_waiting", b"kv_cache_usage_perc"
_WORK = (b"prompt_tokens_total", b"generation_tokens_total", _KV_USAGE)
_SAMPLE = re.compile(
    rb"\nvllm:(%b)(?:\{.*\})? +(\d+\.?\d*(?:[eE][+-]?\d+)?)" % b"|".join((_WAITING, *_WORK))
)
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_NUMERIC_LABEL = re.compile(rb'(\w+)="(\d{1,18})"')


def parse_metrics(text: bytes, at: float) -> tuple[Reading | None, tuple[float, ...]]:
    """The reading, and figures that change for as long as the engine gets any work done."""
    text = b"\n" + text
    samples = defaultdict(list)  # a data-parallel server has a sample for each of its engines
    for name, value in _SAMPLE.findall(text):
        if (number := float(value)) < 2**63:
            samples[name].append(number)
    work = tuple(sum(samples[name]) for name in _WORK)
    if not (waiting := samples[_WAITING]):
        return None, work
    kv_usage = sum(samples[_KV_USAGE]) / (len(samples[_KV_USAGE]) or 1)
    capacity = sum(_kv_capacity(labels) for labels in _CACHE_INFO.findall(text))
    return Reading(at, round(sum(waiting)), kv_usage, capacity or None), work


def _kv_capacity(labels: bytes) -> int:
    info = {name: int(value) for name, value in _NUMERIC_LABEL.findall(labels)}
    blocks = info.get(b"num_gpu_blocks", 0) * info.get(b"block_size", 0)
    return info.get(b"kv_cache_size_tokens", blocks)
