"""Drives the planner as the reconciler does, against a fake cluster and in virtual time.

An engine's env says how it behaves: `BAD: crash` exits as it starts, `BAD: hang` never gets ready.
"""

import math
from collections import Counter

import msgspec

from serving.autoscaler import Counts
from serving.config.file import parse_args
from serving.config.show import differences
from serving.fleet import operations
from serving.fleet.cluster import NodeDemand
from serving.fleet.operations import preview
from serving.fleet.state import FleetState
from serving.plan.actions import Fail, Ready, Start, Stop
from serving.plan.planner import plan
from serving.plan.rollout import outlook_of
from tests.serving.plan.cluster import Cluster

ENTRY_START, WORKER_START, CRASH, STOP = 5.0, 1.0, 2.0, 1.0
MOST_PASSES_AT_ONCE = 60


def role(name="server", version="1", bad=None, **keys):
    env = {"VERSION": version} | ({"BAD": bad} if bad else {})
    return {"name": name, "env": env, **keys}


def model(*roles, name="m", **keys):
    return {"name": name, "model": "org/base", "roles": list(roles or [role()]), **keys}


def by_group(**limits):
    return {"rolloutStrategy": {"rollingUpdateConfiguration": limits}}


BY_ROLE = {"rolloutStrategy": {"type": "RoleRollingUpdate"}}


