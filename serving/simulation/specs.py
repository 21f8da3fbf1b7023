"""The engines that a config stands for, and what in it the simulator leaves out."""

import argparse
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from policies.settings import suggest
from router.flow.messages import Endpoint
from serving.autoscaling.counts import Counts
from serving.config.model import Model
from serving.config.role import Role, stage_of
from serving.config.root import Config
from serving.engine_args import as_flags
from serving.simulated.options import Options, parser
from serving.simulation.errors import SimulationError

_SIMULATED_KEYS = {
    *("name", "model", "replicas", "autoscaling", "roles", "endpoints"),
    *("flow_control", "objectives", "token_weights"),
}
_SIMULATED_OPTIONS = {
    *("speed", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("block_size", "num_gpu_blocks_override", "enable_prefix_caching"),
}


def choose_model(config: Config, name: str | None) -> Model:
    models = {model.name: model for model in config.models}
    if name is None and len(models) > 1:
        raise SimulationError(f"there are several models; choose with --model: {', '.join(models)}")
    if name is not None and name not in models:
        raise SimulationError(f"there is no model {name!r}; {suggest(name, models)}")
    return models[name or config.models[0].name]


def first_counts(model: Model, groups: int | None) -> Counts:
    counts = Counts.first(model)
    if groups is None:
        groups = len(set(model.endpoints)) if model.endpoints else counts.groups
    return Counts(groups, counts.roles)


def engine_of(
    model: Model, group: int, role_name: str, index: int, started_at: float
) -> tuple[Endpoint, Options]:
    role = next(role for role in model.roles if role.name == role_name)
    given = {key: value for name in role.engine_args for key, value in _read(role, name).items()}
    name = f"{model.name}-{group}-{role.name}-{index}-0"
    key, limit = f"{name}@{started_at:g}" if started_at else name, given.get("max_num_seqs")
    endpoint = Endpoint(key, name, stage_of(role.name), str(group), max_sequences=limit)
    return endpoint, Options(**given)


def left_out(model: Model) -> Iterator[str]:
    if any(role.kind != "simulated" for role in model.roles):
        yield "each engine is taken to be Llama-3.1-8B on one H100"
    keys = sorted(map(to_camel, model.model_fields_set - _SIMULATED_KEYS))
    for role in model.roles:
        keys += [f"engineArgs.{name}" for name in role.engine_args if not _read(role, name)]
    if keys:
        yield f"not simulated: {', '.join(dict.fromkeys(keys))}"


def _read(role: Role, name: str) -> dict[str, Any]:
    """One of the role's flags as an option of the step model, or nothing if it has no such."""
    flags = parser()
    flags.exit_on_error = False
    if name.replace("-", "_") not in _SIMULATED_OPTIONS:
        return {}
    try:
        return vars(flags.parse_known_args(list(as_flags({name: role.engine_args[name]})))[0])
    except argparse.ArgumentError:
        return {}  # a spelling that only vLLM knows, such as `max-model-len: auto`
