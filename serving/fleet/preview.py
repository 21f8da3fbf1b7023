"""What a new config would do to the engines: which restart, what would not fit, what is down."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from serving.config.root import Config
from serving.fleet.state import FleetState
from serving.plan.actions import Ready
from serving.plan.capacity import Capacity, Shape
from serving.plan.planner import ModelLayout, plan
from serving.plan.records import RELEASE_LAG, ModelState, Node, RoleReplica, groups_of, size_of
from serving.plan.replica_set import surplus

NO_EFFECTS: Mapping[str, list[str]] = {"restarts": [], "unplaceable": [], "downtime": []}
# A rollout's first step shows in a dozen passes. The Fleet does nothing else meanwhile.
MOST_TRIAL_PASSES = 40


def preview(
    state: FleetState, new: Config, nodes: Mapping[str, Node], now: float
) -> dict[str, list[str]]:
    """Return the processes that would restart, the groups with no room, and the models down."""
    # Configuring touches no replica, so the copy can share those.
    copies = {name: replace(m, revisions=dict(m.revisions)) for name, m in state.servings.items()}
    after = replace(state, servings=copies)
    after.configure({}, new, now)
    previews = [_ModelPreview(model) for model in after.models]
    capacity = Capacity(nodes.values(), after.models)
    for each in previews:
        capacity.free(each.model, each.leaving())
    return {
        "restarts": [name for each in previews for name in each.restarts()],
        "unplaceable": [message for each in previews for message in each.unplaceable(capacity)],
        "downtime": [_describe_downtime(state.servings[n]) for n in _going_down(after, nodes, now)],
    }


class _ModelPreview:
    """What would become of one model's replicas, now that it has its new config."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        layout = ModelLayout(model, now=0)
        sets = layout.replica_sets()
        self._groups = layout.groups
        self._removed = {r.id for each in sets for member in surplus(each) for r in member.replicas}
        self._removed |= {replica.id for _, replica in layout.dropped_replicas()}
        self._outdated = {r.id for each in sets for m in each.outdated() for r in m.replicas}

    def restarts(self) -> Iterator[str]:
        """Yield the names of the processes that a rollout would replace."""
        for replica in self.model.role_replicas:
            replaced = replica.id in self._outdated and replica.id not in self._removed
            if replaced and replica.placement:
                yield from (self.model.name_of(replica, process) for process in replica.processes)

    def leaving(self) -> list[RoleReplica]:
        """Return the replicas that would hold no resources in the end."""
        return [replica for replica in self.model.role_replicas if not self._stays(replica)]

    def unplaceable(self, capacity: Capacity) -> Iterator[str]:
        """Pack the new replicas around those that stay, and yield why any do not fit."""
        model = self.model
        topology = model.spec.network_topology
        shortages = Counter[str]()
        if model.revisions[model.launch_revision].sleeps:
            return  # it needs no GPUs of its own, and takes its turn on those that there are
        for staying, shapes in self._final_groups():
            domain = capacity.domain_of(staying, topology)
            if shapes and capacity.take(shapes, topology, domain) is None:
                shortages[capacity.describe_shortage(shapes, topology)] += 1
        for shortage, groups in shortages.items():
            yield f"{model.name}: {groups} of {model.wanted_groups} groups; each {shortage}"

    def _final_groups(self) -> Iterator[tuple[list[RoleReplica], list[Shape]]]:
        """Yield, for each group in the end, the replicas that stay and the shapes to be added."""
        model = self.model
        kept = {}
        for group in self._groups:
            if staying := [replica for replica in group.live if self._stays(replica)]:
                kept[group.index] = group.revision, staying
        groups = list(kept.values())
        groups += [(model.launch_revision, [])] * (model.wanted_groups - len(kept))
        for revision, staying in groups:
            wanted = Counter(size_of(model, revision).wanted)
            missing = wanted - Counter(replica.role for replica in staying)
            bundles = model.revisions[revision].bundles
            yield staying, [bundles[role] for role in missing.elements()]

    def _stays(self, replica: RoleReplica) -> bool:
        leaves = replica.id in self._removed or replica.id in self._outdated
        return replica.live and replica.placement is not None and not leaves


def _going_down(state: FleetState, nodes: Mapping[str, Node], now: float) -> Iterator[str]:
    """Yield the models that serve now, and would not at some point of their rollout.

    It runs the planner on a copy of the records, with engines that stop at once, and start only
    when there is nothing else to do.
    """
    watched = {m.name for m in state.models if _is_up(m) and _is_yet_to_roll(m)}
    if not watched:
        return
    trial = FleetState.decode(msgspec.json.encode(state))
    nodes = _without_other_users(nodes, state)
    for _ in range(MOST_TRIAL_PASSES):
        actions = plan(trial.models, nodes, (), now)
        for action in actions:
            action.apply(now)
        for name in sorted(watched):
            model = trial.servings[name]
            if not _is_up(model):
                yield name
            if not (_is_up(model) and _is_yet_to_roll(model)):
                watched.remove(name)
        if not watched:
            return
        _obey(trial, finish_starts=not actions, now=now)
        now += 0 if actions else RELEASE_LAG


def _obey(trial: FleetState, finish_starts: bool, now: float) -> None:
    """Do to the records what Ray and the engines would, if nothing went wrong."""
    for model, replica, process in trial.all_processes():
        model.fetched = dict.fromkeys(model.fetched, True)
        process.order_done = replica.order
        if replica.placement:
            replica.placement.granted = True
        if replica.stopping:
            process.phase = "stopped"
        elif finish_starts and process.phase == "starting":
            Ready(model, replica, process.index).apply(now)


def _without_other_users(nodes: Mapping[str, Node], state: FleetState) -> dict[str, Node]:
    """Return the nodes less what others have taken, so that only the records say what is free."""
    empty = [replace(n, free_cpus=n.cpus, free_gpus=n.gpus) for n in nodes.values()]
    ours = dict(nodes)
    for free in Capacity(empty, state.models).resources():
        node = nodes[free.node.id]
        cpus = node.cpus - max(free.cpus - node.free_cpus, 0)
        gpus = node.gpus - max(free.gpus - node.free_gpus, 0)
        ours[node.id] = replace(node, cpus=cpus, gpus=gpus, free_cpus=cpus, free_gpus=gpus)
    return ours


def _is_up(model: ModelState) -> bool:
    return any(group.available for group in groups_of(model))


def _is_yet_to_roll(model: ModelState) -> bool:
    """Return whether a model is to have a new revision, and no group is up on it yet."""
    updated = (
        group
        for group in groups_of(model)
        if all(model.is_on_revision(replica, model.target) for replica in group.live)
    )
    return model.rolling and model.wanted_groups > 0 and not any(g.ready for g in updated)


def _describe_downtime(model: ModelState) -> str:
    seconds = max(model.cold_starts.values(), default=0)
    how_long = f", which has taken about {seconds:.0f} s" if seconds >= 1 else ""
    return f"{model.name}, as its old engines stop before a new one starts{how_long}"