class World:
    def __init__(self, *gpus):
        self.now = 1000.0
        self.cluster = Cluster()
        self.state = FleetState("deploy", {})
        self.streams = {}  # an entry's id: when its last stream ends
        self.stream_length = 0.0  # of those that every ready entry keeps being given
        self.history = []
        self.watchers = []  # called after each pass, with its actions
        self._granted = set()
        for count in gpus:
            self.cluster.add(count)
        self.nodes = self.cluster.read_nodes(self.now)

    def apply(self, *models, device="gpu"):
        args = {"device": device, "models": list(models)}
        self.config = parse_args(args)
        self.state.configure(args, self.config, self.now)
        return self

    def preview(self, *models):
        new = parse_args({"device": "gpu", "models": list(models)})
        return {"changes": differences(self.config, new), **preview(self.state, new, self.nodes)}

    def restart_fleet(self):
        self.state = FleetState.decode(msgspec.json.encode(self.state))
        self.config = parse_args(self.state.args)
        self.state.configure(self.state.args, self.config, self.now)

    def kill(self, name):
        serving, unit, replica = self.find(name)
        self._apply(Fail(serving, unit, replica.index, "was killed"))

    def lose(self, node):
        del self.cluster.machines[node]

    def run(self, seconds, tick=0.5):
        end = self.now + seconds
        while self.now < end:
            quiet = any(not self.step() for _ in range(MOST_PASSES_AT_ONCE))
            assert quiet, f"the planner spins: {[type(a) for _, a in self.history[-6:]]}"
            self.now += tick
        return self

    def until(self, condition, limit=600):
        """Returns how long it took."""
        start = self.now
        while not condition():
            assert self.now - start < limit, self.status()
            self.run(0.5)
        return self.now - start

    def settle(self):
        self.until(lambda: all(self.rollout(name) == "complete" for name in self.state.servings))
        return self.run(3)

    def step(self):
        self.nodes = self.cluster.read_nodes(self.now)
        self._grant()
        for action in self._news():
            self._apply(action)
        busy = {key for key, end in self.streams.items() if end > self.now}
        actions = plan(self.state.servings.values(), self.nodes, busy, self.now)
        for action in actions:
            self._apply(action)
        self._release()
        self._check_books()
        for watcher in self.watchers:
            watcher(actions)
        self.state.forget_removed()
        return actions

    def watch(self, measure):
        """A list that gains `measure()` after each pass."""
        seen = [measure()]
        self.watchers.append(lambda _: seen.append(measure()))
        return seen

    def find(self, name):
        return next(r for r in self.state.replicas() if r[0].name_of(*r[1:]) == name)

    def units(self, name="m"):
        return list(self.state.servings[name].units.values())

    def ready(self, name="m"):
        """The version of each ready unit, by its entry's name."""
        serving = self.state.servings[name]
        return {
            serving.name_of(unit, unit.replicas[0]): _env(serving, unit)["VERSION"]
            for unit in self.units(name)
            if unit.ready
        }

    def versions(self, name="m"):
        return "".join(version for _, version in sorted(self.ready(name).items()))

    def placed(self, name="m"):
        return [unit for unit in self.units(name) if unit.placement]

    def ids(self):
        return {serving.name_of(unit, r): r.id for serving, unit, r in self.state.replicas()}

    def restarted_since(self, ids):
        return {name for name, key in self.ids().items() if key != ids.get(name)}

    def status(self, name="m"):
        return operations.describe_model(self.state.servings[name], self.nodes)

    def rollout(self, name="m"):
        return self.status(name)["rollout"]["state"]

    def times(self, kind):
        return [when for when, action in self.history if isinstance(action, kind)]

    def _apply(self, action):
        if isinstance(action, Start):
            assert action.unit.placement.granted
        if isinstance(action, Stop):
            self._check_drained(action.serving, action.unit)
        self.history.append((self.now, action))
        action.apply(self.now)

    def _grant(self):
        for serving, unit in self.state.units():
            if (placement := unit.placement) and not placement.granted:
                bundles = serving.bundles(unit)
                placement.granted = self.cluster.grant(placement.id, placement.nodes, bundles)
                self._granted.add(placement.id)

    def _release(self):
        wanted = {unit.placement.id for _, unit in self.state.units() if unit.placement}
        for key in self._granted - wanted:
            self.cluster.release(key)
        self._granted &= wanted

    def _news(self):
        for serving, unit, replica in self.state.replicas():
            if unit.leaving and unit.leaving.stopping_since:
                if replica.running:
                    stopped = self.now - unit.leaving.stopping_since >= STOP
                    replica.phase = "stopped" if stopped else replica.phase
            elif replica.phase == "starting":
                yield from self._come_up(serving, unit, replica)
            elif replica.index == 0 and unit.ready:
                replica.adapters = serving.adapters_for(unit)
                end = self.streams.get(replica.id, -math.inf)
                self.streams[replica.id] = max(end, self.now + self.stream_length)

    def _come_up(self, serving, unit, replica):
        bad, age = _env(serving, unit).get("BAD"), self.now - replica.since
        staying = not unit.leaving and all(node in self.nodes for node in unit.placement.nodes)
        if bad == "crash" and age >= CRASH:
            yield Fail(serving, unit, replica.index, "exited with status 1")
        elif staying and (age >= WORKER_START if replica.index else not bad and age >= ENTRY_START):
            yield Ready(serving, unit, replica.index)

    def _check_drained(self, serving, unit):
        entry = unit.replicas[0]
        if entry.phase == "ready" and self.streams.get(entry.id, 0) > self.now:
            assert self.now - unit.leaving.since >= serving.spec.drain_timeout, "cut a stream"

    def _check_books(self):
        cpus, gpus = Counter(), Counter()
        for serving, unit in self.state.units():
            if unit.placement:
                for node, bundle in zip(unit.placement.nodes, serving.bundles(unit), strict=True):
                    cpus[node] += bundle.cpus
                    gpus[node] += bundle.gpus
            else:
                assert not unit.started, "an engine has no placement"
        for name, node in self.nodes.items():
            assert cpus[name] <= node.cpus + 1e-6 and gpus[name] <= node.gpus + 1e-6, "overbooked"


class Cloud(World):
    """`full` says whether the autoscaler refuses to add a node."""

    def __init__(self, *gpus, full=True):
        super().__init__(*gpus)
        self.full, self.demand = full, NodeDemand(verdict_wait=2)

    def step(self):
        for verdict in self.demand.verdicts(self.demand.asks if self.full else (), self.now):
            self._apply(verdict)
        actions = super().step()
        self.demand.update(self.state, self.now)
        return actions

    def scale(self, name, groups, in_use=True, **roles):
        serving = self.state.servings[name]
        serving.scaled, serving.in_use = Counts(groups, serving.scaled.roles | roles), in_use
        return self

    def asked(self):
        return sorted([bundle.gpus for bundle in ask.bundles] for ask in self.demand.asks.values())

    def outlook(self, name):
        return outlook_of(self.state.servings[name])

    def nodes_of(self, name):
        return sorted(unit.placement.nodes[0] for unit in self.placed(name))

    def counts(self, *names):
        return [len(self.ready(name)) for name in names]


def _env(serving, unit):
    return serving.revisions[unit.revision].roles[unit.role].env
