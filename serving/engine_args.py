"""A role's `engineArgs`: how the mapping in the config is checked, and turned into flags."""

import contextlib
import fnmatch
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue

from policies.settings import Problem, validation_error

PARALLEL_SIZES = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "prefill-context-parallel-size",
)
SHORT_NAMES = dict(zip(("tp", "pp", "dp", "pcp"), PARALLEL_SIZES, strict=True))
# The flags that a role may not set, each with the reason.
FORBIDDEN_FLAGS = {
    "model": "set the model's own `model`",
    "served-model-name": "it is the model's `name`",
    "api-key": "it would lock the router out of its own engine",
    "hf-token": "it would show in the list of processes; use env: {HF_TOKEN: {fromEnv: HF_TOKEN}}",
    "scheduler-plugin": "set the role's own `schedulerPlugin`",
    "help": "the engine would exit",
    **dict.fromkeys(("host", "port"), "Sluice picks a free one"),
    **dict.fromkeys(
        ("uds", "grpc", "ssl-keyfile", "ssl-certfile"), "the router reaches it by plain HTTP"
    ),
    **dict.fromkeys(
        ("nnodes", "node-rank", "headless", "master-addr", "master-port"),
        "it follows from `workerReplicas`",
    ),
}
# The range of a derived `max-loras`. The floor leaves room for adapters that are added without a
# restart. The cap is there because vLLM takes each slot's memory out of the KV cache, used or not.
FEWEST_LORAS, MOST_LORAS = 4, 8
# A sleeper's engine takes this share of a GPU's memory while it is awake, unless its flags say
# otherwise. The rest is for what its sleeping neighbours keep there.
AWAKE_GPU_SHARE = 0.8
MOST_AWAKE_GPU_SHARE = 0.95  # with more, no neighbour would fit
# The flags that change an engine's speed, capacity or logs, and its answers only by rounding.
TUNING_FLAGS = (
    *("*-parallel-size", "data-parallel-*", "enable-expert-parallel", "*-backend", "*eplb*"),
    *("max-num-*", "max-model-len", "long-prefill-*", "*schedul*", "enable-chunked-prefill"),
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override", "*offload*"),
    *("block-size", "*prefix-caching*", "kv-transfer-config", "kv-events-config", "mm-*cache*"),
    *("enforce-eager", "compilation-config", "*cudagraph*", "optimization-level", "*-all-reduce"),
    *("enable-lora", "max-lora*", "max-cpu-loras", "speculative-config", "stream-interval"),
    *("api-server-count", "download-dir", "seed", "*timeout*"),
    *("*-log-*", "*access-log*", "*-metrics*", "*-traces*"),
)
_TUNING = re.compile("|".join(map(fnmatch.translate, TUNING_FLAGS)))
# With these, vLLM expects ranks that someone else starts, or a client for each rank.
_OUTSIDE_BALANCING = (
    *("data-parallel-rank", "data-parallel-start-rank", "data-parallel-hybrid-lb"),
    *("data-parallel-external-lb", "data-parallel-multi-port-external-lb"),
)
_BACKENDS = ("distributed-executor-backend", "data-parallel-backend")
_NOT_ON_RAY = "cannot be ray: vLLM would wait for GPUs that it already holds; use `workerReplicas`"


def _flag_of(key: str) -> str:
    """Return the full name of the flag that a key sets, or sets a field of."""
    flag = key.lstrip("-").partition(".")[0]
    return SHORT_NAMES.get(flag, flag.replace("_", "-"))


