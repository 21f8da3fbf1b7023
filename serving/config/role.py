"""A role: one kind of engine in a group, as an entry and its workers."""

import argparse
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    JsonValue,
    PlainValidator,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from policies.registry import ScalingRef
from policies.settings import (
    Count,
    Duration,
    Positive,
    Problem,
    Settings,
    Written,
    suggest,
    validation_error,
)
from policies.views import Stage
from serving.engine_args import EngineArgs, as_flags, world_size
from serving.plugins.interface import Env, Text
from serving.simulated.options import parser as simulated_parser

# MERGED rollout:
# MERGED How many groups, or replicas of a role, a rollout may change at once.


BUDGET_KEYS = ("maxUnavailable", "maxSurge", "partition")


def _parse_share(value: Any) -> int | str:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and re.fullmatch(r"(100|\d\d?)%", value):
        return value
    raise ValueError("should be a count from 0, or a percentage such as 25%")


Share = Annotated[int | str, PlainValidator(_parse_share, json_schema_input_type=int | str)]


@dataclass(frozen=True, slots=True)
class RolloutBudget:
    unavailable: int
    surge: int
    partition: int
    # One at a time, going unavailable only where a surge cannot be placed.
    cautious: bool = False


class RollingUpdate(Settings):
    """Kthena's defaults and rounding. With neither limit given, the rollout is cautious."""

    max_unavailable: Share | None = None
    """How many may be down at once in a [rollout](fleet.md#rollouts); on a role, only with
    `RoleRollingUpdate`."""
    max_surge: Share | None = None
    """How many extra may run in a rollout."""
    partition: Share = 0
    """Ordinals below it keep their revision."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        if written.get("maxUnavailable") in (0, "0%") and written.get("maxSurge", 0) in (0, "0%"):
            yield ("maxUnavailable",), "cannot be 0 unless maxSurge is above 0"

    def budget(self, replicas: int) -> RolloutBudget:
        partition = math.ceil(_amount(self.partition, replicas))
        if self.max_unavailable is None and self.max_surge is None:
            return RolloutBudget(1, 1, partition, cautious=True)
        surge = math.ceil(_amount(self.max_surge or 0, replicas))
        given = 1 if self.max_unavailable is None else self.max_unavailable
        # A percentage may round down to 0, which with no surge would never move.
        return RolloutBudget(
            max(math.floor(_amount(given, replicas)), int(not surge)), surge, partition
        )


class RolloutStrategy(Settings):
    type: Literal["ServingGroupRollingUpdate", "RoleRollingUpdate"] = "ServingGroupRollingUpdate"
    """Whole groups, or only the roles that changed."""
    rolling_update_configuration: RollingUpdate = RollingUpdate()
    """For `ServingGroupRollingUpdate`."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        if written.get("type") == "RoleRollingUpdate" and "rollingUpdateConfiguration" in written:
            yield ("rollingUpdateConfiguration",), "with RoleRollingUpdate, set these on each role"


def _amount(share: int | str, replicas: int) -> float:
    return share if isinstance(share, int) else int(share[:-1]) * replicas / 100


# MERGED autoscaling:
# MERGED The `autoscaling` section, of a model or of a role.


# Far above any real fleet, and low enough that a slip of the finger cannot exhaust the Fleet.
Replicas = Annotated[Count, Field(le=10_000)]


class Autoscaling(Settings):
    min_replicas: Replicas = 1
    """0 scales to zero."""
    max_replicas: Annotated[Replicas, Field(ge=1)]
    """Groups for a model; for a role, replicas in each group."""
    scale_down_delay: Duration | None = None
    """How long a replica must have been surplus. Default: 5m, or three cold starts if longer."""
    scale_for_sheddable: bool = False
    """Whether requests below priority 0 count as load."""
    scaling_policy: ScalingRef = ScalingRef.named("offered-work")
    """How many are needed."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        least, most = written.get("minReplicas"), written.get("maxReplicas")
        if type(least) is type(most) is int and least > most:
            yield ("minReplicas",), f"is more than maxReplicas, {most}"


class Range(NamedTuple):
    least: int
    most: int

    def clamp(self, count: int) -> int:
        return min(max(count, self.least), self.most)


class Scalable(Settings):
    """A model counts its groups, and a role its replicas in each group."""

    replicas: Replicas = 1
    """A model's groups, or a role's replicas in each. With `autoscaling`, only the count to start
    at, and by default the minimum."""
    autoscaling: Autoscaling | None = None
    """Lets that count [follow the load](autoscaling.md)."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        count, scaling = written.get("replicas"), written.get("autoscaling")
        if type(count) is int and isinstance(scaling, Mapping):
            least, most = scaling.get("minReplicas", 1), scaling.get("maxReplicas")
            if type(least) is type(most) is int and not least <= count <= most and least <= most:
                yield ("replicas",), f"is the count to start at, so it should be {least} to {most}"

    @property
    def range(self) -> Range:
        if scaling := self.autoscaling:
            return Range(scaling.min_replicas, scaling.max_replicas)
        return Range(self.replicas, self.replicas)

    @property
    def first_count(self) -> int:
        return self.replicas if "replicas" in self.model_fields_set else self.range.least

    @field_serializer("replicas")
    def _as_in_force(self, replicas: int) -> int:
        return self.first_count


Device = Literal["gpu", "cpu"]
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
