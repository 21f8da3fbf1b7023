"""A role: one kind of engine in a group, as an entry and its workers."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from policies.settings import Positive, Problem, Settings, Written, suggest, validation_error
from policies.units import text_or_number
from policies.views import Stage
from router.secrets import EnvValue
from serving.config.autoscaling import Replicas, Scalable
from serving.config.rollout import RollingUpdate
from serving.engine_args import EngineArgs, as_flags, world_size
from serving.simulated.options import parser as simulated_parser

Device = Literal["gpu", "cpu"]
Text = Annotated[str, Field(coerce_numbers_to_str=True), text_or_number("text")]
Argv = Annotated[list[Text], Field(min_length=1)]

ACCELERATOR_LABEL = "ray.io/accelerator-type"
CPU_SLIVER = 0.01  # Ray refuses an empty bundle, and a dozen small engines should fit on a laptop


RUNTIME_ENV_KEYS = (
    *("pip", "uv", "conda", "env_vars", "working_dir", "py_modules", "excludes", "py_executable"),
    *("container", "image_uri", "config", "worker_process_setup_hook", "preload_modules"),
)


_STAGES: dict[str, Stage] = {"prefill": "prefill", "decode": "decode"}


def stage_of(role: str) -> Stage:
    return _STAGES.get(role, "whole")


def _open_to_the_router(env: dict[str, Any]) -> dict[str, Any]:
    if keys := [name for name in ("VLLM_API_KEY", "SLUICE_ENGINE_KEY") if name in env]:
        raise validation_error([((keys[0],), "would lock the router out of its own engine")])
    return env


Env = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], EnvValue],
    AfterValidator(_open_to_the_router),
]


@dataclass(frozen=True, slots=True)
class Bundle:
    """What one entry or worker needs of a node."""

    cpus: float
    gpus: float
    labels: tuple[tuple[str, str], ...] = ()


class Resources(Settings):
    gpus: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    """Whole, or a fraction. Default: [from the parallel sizes](fleet.md#engines)."""
    cpus: Annotated[Positive, Field(ge=CPU_SLIVER)] = CPU_SLIVER
    """On `device: cpu`, rounded up, also vLLM's thread count."""
    accelerator_type: Text | None = None
    """Ray's name for it, such as `H100`."""
    node_labels: dict[str, Text] = {}
    """Labels that the node must have."""

    @field_validator("gpus", "cpus")
    @classmethod
    def _as_ray_counts(cls, amount: float | None) -> float | None:
        if amount and (amount < 0.01 or (amount > 1 and amount % 1)):
            raise ValueError("should be a whole number, or a fraction from 0.01 to 1")
        return amount


class Worker(Settings):
    """Where workers differ from the entry. Resources and env override key by key."""

    command: Argv | None = None
    """In place of the entry's."""
    resources: Resources = Resources()
    """Over the entry's."""
    env: Env = {}
    """Over the entry's."""


class Role(Scalable, RollingUpdate):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,62}$")] = "server"
    """`prefill` with `decode` [splits requests](fleet.md#split-prefill-and-decode)."""
    worker_replicas: Replicas = 0
    """Workers beside each entry, which together run one engine."""
    engine: Literal["vllm", "simulated"] = "vllm"
    """See [engines](fleet.md#engines)."""
    command: Argv | None = None
    """In place of `engine`: an argv list that serves the OpenAI API."""
    engine_args: EngineArgs = {}
    """Flags. `true` gives `--flag`, `false` gives `--no-flag`, a list gives several values, and a
    mapping gives JSON. Leave out a vLLM switch that has no `--no-` form, and quote a list that vLLM
    wants as JSON."""
    resources: Resources = Resources()
    """For each entry and worker."""
    env: Env = {}
    """Each is text or a reference."""
    runtime_env: dict[str, JsonValue] = {}
    """Ray's, with Ray's own keys; for example, to install another vLLM."""
    worker: Worker = Worker()
    """Where workers differ from the entry."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        if "engine" in written and "command" in written:
            yield ("command",), "takes the place of `engine`; give only one of them"
        if written.get("worker") and not written.get("workerReplicas"):
            yield ("worker",), "has no effect without workerReplicas"

    @field_validator("command", mode="before")
    @classmethod
    def _not_a_shell_line(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError('should be a list, as no shell runs it: [python, app.py, "{port}"]')
        return command

    @field_validator("engine_args")
    @classmethod
    def _suit_the_engine(cls, args: EngineArgs, info: ValidationInfo) -> EngineArgs:
        """vLLM's parser takes many seconds to import, so only vLLM itself checks its flags."""
        simulated = info.data.get("engine") == "simulated"
        if simulated and (problems := list(_refused_by_simulated_engine(args))):
            raise validation_error(problems)
        return args

    @field_validator("runtime_env")
    @classmethod
    def _suit_ray(cls, runtime_env: dict[str, Any]) -> dict[str, Any]:
        """Ray ignores a key that it does not know."""
        problems: list[Problem] = [
            ((key,), f"unknown key; {suggest(key, RUNTIME_ENV_KEYS)}")
            for key in runtime_env
            if key not in RUNTIME_ENV_KEYS
        ]
        env_vars = runtime_env.get("env_vars", {})
        if not isinstance(env_vars, dict) or not all(isinstance(v, str) for v in env_vars.values()):
            problems.append((("env_vars",), "should map names to text; quote a number"))
        if problems:
            raise validation_error(problems)
        return runtime_env

    @model_validator(mode="after")
    def _can_be_shared(self) -> Self:
        size = world_size(self.engine_args)
        if self.kind == "vllm" and size % (1 + self.worker_replicas):
            message = (
                f"the parallel sizes multiply to {size}, which cannot be shared evenly among an "
                f"entry and {self.worker_replicas} workers; set tensor- or pipeline-parallel-size"
            )
            raise validation_error([(("engineArgs",), message)])
        return self

    @property
    def kind(self) -> Literal["vllm", "simulated", "command"]:
        return "command" if self.command else self.engine

    def bundles(self, device: Device) -> tuple[Bundle, ...]:
        """The entry's, then each worker's."""
        worker = self.resources.overridden_by(self.worker.resources)
        members = [self.resources, *[worker] * self.worker_replicas]
        return tuple(self._bundle(resources, device) for resources in members)

    def _bundle(self, resources: Resources, device: Device) -> Bundle:
        labels = dict(resources.node_labels)
        if self.kind == "vllm" and device == "cpu":
            return Bundle(resources.cpus, 0, tuple(labels.items()))
        if resources.accelerator_type:
            labels[ACCELERATOR_LABEL] = resources.accelerator_type
        gpus = resources.gpus
        if gpus is None:
            share = world_size(self.engine_args) // (1 + self.worker_replicas)
            gpus = share if self.kind == "vllm" else 0
        return Bundle(resources.cpus, gpus, tuple(labels.items()))


def _refused_by_simulated_engine(args: EngineArgs) -> Iterator[Problem]:
    parser = simulated_parser()
    parser.exit_on_error = False
    flags = re.findall(r"--([a-z-]+)", parser.format_usage())
    for name, value in args.items():
        try:
            if parser.parse_known_args(list(as_flags({name: value})))[1]:
                yield (name,), f"the simulated engine does not take this; {suggest(name, flags)}"
        except argparse.ArgumentError as error:
            yield (name,), error.message
