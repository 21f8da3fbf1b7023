"""Sluice's own launch plugins.

`Identity`, `EngineFlags` and `KvConnector` run at the start of every chain. `ReplicaLabels` and
`ReplicaTweaks` run only for a model that lists them.
"""

import hashlib
import math
import re
import shlex
from typing import Any

from pydantic import field_validator

from serving.engine_args import AWAKE_GPU_SHARE, PARALLEL_SIZES, EngineArgs, max_loras, pop_mapping
from serving.plugins.interface import GPU_VARIABLES, Env, HookRequest, LaunchPlugin, Text

VLLM_MEMORY_SHARE = 0.9  # of its part of a GPU, for an engine that shares one

# vLLM gives its engines 10 minutes to load, and `startupTimeout` is to be the only limit.
READY_TIMEOUT_S = 7 * 24 * 3600

_CPU_ARGS = {
    "enforce-eager": True,  # compiling takes minutes
    "dtype": "float32",  # most CPUs only emulate the 16-bit types
    "max-num-seqs": 8,  # a CPU gains little from more, and the rest should wait in our queues
}
_CPU_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# Behind a shell or in a container, vLLM might get neither more flags nor our files.
_RUNS_VLLM = re.compile(
    r"(\S*/)?(vllm serve|python[\d.]* -m vllm\.entrypoints\.(cli\.main serve|openai\.api_server))"
    r"( |$)"
)
_MIDDLEWARE = ("--middleware", "sluice_middleware.Mends", "--middleware", "sluice_middleware.Guard")


class EngineFlags(LaunchPlugin):
    """Writes the command line of vLLM or of the simulated engine. A role's own settings win.

    A `command` that runs vLLM only gains Sluice's middleware.
    """

    def on_create(self, request: HookRequest) -> None:
        launch = request.launch
        launch.reads_adapters = request.engine != "simulated"
        if request.engine == "command":
            if _RUNS_VLLM.match(shlex.join(launch.command)):
                launch.command += _MIDDLEWARE
            return
        args: dict[str, Any] = {"host": "{host}", "port": "{port}"}
        args["served-model-name"] = request.model_name
        if not request.is_entry:
            args["headless"] = True
        if request.lora or request.engine == "simulated":  # which always takes adapters
            # Adapters may come later, so an engine that starts with none still gets slots.
            args["max-loras"] = max_loras(launch.engine_args, max(request.adapters, 1))
        if not request.scheduler_plugin:
            args["scheduler-plugin"] = False
        if request.engine == "simulated":
            launch.command = ["python", "-m", "serving.simulated"]
            args["model"] = request.model or request.model_name
        else:
            launch.command = ["python", "-m", "serving.replica.vllm_serve", str(request.model)]
            args |= _vllm_args(request) | _multi_node_args(request)
            launch.env = {**_vllm_env(request), **launch.env}
            # An entry and its workers wait for one another, so they cannot take turns.
            launch.loads_alone = 0 < request.gpus < 1 and request.group_size == 1
            if not request.is_entry:  # vLLM refuses it beside `--headless`
                launch.engine_args.pop("api-server-count", None)
        launch.engine_args = args | launch.engine_args


def _vllm_args(request: HookRequest) -> dict[str, Any]:
    args: dict[str, Any] = {"disable-uvicorn-access-log": True}  # our probes would fill the log
    args["enable-prompt-tokens-details"] = True  # cached tokens, for the usage ledger
    if request.lora:
        args["enable-lora"] = True
    if request.lora and request.is_entry:  # with more, vLLM refuses to load adapters as it runs
        args["api-server-count"] = 1
    if request.device == "cpu":
        return args | _CPU_ARGS
    if 0 < request.gpus < 1:  # Ray only counts fractions; the engine has to keep to its own
        args["gpu-memory-utilization"] = round(VLLM_MEMORY_SHARE * request.gpus, 3)
    if request.sleep:  # the CPU build refuses the flag, and its sleep only pauses
        args |= {"enable-sleep-mode": True, "gpu-memory-utilization": AWAKE_GPU_SHARE}
    return args


