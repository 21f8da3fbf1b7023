"""The GPUs that sleepers share: who lives on each, and how many more its memory allows.

A share is one placement group and the sleepers that name it, which all need the same resources.
A sleeper keeps a little of each GPU's memory, and its weights in its node's RAM.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from serving.config.role import Bundle
from serving.engine_args import AWAKE_GPU_SHARE, memory_share
from serving.plan.actions import Action, Evict, Stop
from serving.plan.capacity import EPSILON
from serving.plan.records import (
    Footprint,
    ModelState,
    Node,
    Placement,
    RoleReplica,
)

ASSUMED_GPU_FOOTPRINT = 0.02  # 1.6 GB of 80, until a model's has been measured


class Sleeper(NamedTuple):
    """A replica that takes turns on its GPUs, with its model."""

    model: ModelState
    replica: RoleReplica

    @property
    def has_sibling(self) -> bool:
        """Whether its model could answer without it."""
        return any(r.ready and r is not self.replica for r in self.model.role_replicas)

    def load(self, now: float) -> float:
        """Return the share of the time for which it is likely to want its GPUs."""
        placed = sum(1 for r in self.model.role_replicas if r.live and r.placement)
        return self.model.usage.activity(now) / (placed or 1)

    def worth(self, now: float) -> tuple[bool, bool, bool, float]:
        """Return a sort key by which the sleeper that would be missed least comes first."""
        only_one = not self.has_sibling
        in_use = self.model.in_use and (only_one or self.replica.holds_gpu)
        return in_use, only_one, self.replica.started, self.load(now)


@dataclass(eq=False)
class Share:
    """One set of GPUs, and the sleepers that live on it."""

    placement: Placement
    bundles: tuple[Bundle, ...]
    members: list[Sleeper] = field(default_factory=list)  # including those that are leaving

    @property
    def node(self) -> str:
        return self.placement.nodes[0]

    @property
    def staying(self) -> list[Sleeper]:
        return [member for member in self.members if member.replica.live]

    @cached_property
    def holder(self) -> Sleeper | None:
        """The one member that may be using the GPUs."""
        return next((member for member in self.members if member.replica.holds_gpu), None)

    @property
    def is_starting(self) -> bool:
        return self.holder is not None and self.holder.replica.entry.phase == "starting"

    def load(self, now: float, without: ModelState | None = None) -> float:
        """Return the share of the time for which its members are likely to want it."""
        return sum(member.load(now) for member in self.staying if member.model is not without)


class Shares:
    """All the shares, during one pass, with the sleepers that the pass has added to them."""

    def __init__(self, models: Collection[ModelState], nodes: Mapping[str, Node]) -> None:
        self._models = models
        self._nodes = nodes
        self._by_id: dict[str, Share] = {}
        for model in models:
            if any(revision.sleeps for revision in model.revisions.values()):
                for replica in model.role_replicas:
                    if (placement := replica.placement) and model.sleeps(replica):
                        if placement.id not in self._by_id:
                            self._by_id[placement.id] = Share(placement, model.bundles(replica))
                        self._by_id[placement.id].members.append(Sleeper(model, replica))

    def __iter__(self) -> Iterator[Share]:
        return iter(self._by_id.values())

    def of(self, replica: RoleReplica) -> Share | None:
        return self._by_id.get(replica.placement.id) if replica.placement else None

    def is_usable(self, share: Share) -> bool:
        """Return whether a share's node is there to stay."""
        return share.node in self._nodes and not self._nodes[share.node].draining

    def disturbs_a_start(self, action: Action) -> bool:
        """Return whether an action would free memory that a starting engine is measuring."""
        if isinstance(action, Stop) and action.replica.turn == "asleep":
            share = self.of(action.replica)
            return share is not None and share.is_starting
        return False

    def like(self, bundles: tuple[Bundle, ...]) -> list[Share]:
        """Return the shares that a sleeper with these needs could live on."""
        return [s for s in self if s.bundles == bundles and s.staying and self.is_usable(s)]

    def has_room(
        self, share: Share, model: ModelState, revision: str, without: Collection[Sleeper] = ()
    ) -> bool:
        """Return whether a share's memory allows a new sleeper, once these have gone."""
        gone = {member.replica.id for member in without}
        engines = _engines(member for member in share.members if member.replica.id not in gone)
        return self._fits(share, [*engines, (model, revision)])

    def end_excess(self, now: float) -> Iterator[Action]:
        """End a sleeper on each node where they have turned out to need more than there is."""
        relieved = set()
        for share in self:
            staying = share.staying
            if share.node not in relieved and not self._fits(share, _engines(staying)):
                relieved.add(share.node)
                least, *_, most = sorted(staying, key=lambda member: member.worth(now))
                yield Evict(least.model, least.replica, to=most.model.name, why="memory")

    def _fits(self, share: Share, engines: list[tuple[ModelState, str]]) -> bool:
        """Return whether these engines, each a model and a revision, could all live on a share."""
        if len(engines) < 2:
            return True  # an engine that is alone never sleeps
        footprints = [model.footprint or self._assumed for model, _ in engines]
        if share.bundles[0].gpus:
            awake = max(_awake_share(model, revision) for model, revision in engines)
            if awake + sum(footprint.gpu for footprint in footprints) > 1 + EPSILON:
                return False
        node = self._nodes.get(share.node)
        if not (node and node.memory):
            return True
        elsewhere = sum(ram for other, ram in self._ram[share.node].items() if other is not share)
        return elsewhere + sum(footprint.host for footprint in footprints) <= node.memory

    def add(self, share: Share, sleeper: Sleeper) -> None:
        """Count a sleeper that this pass places on a share."""
        share.members.append(sleeper)
        self._ram[share.node][share] = self._ram_of(share)

    @cached_property
    def _ram(self) -> dict[str, dict[Share, float]]:
        """The RAM that the sleepers of each share need, by node."""
        ram = defaultdict[str, dict[Share, float]](dict)
        for share in self:
            ram[share.node][share] = self._ram_of(share)
        return ram

    def _ram_of(self, share: Share) -> float:
        needs = [(member.model.footprint or self._assumed).host for member in share.staying]
        return sum(needs) if len(needs) > 1 else 0

    @cached_property
    def _assumed(self) -> Footprint:
        measured = [model.footprint.host for model in self._models if model.footprint]
        return Footprint(ASSUMED_GPU_FOOTPRINT, fmean(measured or [0]))


def _engines(sleepers: Iterable[Sleeper]) -> list[tuple[ModelState, str]]:
    return [(sleeper.model, sleeper.replica.revision) for sleeper in sleepers]


def _awake_share(model: ModelState, revision: str) -> float:
    """Return the share of a GPU's memory that an engine of this revision takes while awake."""
    return memory_share(model.revisions[revision].spec.roles[0].engine_args) or AWAKE_GPU_SHARE
