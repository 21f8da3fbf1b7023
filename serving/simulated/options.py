"""The simulated engine's command line. A flag that vLLM also has goes by vLLM's name."""

import argparse
import math
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from serving.simulated.scheduler import SchedulerLimits


class ConnectorConfig(msgspec.Struct, frozen=True):
    """The `kv_connector_extra_config` inside `--kv-transfer-config`."""

    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0)] = 30  # seconds, as in NixlConnector


class KvTransferConfig(msgspec.Struct):
    """The JSON of `--kv-transfer-config`: this engine's part in split prefill and decode."""

    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    engine_id: str | None = None
    kv_connector_extra_config: ConnectorConfig = ConnectorConfig()


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of one simulated engine, with a field for each flag."""

    host: str = "127.0.0.1"
    port: int = 8000
    model: str = "simulated"
    served_model_name: str | None = None
    max_model_len: int = 131_072
    max_num_seqs: int = SchedulerLimits.max_num_seqs
    max_num_batched_tokens: int = SchedulerLimits.max_num_batched_tokens
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    block_size: int = SchedulerLimits.block_size
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = SchedulerLimits.prefix_caching
    max_loras: int = SchedulerLimits.max_loras
    kv_transfer_config: dict[str, Any] = field(default_factory=dict)
    headless: bool = False
    scheduler_plugin: bool = True
    speed: float = 1.0
    startup_delay: float = 0.0
    sleep_seconds: float = 2.0
    wake_seconds: float = 2.0
    api_key: str | None = field(default_factory=lambda: os.getenv("VLLM_API_KEY"), repr=False)

    @property
    def name(self) -> str:
        """The name that clients call the model by."""
        return self.served_model_name or self.model

    @property
    def limits(self) -> SchedulerLimits:
        # Without an override, the memory is the same whatever the size of a block.
        blocks = self.num_gpu_blocks_override or SchedulerLimits().kv_tokens // self.block_size
        return SchedulerLimits(
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            by_priority=self.scheduling_policy == "priority",
            block_size=self.block_size,
            num_blocks=blocks,
            prefix_caching=self.enable_prefix_caching,
            max_loras=self.max_loras,
        )

    @property
    def context_length(self) -> int:
        """The most tokens of prompt and output together.

        vLLM does not start if its KV memory cannot hold `max_model_len`. This engine takes less.
        """
        return min(self.max_model_len, self.limits.kv_tokens)

    @property
    def kv_transfer(self) -> KvTransferConfig:
        return msgspec.convert(self.kv_transfer_config, KvTransferConfig)


def parser() -> argparse.ArgumentParser:
    """Return the flags' parser. It sets only those given, so `Options` alone has the defaults."""
    flags = argparse.ArgumentParser(
        prog="python -m serving.simulated",
        description="Serve vLLM's API at the pace of Llama-3.1-8B on an H100, with neither.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = flags.add_argument
    add("--host", help="the address to listen on")
    add("--port", type=int, help="the port to listen on")
    add("--model", help="a name only: nothing is loaded")
    add("--served-model-name", help="what clients call the model, if not --model")
    add("--max-model-len", type=positive_integer, help="tokens of prompt and output together")
    add("--max-num-seqs", type=positive_integer, help="sequences that run at once")
    add("--max-num-batched-tokens", type=positive_integer, help="tokens computed in a step")
    add("--scheduling-policy", choices=("fcfs", "priority"), help="priority follows the bands")
    add("--block-size", type=positive_integer, help="tokens in a KV block")
    add("--num-gpu-blocks-override", type=positive_integer, help="KV blocks in all")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="on by default")
    add("--max-loras", type=positive_integer, help="adapters that one step can use")
    add("--kv-transfer-config", type=kv_transfer_json, help="JSON, as for NixlConnector")
    add("--headless", action="store_true", help="be a worker: serve nothing, until signalled")
    add("--scheduler-plugin", action=argparse.BooleanOptionalAction, help="Sluice's; on by default")
    add("--speed", type=positive_number, help="2 is twice as fast")
    add("--startup-delay", type=seconds, help="seconds before /health answers 200")
    add("--sleep-seconds", type=seconds, help="how long it takes to fall asleep; 2 by default")
    add("--wake-seconds", type=seconds, help="how long it takes to wake; 2 by default")
    return flags


# argparse puts these functions' names in its errors: "invalid positive_integer value".


def positive_integer(value: str) -> int:
    positive_number(value)
    return int(value)


def positive_number(value: str) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(value)
    return float(value)


def seconds(value: str) -> float:
    return 0.0 if float(value) == 0 else positive_number(value)


def kv_transfer_json(value: str) -> dict[str, Any]:
    """Check the value of `--kv-transfer-config`, and return it as a dict."""
    try:
        config = msgspec.json.decode(value, type=dict[str, Any])
        msgspec.convert(config, KvTransferConfig)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return config
