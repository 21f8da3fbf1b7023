"""vLLM's real schedulers with the plugin, driven by a stand-in model runner in virtual time.

The stand-in keeps tokens where a model would keep their KV, and finds them again through the block
ids that the scheduler sends. So an answer is right only if its blocks were.
"""

import copy
import functools
import json
import os
import tempfile
import zlib
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.v1 import base as connectors
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from router.engine_protocol import RANK_HEADER
from serving.arbiter import Arbiter
from serving.replica.scheduler import with_plugin
from serving.replica.scheduler_plugin import SchedulerPlugin
from serving.simulated.scheduler import step_ms

BLOCK = 16
DRAFTS = 2
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MODEL |= {"max_position_embeddings": 4096, "num_hidden_layers": 1}
SLOWDOWN = 10  # of each token, so that prompts of a few hundred are worth pacing


def step_seconds(tokens, context, pairs):
    return step_ms(tokens * SLOWDOWN, context, pairs) / 1000


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 251


def answer(prompt, length):
    """Return the output that the stand-in model gives when nothing disturbs it."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@dataclass(frozen=True)
class Setup:
    """The size of an engine, and which of vLLM's features it uses."""

    slots: int = 4
    blocks: int = 96
    step_tokens: int = 512
    is_async: bool = False
    in_flight: int = 2  # steps at once, if it is async; a pipeline has more
    policy: str = "fcfs"
    prefix_caching: bool = True
    chunked: bool = True
    max_loras: int = 0
    drafts: bool = False
    connector: bool = False
    cpu_blocks: int = 0  # for vLLM's own offloading, which `Runner` does not carry out
    second_group: str | None = None  # "window" or "mamba"


@functools.cache
def _default_config():
    environment = dict(os.environ)  # vLLM sets variables that other tests' engines would inherit
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        model = configs.ModelConfig(folder, skip_tokenizer_init=True, dtype="float32")
        config = configs.VllmConfig(model_config=model)
    os.environ.clear()
    os.environ.update(environment)
    init_none_hash(sha256)
    register_all_kvcache_specs(config)
    return config


def scheduler_arguments(setup):
    """Return what vLLM's engine core would give its scheduler."""
    config = copy.copy(_default_config())
    limits = config.scheduler_config = copy.copy(config.scheduler_config)
    limits.max_num_seqs, limits.policy = setup.slots, setup.policy
    limits.max_num_batched_tokens = limits.max_num_scheduled_tokens = setup.step_tokens
    limits.async_scheduling, limits.enable_chunked_prefill = setup.is_async, setup.chunked
    cache = config.cache_config = copy.copy(config.cache_config)
    cache.block_size, cache.enable_prefix_caching = BLOCK, setup.prefix_caching
    cache.num_gpu_blocks = setup.blocks + 1  # one is the null block
    cache.kv_cache_size_tokens = setup.blocks * BLOCK
    if setup.max_loras:
        config.lora_config = configs.LoRAConfig(max_loras=setup.max_loras)
    if setup.drafts:
        config.speculative_config = configs.SpeculativeConfig(
            method="ngram", num_speculative_tokens=DRAFTS
        )
    if setup.connector:
        limits.disable_hybrid_kv_cache_manager = True
        config.kv_transfer_config = configs.KVTransferConfig(
            kv_connector="Connector", kv_connector_module_path=__name__, kv_role="kv_consumer"
        )
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    specs = [kv.FullAttentionSpec(**shape)]
    if setup.second_group == "window":
        specs.append(kv.SlidingWindowSpec(**shape, sliding_window=2 * BLOCK))
    elif setup.second_group == "mamba":
        cache.mamba_cache_mode = "align"
        state = {"shapes": ((1, 1),), "dtypes": (torch.float32,), "mamba_cache_mode": "align"}
        specs.append(kv.MambaSpec(block_size=BLOCK, **state))
    tensors = []
    if setup.cpu_blocks:
        page = specs[0].page_size_bytes
        tensors = [
            kv.KVCacheTensor(
                size=cache.num_gpu_blocks * page,
                layers=["layer0"],
                layer_stride=cache.num_gpu_blocks * page,
                block_stride=page,
            )
        ]
        config.kv_transfer_config = configs.KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={
                "cpu_bytes_to_use": setup.cpu_blocks * page,
                "block_size": 32 * BLOCK,
            },
        )
    groups = [kv.KVCacheGroupSpec([f"layer{index}"], spec) for index, spec in enumerate(specs)]
    return {
        "vllm_config": config,
        "kv_cache_config": kv.KVCacheConfig(cache.num_gpu_blocks, tensors, groups),
        "structured_output_manager": StructuredOutputManager(config),
        "block_size": BLOCK,
    }


