"""The config of a role: one kind of engine in a model's group, run as an entry and its workers.

A model counts and rolls its groups just as a role does its replicas. The sections that they share,
for autoscaling and for rollouts, come first in this file because `Role` is built from them.
"""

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

from policies.registry import ALREADY_CHECKED, ScalingRef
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
from serving.engine_args import EngineArgs, as_flags, fraction_problems, layout_problems, world_size
from serving.plugins.interface import Env, Text
from serving.simulated.options import parser as simulated_parser

ACCELERATOR_LABEL = "ray.io/accelerator-type"
MIN_CPUS = 0.01  # Ray refuses an empty bundle, and a dozen small engines should fit on a laptop
ROLLING_UPDATE_KEYS = ("maxUnavailable", "maxSurge", "partition")
RUNTIME_ENV_KEYS = (
    *("pip", "uv", "conda", "env_vars", "working_dir", "py_modules", "excludes", "py_executable"),
    *("container", "image_uri", "config", "worker_process_setup_hook", "preload_modules"),
)
_STAGES: dict[str, Stage] = {"prefill": "prefill", "decode": "decode"}

Device = Literal["gpu", "cpu"]
Argv = Annotated[list[Text], Field(min_length=1)]
# The limit is far above any real fleet, but low enough that a typo cannot exhaust the Fleet.
ReplicaCount = Annotated[Count, Field(le=10_000)]


