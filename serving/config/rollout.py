"""How many groups, or replicas of a role, a rollout may change at once."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from policies.settings import Problem, Settings, Written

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