class Connector(connectors.KVConnectorBase_V1):
    """Loads each new request's prompt from elsewhere, as a decode engine does."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None  # the worker's part
    loads = ()

    def get_num_new_matched_tokens(self, request, computed):
        tokens = 0 if request.num_preemptions else request.num_prompt_tokens - 1 - computed
        return tokens, tokens > 0

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens:
            self.loads += ((request, blocks.get_block_ids()[0]),)

    def build_connector_meta(self, output):
        loads, self.loads = self.loads, ()
        return SimpleNamespace(loads=loads)


@dataclass
class _Row:
    tokens: list[int]
    blocks: list[int]  # of the first group


class Runner:
    """Computes a step from the scheduler's output alone, as vLLM's model runner must."""

    def __init__(self):
        self.rows = {}
        self._memory = {}  # the tokens in each block

    def run(self, step):
        starts = {}
        for new in step.scheduled_new_reqs:
            self.rows[new.req_id] = _Row(list(new.prompt_token_ids), list(new.block_ids[0]))
            starts[new.req_id] = new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for name, blocks, start in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            row, starts[name] = self.rows[name], start
            if name in old.resumed_req_ids:
                row.tokens, row.blocks = list(old.all_token_ids[name]), []
            row.blocks += blocks[0] if blocks else []
        names = list(step.num_scheduled_tokens)
        sampled = [self._compute(step, name, starts[name]) for name in names]
        output = ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, sampled)
        if step.kv_connector_metadata:
            loads = step.kv_connector_metadata.loads
            for request, blocks in loads:
                self._write(blocks, 0, request.prompt_token_ids[:-1])
            loaded = {request.request_id for request, _ in loads}
            output.kv_connector_output = KVConnectorOutput(finished_recving=loaded)
        chunks = [(starts[name], size) for name, size in step.num_scheduled_tokens.items()]
        context = sum(past + 1 for past, size in chunks if size == 1)
        pairs = sum(size * (past + size / 2) for past, size in chunks if size > 1)
        return output, step_seconds(step.total_num_scheduled_tokens, context, pairs) * bool(names)

    def _compute(self, step, name, start):
        row, drafts = self.rows[name], step.scheduled_spec_decode_tokens.get(name, [])
        end = start + step.num_scheduled_tokens[name] - len(drafts)
        self._write(row.blocks, start, row.tokens[start:end] + drafts)
        if end < len(row.tokens):
            return []
        context = [token for block in row.blocks for token in self._memory.get(block, ())]
        sampled = [next_token(context[:end])]
        for draft in drafts:
            if draft != sampled[-1]:
                break
            sampled.append(next_token(context[: end + len(sampled)]))
        row.tokens += sampled
        return sampled

    def _write(self, blocks, start, tokens):
        for place, token in enumerate(tokens, start):
            self._memory.setdefault(blocks[place // BLOCK], [0] * BLOCK)[place % BLOCK] = token


@dataclass
class Engine:
    """Runs a scheduler and a `Runner` in the order that vLLM's engine core does."""

    setup: Setup
    arbiter: Arbiter = field(default_factory=Arbiter)
    now: float = 0.0
    reports: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)  # the tokens that each client has had
    subclass: object = None  # makes another vLLM's scheduler out of this one's

    def __post_init__(self):
        arguments = scheduler_arguments(self.setup)
        base = arguments["vllm_config"].scheduler_config.get_scheduler_cls()
        base = self.subclass(base) if self.subclass else base
        self.plugin = SchedulerPlugin(self.arbiter, self.reports.append, lambda: self.now)
        self.scheduler = with_plugin(base)(self.plugin, **arguments)
        self.runner = Runner()
        self._in_flight = deque()

    @property
    def is_busy(self):
        return bool(self._in_flight or self.scheduler.has_requests())

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def add(self, name, prompt, length, rank, adapter=0):
        request = Request(
            name,
            prompt,
            SamplingParams(max_tokens=length, ignore_eos=True),
            None,
            lora_request=LoRARequest(str(adapter), adapter, "path") if adapter else None,
            trace_headers={RANK_HEADER: msgspec.json.encode(rank).decode()},
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self.outputs[name] = []
        self.scheduler.add_request(request)
        return request

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """Schedule a step, and take in the oldest one unless another may be scheduled ahead.

        Return the tokens that each request was given.
        """
        scheduled = {}
        if self.scheduler.has_requests():
            step = self.scheduler.schedule(False)
            self._in_flight.append((step, *self.runner.run(step)))
            scheduled = step.num_scheduled_tokens
            if self.setup.is_async and len(self._in_flight) < self.setup.in_flight:
                return scheduled
        if self._in_flight:
            self._take_in(*self._in_flight.popleft())
        return scheduled

    def _take_in(self, step, result, seconds):
        self.now += seconds
        for batch in self.scheduler.update_from_output(step, result).values():
            for output in batch.outputs:
                assert self.plugin.fault or not output.trace_headers
                self.outputs[output.request_id] += output.new_token_ids
        if self.setup.drafts:  # the first of each is right
            drafts = [[next_token(self.runner.rows[name].tokens), 0] for name in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))