class Autoscaling(Settings):
    """How the number of a model's groups, or of a role's replicas, follows the load."""

    min_replicas: ReplicaCount = 1
    """Sets the lowest count. With 0, it scales to zero when idle."""
    max_replicas: Annotated[ReplicaCount, Field(ge=1)]
    """Sets the highest count: of groups for a model, and of replicas in each group for a role."""
    scale_down_delay: Duration | None = None
    """A replica is removed only after it has been surplus for this long. The default is 5m, or the
    time of three cold starts if that is longer. With `sleep` it is 24h."""
    scale_for_sheddable: bool = False
    """Counts requests below priority 0 as load, so that they too can add replicas."""
    scaling_policy: ScalingRef = ScalingRef.named("offered-work")
    """Chooses the policy that decides how many replicas are needed."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        least = written.get("minReplicas")
        most = written.get("maxReplicas")
        if type(least) is int and type(most) is int and least > most:
            yield ("minReplicas",), f"is more than maxReplicas, {most}"


class ReplicaRange(NamedTuple):
    """The fewest and the most groups, or replicas of a role, that the config allows."""

    least: int
    most: int

    def clamp(self, count: int) -> int:
        return min(max(count, self.least), self.most)


class Scalable(Settings):
    """The keys that count a model's groups, or a role's replicas in each group."""

    replicas: ReplicaCount = 1
    """Sets how many groups a model has, or how many replicas a role has in each group. With
    `autoscaling`, it is only the count to start at, and defaults to `minReplicas`, or with `sleep`
    to 2."""
    autoscaling: Autoscaling | None = None
    """Lets `replicas` [follow the load](fleet.md#autoscaling)."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        count = written.get("replicas")
        autoscaling = written.get("autoscaling")
        if type(count) is not int or not isinstance(autoscaling, Mapping):
            return
        least = autoscaling.get("minReplicas", 1)
        most = autoscaling.get("maxReplicas")
        if type(least) is not int or type(most) is not int or least > most:
            return  # `Autoscaling` reports it
        if not least <= count <= most:
            yield ("replicas",), f"is the count to start at, so it should be {least} to {most}"

    @property
    def replica_range(self) -> ReplicaRange:
        """The counts that are allowed. Without autoscaling, both ends are `replicas`."""
        if self.autoscaling:
            return ReplicaRange(self.autoscaling.min_replicas, self.autoscaling.max_replicas)
        return ReplicaRange(self.replicas, self.replicas)

    @property
    def initial_count(self) -> int:
        """The count to start at: `replicas` if the config gives it, and else the lowest allowed."""
        return self.replicas if "replicas" in self.model_fields_set else self.replica_range.least

    @field_serializer("replicas")
    def _dump_initial_count(self, replicas: int) -> int:
        return self.initial_count


def _parse_count_or_percent(value: Any) -> int | str:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and re.fullmatch(r"(100|\d\d?)%", value):
        return value
    raise ValueError("should be a count from 0, or a percentage such as 25%")


CountOrPercent = Annotated[
    int | str, PlainValidator(_parse_count_or_percent, json_schema_input_type=int | str)
]


@dataclass(frozen=True, slots=True)
class RolloutBudget:
    """A rollout's limits as whole numbers, worked out for one count of groups or replicas."""

    unavailable: int
    surge: int
    partition: int
    # Replace one at a time, and stop the old one first only if the new one cannot be placed.
    cautious: bool = False


class RollingUpdate(Settings):
    """How many groups, or replicas of a role, a rollout may change at once. With neither limit
    given, it replaces one at a time, and starts the new one first if that fits."""

    max_unavailable: CountOrPercent | None = None
    """Limits how many may be down at once during a [rollout](fleet.md#rollouts), as a count or a
    percentage. On a role, it needs `RoleRollingUpdate`."""
    max_surge: CountOrPercent | None = None
    """Limits how many extra may run during a rollout, as a count or a percentage."""
    partition: CountOrPercent = 0
    """Groups or replicas numbered below this keep their old revision during a rollout."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        if written.get("maxUnavailable") in (0, "0%") and written.get("maxSurge", 0) in (0, "0%"):
            yield ("maxUnavailable",), "cannot be 0 unless maxSurge is above 0"

    def budget(self, replicas: int) -> RolloutBudget:
        """Return the limits for this many replicas, with Kthena's defaults and rounding."""
        partition = math.ceil(_as_count(self.partition, replicas))
        if self.max_unavailable is None and self.max_surge is None:
            return RolloutBudget(1, 1, partition, cautious=True)
        surge = math.ceil(_as_count(self.max_surge or 0, replicas))
        max_unavailable = 1 if self.max_unavailable is None else self.max_unavailable
        unavailable = math.floor(_as_count(max_unavailable, replicas))
        if unavailable == 0 and surge == 0:
            unavailable = 1  # a percentage rounded down to 0, and the rollout would never move
        return RolloutBudget(unavailable, surge, partition)


def _as_count(limit: int | str, replicas: int) -> float:
    """Return a count as it is, or a percentage as that part of `replicas`, not rounded."""
    return limit if isinstance(limit, int) else int(limit[:-1]) * replicas / 100


class RolloutStrategy(Settings):
    """How a model's engines are replaced when their launch settings change."""

    type: Literal["ServingGroupRollingUpdate", "RoleRollingUpdate"] = "ServingGroupRollingUpdate"
    """Chooses between replacing whole groups and replacing only the roles that changed."""
    rolling_update_configuration: RollingUpdate = RollingUpdate()
    """Limits how many groups change at once. With `RoleRollingUpdate`, set these keys on each role
    instead."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        if written.get("type") == "RoleRollingUpdate" and "rollingUpdateConfiguration" in written:
            yield ("rollingUpdateConfiguration",), "with RoleRollingUpdate, set these on each role"


@dataclass(frozen=True, slots=True)
class Bundle:
    """The CPUs, GPUs and node labels that one entry or worker needs."""

    cpus: float
    gpus: float
    labels: tuple[tuple[str, str], ...] = ()


class Resources(Settings):
    """What one entry or worker needs of its node."""

    gpus: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    """Reserves whole GPUs, or a fraction of one. For vLLM, the default [follows from the parallel
    sizes](fleet.md#engines); for other engines it is 0. An engine sees no other GPU."""
    cpus: Annotated[Positive, Field(ge=MIN_CPUS)] = MIN_CPUS
    """Reserves whole CPUs, or a fraction of one. On `device: cpu`, this number rounded up is also
    vLLM's thread count."""
    accelerator_type: Text | None = None
    """Requires one kind of GPU, by Ray's name for it, such as `H100`."""
    node_labels: dict[str, Text] = {}
    """Requires a node that has these Ray labels."""

    @field_validator("gpus", "cpus")
    @classmethod
    def _check_ray_can_reserve(cls, amount: float | None) -> float | None:
        if amount and (amount < 0.01 or (amount > 1 and amount % 1)):
            raise ValueError("should be a whole number, or a fraction from 0.01 to 1")
        return amount


class Worker(Settings):
    """The settings in which a role's workers differ from its entry."""

    command: Argv | None = None
    """Replaces the entry's `command`."""
    resources: Resources = Resources()
    """Overrides the entry's `resources`, key by key."""
    env: Env = {}
    """Overrides the entry's `env`, variable by variable."""


class Role(Scalable, RollingUpdate):
    """One kind of engine in a group. Each of its replicas is an entry, which is the process that
    takes requests, and any number of workers."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,62}$")] = "server"
    """Names the role. Two roles named `prefill` and `decode` [split each
    request](fleet.md#split-prefill-and-decode) between them."""
    worker_replicas: ReplicaCount = 0
    """Adds this many workers to each entry. Together they run one engine, which may span nodes."""
    engine: Literal["vllm", "simulated"] = "vllm"
    """Chooses the built-in [engine](fleet.md#engines) to run."""
    command: Argv | None = None
    """Runs your own server of the OpenAI API in place of `engine`. It is a list of arguments, and
    no shell runs it."""
    engine_args: EngineArgs = {}
    """Gives the engine's command-line flags. `true` gives `--flag`, `false` gives `--no-flag`, a
    list gives several values, and a mapping gives JSON. Quote a list that vLLM wants as
    JSON."""
    resources: Resources = Resources()
    """Sets what the entry and each worker need of a node."""
    scheduler_plugin: bool = True
    """Whether the engine runs [Sluice's scheduler plugin](scheduling.md#fairness-inside-engines).
    A `command` role never does."""
    env: Env = {}
    """Sets environment variables. Each value is text, or a reference to a secret."""
    runtime_env: dict[str, JsonValue] = {}
    """Gives the engine a Ray runtime environment, with Ray's own keys: for example, to install
    another version of vLLM."""
    worker: Worker = Worker()
    """Gives the settings in which workers differ from the entry."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterator[Problem]:
        yield from super().conflicts(written)
        if "engine" in written and "command" in written:
            yield ("command",), "takes the place of `engine`; give only one of them"
        if written.get("worker") and not written.get("workerReplicas"):
            yield ("worker",), "has no effect without workerReplicas"

    @field_validator("command", mode="before")
    @classmethod
    def _reject_shell_line(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError('should be a list, as no shell runs it: [python, app.py, "{port}"]')
        return command

    @field_validator("engine_args")
    @classmethod
    def _check_engine_args(cls, args: EngineArgs, info: ValidationInfo) -> EngineArgs:
        """Check a simulated engine's flags.

        vLLM's parser takes many seconds to import, so vLLM checks its own flags when it starts.
        """
        if info.data.get("engine") == "simulated":
            problems = list(_simulated_flag_problems(args))
            if problems:
                raise validation_error(problems)
        return args

    @field_validator("runtime_env")
    @classmethod
    def _check_runtime_env(cls, runtime_env: dict[str, Any]) -> dict[str, Any]:
        """Reject an unknown key, which Ray would ignore, and variables that are not text."""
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
    def _check_parallel_sizes(self, info: ValidationInfo) -> Self:
        size = world_size(self.engine_args)
        if self.kind == "vllm" and size % (1 + self.worker_replicas):
            message = (
                f"the parallel sizes multiply to {size}, which cannot be shared evenly among an "
                f"entry and {self.worker_replicas} workers; set tensor- or pipeline-parallel-size"
            )
            raise validation_error([(("engineArgs",), message)])
        if self.kind == "vllm" and info.context != ALREADY_CHECKED:
            args, processes = self.engine_args, 1 + self.worker_replicas
            least = min(bundle.gpus or 1 for bundle in self.bundles("gpu"))
            found = *layout_problems(args, processes), *fraction_problems(args, processes, least)
            problems: list[Problem] = [(("engineArgs", *path), why) for path, why in found]
            if problems:
                raise validation_error(problems)
        return self

    @property
    def kind(self) -> Literal["vllm", "simulated", "command"]:
        """What the role runs: a built-in engine, or the user's own command."""
        return "command" if self.command else self.engine

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the config gives its entry or its workers `gpus` or an `acceleratorType`."""
        written = (self.resources, self.worker.resources)
        return any(resources.gpus or resources.accelerator_type for resources in written)

    def bundles(self, device: Device) -> tuple[Bundle, ...]:
        """Return what one replica needs of the cluster: the entry's bundle, then each worker's."""
        worker = self.resources.overridden_by(self.worker.resources)
        processes = [self.resources, *[worker] * self.worker_replicas]
        return tuple(self._bundle(resources, device) for resources in processes)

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


def _simulated_flag_problems(args: EngineArgs) -> Iterator[Problem]:
    """Report each flag that the simulated engine's own parser rejects."""
    parser = simulated_parser()
    parser.exit_on_error = False
    flags = re.findall(r"--([a-z-]+)", parser.format_usage())
    for name, value in args.items():
        try:
            _, unknown = parser.parse_known_args(list(as_flags({name: value})))
            if unknown:
                yield (name,), f"the simulated engine does not take this; {suggest(name, flags)}"
        except argparse.ArgumentError as error:
            yield (name,), error.message


def stage_of(role: str) -> Stage:
    """Return the part of a request that a role of this name serves: prefill, decode or whole."""
    return _STAGES.get(role, "whole")