def _normalise(written: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments under their full names with dashes, or raise for those not allowed.

    vLLM takes `--max_model_len` and `--max-model-len` alike, so we do too.
    """
    args: dict[str, Any] = {}
    problems: list[Problem] = []
    for key, value in written.items():
        if value is None:  # a key left empty takes its default
            continue
        _, dot, field = key.partition(".")
        name = _flag_of(key) + dot + field
        if name in FORBIDDEN_FLAGS:
            problems.append(((key,), f"cannot be set here: {FORBIDDEN_FLAGS[name]}"))
        elif name in args:
            problems.append(((key,), f"{name} is given twice"))
        elif name in _BACKENDS and value == "ray":
            problems.append(((key,), _NOT_ON_RAY))
        elif name in PARALLEL_SIZES and not (type(value) is int and value > 0):
            problems.append(((key,), "should be a whole number above 0"))
        args[name] = value
    if problems:
        raise validation_error(problems)
    return args


EngineArgs = Annotated[dict[str, JsonValue], AfterValidator(_normalise)]


def world_size(args: Mapping[str, Any]) -> int:
    """Return how many devices an engine with these arguments runs on."""
    return math.prod(int(args.get(name, 1)) for name in PARALLEL_SIZES)


def layout_problems(args: Mapping[str, Any], processes: int) -> Iterator[Problem]:
    """Report what would leave a vLLM of this many processes waiting for ranks that never start."""
    for name in _OUTSIDE_BALANCING:
        if args.get(name, False) is not False:
            yield (name,), "cannot be set here: the entry takes the requests of every rank"
    each = world_size(args) // processes
    one_rank = world_size(args) // args.get("data-parallel-size", 1)
    if each % one_rank and one_rank % each:
        message = f"a data-parallel rank has {one_rank} devices, and each process would have {each}"
        yield (), f"{message}; one of these must divide the other"


def memory_share(args: Mapping[str, Any]) -> float | None:
    """Return the `gpu-memory-utilization` that is written. vLLM reports one that is no number."""
    try:
        return float(str(args.get("gpu-memory-utilization")))
    except ValueError:
        return None


def fraction_problems(args: Mapping[str, Any], processes: int, gpus: float) -> Iterator[Problem]:
    """Report what would not fit in a process's `gpus`, if that is a fraction of one GPU."""
    if not 0 < gpus < 1:
        return
    if (devices := world_size(args) // processes) > 1:
        yield (), f"the parallel sizes need {devices} GPUs for a process, which has {gpus:g}"
    if (memory_share(args) or 0) > gpus:
        why = f"is more than its {gpus:g} of a GPU, so it would take a neighbour's memory"
        yield ("gpu-memory-utilization",), f"{why}; leave it out, and it is set to match"


def pop_mapping(args: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Take a flag out of the arguments, whether it is a mapping, JSON text or dotted keys.

    vLLM would let the last of those forms replace the others. Return None, and take nothing, if the
    flag is something else, which vLLM will report.
    """
    given = args.get(name, {})
    with contextlib.suppress(TypeError, ValueError):
        given = json.loads(given)
    if not isinstance(given, dict):
        return None
    for key in [key for key in args if key.startswith(f"{name}.")]:
        *parents, last = key.split(".")[1:]
        section = given
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = args.pop(key)
    args.pop(name, None)
    return given


def without_tuning(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that may change an engine's answers. An unknown one is taken to."""
    return {key: value for key, value in args.items() if not _TUNING.match(_flag_of(key))}


def max_loras(engine_args: Mapping[str, Any], adapters: int = 0) -> int:
    """Return how many adapters an engine can run in one step, if it starts with this many.

    A model's adapters change while its engines run. So ask about a running engine with the
    arguments of its launch, which hold the answer, and leave `adapters` out.
    """
    given = str(engine_args.get("max-loras"))
    if given.isdecimal():
        return int(given)
    if not adapters:
        return 1  # vLLM's default
    derived = min(max(adapters, FEWEST_LORAS), MOST_LORAS)
    in_host_memory = str(engine_args.get("max-cpu-loras"))  # vLLM refuses to have fewer there
    return min(derived, int(in_host_memory)) if in_host_memory.isdecimal() else derived


def as_flags(args: Mapping[str, Any]) -> Iterator[str]:
    """Yield the arguments as the words of a command line."""
    for name, value in args.items():
        if isinstance(value, bool):
            yield f"--no-{name}" if value is False else f"--{name}"
        else:
            yield f"--{name}"
            for item in value if isinstance(value, list) else [value]:
                yield item if isinstance(item, str) else json.dumps(item)
