"""Which of a model's settings the simulator follows, and which it must leave out."""

import argparse
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from serving.config.model import Model
from serving.config.role import Role
from serving.engine_args import as_flags
from serving.simulated.options import parser

# The keys of a model, and the engine flags, that have an effect in the simulator.
_SIMULATED_KEYS = {
    *("name", "model", "replicas", "autoscaling", "roles", "endpoints"),
    *("flow_control", "objectives", "token_weights", "prices", "adapters", "sleep"),
}
_SIMULATED_OPTIONS = {
    *("speed", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("block_size", "num_gpu_blocks_override", "enable_prefix_caching"),
    *("max_loras", "scheduling_policy", "sleep_seconds", "wake_seconds"),
}


def options_for(role: Role) -> dict[str, Any]:
    """Return those of a role's engine flags that can be simulated, as fields of `Options`."""
    return {
        key: value for name in role.engine_args for key, value in _parse_flag(role, name).items()
    }


def not_simulated(model: Model) -> Iterator[str]:
    """Yield notes for the user on where a run departs from this model's config."""
    if any(role.kind != "simulated" for role in model.roles):
        yield "each engine is taken to be Llama-3.1-8B on one H100"
    keys = sorted(map(to_camel, model.model_fields_set - _SIMULATED_KEYS))
    for role in model.roles:
        keys += [f"engineArgs.{name}" for name in role.engine_args if not _parse_flag(role, name)]
    if keys:
        yield f"not simulated: {', '.join(dict.fromkeys(keys))}"


def _parse_flag(role: Role, name: str) -> dict[str, Any]:
    """Return one of a role's engine flags as an option, or nothing if it is not simulated."""
    flags = parser()
    flags.exit_on_error = False
    if name.replace("-", "_") not in _SIMULATED_OPTIONS:
        return {}
    try:
        return vars(flags.parse_known_args(list(as_flags({name: role.engine_args[name]})))[0])
    except argparse.ArgumentError:
        return {}  # a spelling that only vLLM knows, such as `max-model-len: auto`
