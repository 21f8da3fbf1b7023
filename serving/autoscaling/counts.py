"""How many groups a model has, and how many replicas of each role are in a group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from serving.config.autoscaling import Scalable
from serving.config.model import Model


@dataclass(frozen=True, slots=True)
class Counts:
    groups: int
    roles: dict[str, int]

    @classmethod
    def first(cls, spec: Model) -> Self:
        return cls(spec.first_count, {role.name: role.first_count for role in spec.roles})

    @classmethod
    def holding(cls, spec: Model, totals: Mapping[str, int]) -> Self:
        """The fewest groups that hold this many of each role, as far as the spec allows."""
        roles = [role for role in spec.roles if role.range.most]
        filled = (math.ceil(totals[role.name] / role.range.most) for role in roles)
        groups = spec.range.clamp(max(filled, default=0))
        each = {name: math.ceil(total / (groups or 1)) for name, total in totals.items()}
        return cls(groups, each).within(spec)

    def carried_over(self, old: Model, new: Model) -> Self:
        """To a new spec. Only a `replicas` that has been edited overrules the scaling so far."""
        known = {role.name: role for role in old.roles}
        edited = {r.name: r.replicas for r in new.roles if _edited(known.get(r.name), r)}
        groups = new.replicas if _edited(old, new) else self.groups
        return type(self)(groups, self.roles | edited).within(new)

    def within(self, spec: Model) -> Self:
        roles = {r.name: r.range.clamp(self.roles.get(r.name, r.first_count)) for r in spec.roles}
        return type(self)(spec.range.clamp(self.groups), roles)

    def total(self, role: str) -> int:
        return self.groups * self.roles[role]


def _edited(old: Scalable | None, new: Scalable) -> bool:
    return "replicas" in new.model_fields_set and (not old or old.first_count != new.replicas)
