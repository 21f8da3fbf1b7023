"""The `autoscaling` section, of a model or of a role."""

from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple

from pydantic import Field, field_serializer

from policies.registry import ScalingRef
from policies.settings import Count, Problem, Settings, Written
from policies.units import Duration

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
