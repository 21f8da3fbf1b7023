"""What the scheduler plugin reports of vLLM's prefix cache. Nothing here changes the cache."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from router.engine_protocol import EngineReport
from serving.cache_watch import CacheWatch
from serving.replica.engine_view import RequestJob

logger = logging.getLogger(__name__)


class CacheView:
    """Runs a `CacheWatch` on one vLLM scheduler.

    After its first exception it reports nothing more, and the rest of the plugin goes on.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._watch: CacheWatch[bytes] | None = None
        self._offloaded_share = 0.0
        with self._guard():
            self._offloaded_share = _cpu_blocks(scheduler.connector) / self._pool.num_gpu_blocks
            # What a larger cache in CPU memory still has is nearly as good as cached.
            if self._offloaded_share <= 1:
                self._watch = self._new_watch()

    def started(self, job: RequestJob) -> None:
        if self._watch:
            self._watch.started(job.rank.request)

    def ended(self, job: RequestJob) -> None:
        if self._watch:
            with self._guard():
                # A hash covers all that is before it, so a block has that of its last piece.
                pieces = self._scheduler.block_size // self._pool.hash_block_size
                blocks = job.request.block_hashes[pieces - 1 :: pieces]
                self._watch.ended(job.rank.request, job.prompt_tokens, blocks)

    def add_to(self, report: EngineReport, now: float) -> None:
        report.offload_tokens = int(self._offloaded_share * report.kv_capacity)
        if self._watch:
            with self._guard():
                report.evicted = self._watch.evictions(now, not self._scheduler.running)

    @property
    def _pool(self) -> Any:
        return self._scheduler.kv_cache_manager.block_pool

    def _new_watch(self) -> CacheWatch[bytes] | None:
        """Watch a group of layers with full attention. Others keep only some of their blocks."""
        from vllm.v1.kv_cache_interface import FullAttentionSpec

        scheduler = self._scheduler
        find = self._pool.get_cached_block
        for index, group in enumerate(scheduler.kv_cache_config.kv_cache_groups):
            if isinstance(group.kv_cache_spec, FullAttentionSpec):
                watched = [index]
                break
        else:
            return None
        return CacheWatch(lambda block: find(block, watched), scheduler.block_size)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._watch = None
            logger.exception("Sluice cannot watch this engine's prefix cache, and will guess")


def _cpu_blocks(connector: Any) -> int:
    """Return how many blocks a KV connector keeps in CPU memory, if it is one of vLLM's own."""
    match type(connector).__name__:
        case "MultiConnector":
            return max(map(_cpu_blocks, connector.sub_connectors), default=0)
        case "OffloadingConnector":
            offloader = connector.connector_scheduler
            cpu_tier = getattr(offloader.manager, "primary_tier", offloader.manager)
            return int(cpu_tier._num_chunks * offloader.config.blocks_per_chunk)
        case "SimpleCPUOffloadConnector" if connector.scheduler_manager:
            return int(connector.scheduler_manager.num_cpu_blocks)
    return 0