def _multi_node_args(request: HookRequest) -> dict[str, Any]:
    """Return the flags that join an entry and its workers into one engine."""
    if request.group_size == 1:
        return {}
    args: dict[str, Any] = {
        "nnodes": request.group_size,
        "node-rank": request.worker_index,
        "master-addr": request.entry_address,
        "master-port": "{master_port}",
        "data-parallel-address": request.entry_address,
        "data-parallel-rpc-port": "{rpc_port}",
        "distributed-executor-backend": "mp",
    }
    if 0 < request.gpus < request.launch.engine_args.get("tensor-parallel-size", 1):
        # The processes may share a host, where vLLM would look for GPUs that Ray hides from it.
        args["disable-custom-all-reduce"] = True
    return args


def _vllm_env(request: HookRequest) -> dict[str, str]:
    env = {"VLLM_HOST_IP": request.address if _has_peers(request) else "127.0.0.1"}
    env["VLLM_ENGINE_READY_TIMEOUT_S"] = str(READY_TIMEOUT_S)
    env["VLLM_NO_USAGE_STATS"] = "1"
    env["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"  # the router can check only the first host
    if request.lora:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if request.sleep:  # for the routes that sleep and wake, which the guard keeps closed to others
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if request.device == "cpu":
        env |= _CPU_ENV | {"OMP_NUM_THREADS": str(math.ceil(request.cpus))}
    else:
        env["OMP_NUM_THREADS"] = ""  # replaces Ray's value, and `vllm_serve` then removes it
    return env


def _has_peers(request: HookRequest) -> bool:
    """Return whether other nodes must reach this engine's own address.

    Workers must. So must the peers of a connector that the role sets itself, such as Mooncake.
    """
    flags = request.launch.engine_args
    return request.group_size > 1 or any("-transfer-config" in flag for flag in flags)


class Identity(LaunchPlugin):
    """Tells each process who it is, in labels and in Kthena's variables, and if it has no GPU.

    These replace the role's own values.
    """

    def on_create(self, request: HookRequest) -> None:
        request.launch.env.update(
            GROUP_SIZE=str(request.group_size),
            WORKER_INDEX=str(request.worker_index),
            ENTRY_ADDRESS=request.entry_address,
            SLUICE_REPLICA=request.name,
        )
        if not request.gpus:  # Ray would leave it every GPU of its node
            request.launch.env.update(dict.fromkeys(GPU_VARIABLES, ""))
        request.launch.labels.update(
            group=request.group,
            role=request.role,
            revision=request.revision,
            entry=str(request.is_entry).lower(),
        )


class KvConnector(LaunchPlugin):
    """Joins prefill to decode with vLLM's NIXL connector, unless the role names another."""

    def on_create(self, request: HookRequest) -> None:
        launch = request.launch
        launch.env.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", request.address)
        launch.env.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", "{side_channel_port}")
        if request.engine == "command":
            return
        if (given := pop_mapping(launch.engine_args, "kv-transfer-config")) is not None:
            connector = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[request.role]}
            # With `recompute`, the Router would never learn that a prefill's link is broken.
            connector["kv_load_failure_policy"] = "fail"
            launch.engine_args["kv-transfer-config"] = connector | given


class ReplicaLabels(LaunchPlugin):
    """Adds the four labels of a Kubernetes LeaderWorkerSet, for tools that go by them."""

    def on_create(self, request: HookRequest) -> None:
        request.launch.labels.update(
            {
                "name": request.model_name,
                "group-index": str(request.group_index),
                "worker-index": str(request.worker_index),
                "group-key": hashlib.sha1(request.group.encode()).hexdigest(),
            }
        )


class ReplicaTweaks(LaunchPlugin):
    """Adds variables, labels and engine arguments, replacing any of the same name."""

    env: Env = {}
    labels: dict[str, Text] = {}
    engine_args: EngineArgs = {}

    @field_validator("engine_args")
    @classmethod
    def _reject_parallel_sizes(cls, args: EngineArgs) -> EngineArgs:
        if sizes := [name for name in PARALLEL_SIZES if name in args]:
            raise ValueError(
                f"{sizes[0]} belongs on the role: GPUs are reserved before plugins run"
            )
        return args

    def on_create(self, request: HookRequest) -> None:
        tweaks = self.model_dump(by_alias=False)  # a copy, which later plugins may change
        request.launch.env.update(tweaks["env"])
        request.launch.labels.update(tweaks["labels"])
        request.launch.engine_args.update(tweaks["engine_args"])
