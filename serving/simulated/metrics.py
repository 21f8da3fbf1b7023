"""The metrics that a router reads, under vLLM's names and labels."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from serving.simulated.scheduler import Scheduler


class EngineMetrics(Collector):
    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self._scheduler = scheduler
        self._labels = {"engine": "0", "model_name": model_name}

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    def collect(self) -> Iterator[Metric]:
        scheduler, totals, labels = self._scheduler, self._scheduler.totals, self._labels
        yield _gauge("num_requests_running", len(scheduler.running), labels)
        yield _gauge("num_requests_waiting", len(scheduler.waiting), labels)
        yield _gauge("kv_cache_usage_perc", scheduler.pool.usage, labels)
        yield _gauge("cache_config_info", 1, self._cache_config())
        yield _counter("prompt_tokens", totals.prompt_tokens, labels)
        yield _counter("generation_tokens", totals.generated_tokens, labels)
        yield _counter("request_success", totals.finished, labels | {"finished_reason": "length"})
        yield _counter("num_preemptions", totals.preemptions, labels)
        yield _counter("prefix_cache_queries", totals.queried_tokens, labels)
        yield _counter("prefix_cache_hits", totals.hit_tokens, labels)

    def _cache_config(self) -> dict[str, str]:
        limits = self._scheduler.limits
        return {
            "engine": "0",
            "block_size": str(limits.block_size),
            "num_gpu_blocks": str(limits.num_blocks),
            "kv_cache_size_tokens": str(limits.kv_tokens),
            "enable_prefix_caching": str(limits.prefix_caching),
        }


def _gauge(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _counter(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = CounterMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
