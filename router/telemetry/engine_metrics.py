"""Serves the engines' own figures, since a scraper knows neither their ports nor their keys.

They are picked, at each scrape, out of the page that the Router last read from each engine.
"""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.engines.monitor import Engines
from router.telemetry.metric_families import Labels, counter, gauge

_KV_USAGE = "kv_cache_usage_perc"
# By vLLM's name: ours after `sluice_replica_`, and the meaning.
_FIGURES = {
    "num_requests_running": ("running", "Requests that the engine is running."),
    "num_requests_waiting": ("waiting", "Requests in the engine's own queue."),
    _KV_USAGE: ("kv_usage", "The share of the engine's KV cache in use."),
    "prompt_tokens_total": ("input_tokens", "Prompt tokens that the engine has read."),
    "generation_tokens_total": ("output_tokens", "Tokens that the engine has written."),
    "num_preemptions_total": ("preemptions", "Sequences that the engine has preempted."),
    "prefix_cache_queries_total": ("cache_queried_tokens", "Tokens sought in the prefix cache."),
    "prefix_cache_hits_total": ("cache_hit_tokens", "Tokens found in the prefix cache."),
}
_SAMPLE = re.compile(rf"\nvllm:({'|'.join(_FIGURES)})(?:\{{.*\}}|(?=\s))[ \t]*(\S*)".encode())


class EngineMetrics(Collector):
    """One series for each replica. An engine that does not give a figure has no series for it."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        # In a restart two engines may share a name, and the newer comes last.
        pages = {
            (engine.backend.model, engine.backend.endpoint.name): self._engines.metrics_page(
                engine.id
            )
            for engine in self._engines
        }
        figures_in = functools.cache(_figures_in)  # so that each is parsed once, when it is written

        def series(theirs: str) -> Iterator[tuple[Labels, float]]:
            for labels, page in pages.items():
                if (value := figures_in(page).get(theirs)) is not None:
                    yield labels, value

        for theirs, (ours, meaning) in _FIGURES.items():
            family = counter if theirs.endswith("_total") else gauge
            yield family(f"sluice_replica_{ours}", meaning, ("model", "replica"), series(theirs))


def _figures_in(page: bytes) -> dict[str, float]:
    """Return a page's figures, over all the engines of a data-parallel server."""
    samples = defaultdict(list)
    for name, written in _SAMPLE.findall(b"\n" + page):
        with contextlib.suppress(ValueError):
            if 0 <= (value := float(written)) < math.inf:
                samples[name.decode()].append(value)
    return {
        name: sum(values) / (len(values) if name == _KV_USAGE else 1)
        for name, values in samples.items()
    }
