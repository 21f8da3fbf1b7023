"""vLLM's requests and its scheduler, as the `arbiter` reads them. Nothing here changes either."""

import functools
from collections import Counter
from typing import Any

from router.engine_protocol import Rank


class RequestJob:
    """One of vLLM's requests, as an `arbiter.Job`."""

    __slots__ = ("prompt_tokens", "rank", "request", "waiting_since")

    def __init__(self, request: Any, rank: Rank, now: float) -> None:
        self.request = request
        self.rank = rank
        self.prompt_tokens: int = request.num_prompt_tokens
        self.waiting_since = now

    @property
    def length(self) -> int:
        return int(self.request.num_tokens)

    @property
    def computed(self) -> int:
        return int(self.request.num_computed_tokens)

    @property
    def preemptions(self) -> int:
        return int(self.request.num_preemptions)

    @property
    def adapter(self) -> int | None:
        lora = self.request.lora_request
        return lora.lora_int_id if lora else None


class EngineView:
    """vLLM's scheduler between two steps, as an `arbiter.Engine`. It is valid until the next."""

    def __init__(self, scheduler: Any, jobs: dict[str, RequestJob]) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.kv_cache_manager
        self._jobs = jobs

    @functools.cached_property
    def running(self) -> list[RequestJob]:
        return [self._jobs[request.request_id] for request in self._scheduler.running]

    @functools.cached_property
    def waiting(self) -> list[RequestJob]:
        queues = self._scheduler.kv_holding_waiting, self._scheduler.waiting
        return [self._jobs[request.request_id] for queue in queues for request in queue]

    @property
    def max_sequences(self) -> int:
        # A session that waits for more input is not running, but it keeps its slot.
        idle_sessions = self._scheduler.num_waiting_for_streaming_input
        return max(int(self._scheduler.max_num_active_reqs - idle_sessions), 1)

    @property
    def max_step_tokens(self) -> int:
        return int(self._scheduler.max_num_scheduled_tokens)

    @property
    def kv_capacity(self) -> int:
        """Its size in tokens. An encoder has no KV cache, so only its slots limit it."""
        tokens = self._scheduler.cache_config.kv_cache_size_tokens
        return int(tokens or self.max_sequences * self._scheduler.max_model_len)

    @property
    def kv_usage(self) -> float:
        return float(self._cache.usage)

    @property
    def spare_blocks(self) -> int:
        """The free blocks, less those that running jobs are about to take.

        With a KV connector, a victim's blocks are freed a step late. They count as free at once,
        or one newcomer would preempt again and again.
        """
        deferred = sum(_unshared(blocks) for _, blocks in self._scheduler.deferred_frees)
        wanted = sum(map(self._blocks_wanted_by, self.running))
        return int(self._cache.block_pool.get_num_free_blocks()) + deferred - wanted

    def blocks_to_start(self, job: RequestJob) -> int | None:
        request = job.request
        if not self._waits_for_room(job):
            return None
        if request.num_computed_tokens:  # it holds blocks that a connector has filled
            return int(self._scheduler._request_remaining_blocks(request))
        hit, hit_tokens, _ = self._cache.get_computed_blocks(request)
        blocks = self._cache.coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=job.length + self._scheduler.num_lookahead_tokens,
            new_computed_blocks=hit.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=hit_tokens,
            num_local_computed_tokens=hit_tokens,
            num_tokens_main_model=job.length,
            apply_admission_cap=True,
            prefill_end=max(job.prompt_tokens, job.length - 1),
        )
        return int(blocks + self._cache.watermark_blocks)

    def blocks_freed_by(self, job: RequestJob) -> int:
        groups = self._cache.get_blocks(job.request.request_id).blocks
        return sum(map(_unshared, groups)) + self._blocks_wanted_by(job)

    def within_adapter_slots(self, jobs: list[RequestJob]) -> list[RequestJob]:
        """Return those of these waiting jobs that can run beside every running one.

        vLLM counts only the adapters in the step at hand. Beside a job that sits the step out it
        would start one adapter too many, and die in the next step.
        """
        if not self._scheduler.lora_config:
            return jobs
        adapters = set(self._running_adapters)
        for job in jobs:
            if job.adapter and len(adapters) < self._scheduler.lora_config.max_loras:
                adapters.add(job.adapter)
        return [job for job in jobs if not job.adapter or job.adapter in adapters]

    @functools.cached_property
    def _running_adapters(self) -> set[int]:
        return {job.adapter for job in self.running if job.adapter}

    @functools.cached_property
    def _block_sizes(self) -> Counter[int]:
        """How many of the cache's groups of layers have blocks of each size."""
        return Counter(group.block_size for group in self._cache.coordinator.single_type_managers)

    def _blocks_wanted_by(self, job: RequestJob) -> int:
        """Return the blocks that a running job lacks for its prompt, or for its next tokens."""
        request = job.request
        if request.is_prefill_chunk:
            return int(self._scheduler._request_remaining_blocks(request))
        ahead = len(request.spec_token_ids) + self._scheduler.num_lookahead_tokens
        wanted = 0
        for size, groups in self._block_sizes.items():
            if -request.num_computed_tokens % size <= ahead:
                wanted += groups
        return wanted

    def _waits_for_room(self, job: RequestJob) -> bool:
        """Return whether vLLM would start a waiting job, given a slot and blocks."""
        request = job.request
        if request.num_stale_output_tokens and not request.drop_stale_output:
            return False  # it was preempted, and its last step has yet to return
        if not self.within_adapter_slots([job]):
            return False
        match request.status.name:
            case "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR":
                grammar = request.structured_output_request.grammar
                return grammar is not None and not isinstance(grammar, Exception)
            case "WAITING_FOR_REMOTE_KVS":
                return request.request_id in self._scheduler.finished_recving_kv_req_ids
            case status:
                return status in ("WAITING", "PREEMPTED")


def _unshared(blocks: list[Any]) -> int:
    """Count the blocks that have one holder. A null block only marks a place outside a window."""
    return sum(block.ref_cnt == 1 and not block.is_null for block in blocks)
