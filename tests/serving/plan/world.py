"""Drives the planner as the reconciler does, against a fake cluster and in virtual time.

An engine's env says how it behaves: `BAD: crash` exits as it starts, `BAD: hang` never gets ready.
"""

import math
from collections import Counter

import msgspec

from serving.autoscaler import Counts
from serving.config.file import parse_args
from serving.config.show import differences
from serving.fleet.cluster import NodeDemand
from serving.fleet.operations import describe_model, preview
from serving.fleet.state import FleetState
from serving.plan.actions import Fail, Ready, Start, Stop
from serving.plan.outlook import outlook_of
from serving.plan.planner import plan
from tests.serving.plan.fake_cluster import Cluster

# How many seconds each takes.
ENTRY_START = 5.0
WORKER_START = 1.0
CRASH = 2.0
STOP = 1.0

MOST_PASSES_AT_ONCE = 60


def role(name="server", version="1", bad=None, **keys):
    env = {"VERSION": version} | ({"BAD": bad} if bad else {})
    return {"name": name, "env": env, **keys}


def model(*roles, name="m", **keys):
    return {"name": name, "model": "org/base", "roles": list(roles or [role()]), **keys}


def by_group(**limits):
    """Return the keys of a model that rolls whole groups within these limits."""
    return {"rolloutStrategy": {"rollingUpdateConfiguration": limits}}


BY_ROLE = {"rolloutStrategy": {"type": "RoleRollingUpdate"}}


class World:
    """A fleet on a fake cluster, which has one node for each number of GPUs given."""

    def __init__(self, *gpus):
        self.now = 1000.0
        self.cluster = Cluster()
        self.state = FleetState("deploy", {})
        self.streams = {}  # an entry's id: when its last stream ends
        self.stream_length = 0.0  # every ready entry keeps being given streams this long
        self.history = []
        self.watchers = []  # called after each pass, with its actions
        self._granted = set()
        for count in gpus:
            self.cluster.add(count)
        self.nodes = self.cluster.read_nodes(self.now)

    def apply(self, *models, device="gpu"):
        """Make these models the live config."""
        args = {"device": device, "models": list(models)}
        self.config = parse_args(args)
        self.state.configure(args, self.config, self.now)
        return self

    def preview(self, *models):
        new = parse_args({"device": "gpu", "models": list(models)})
        return {"changes": differences(self.config, new), **preview(self.state, new, self.nodes)}

    def restart_fleet(self):
        """Save and reload the state, as a restart of the Fleet does."""
        self.state = FleetState.decode(msgspec.json.encode(self.state))
        self.config = parse_args(self.state.args)
        self.state.configure(self.state.args, self.config, self.now)

    def kill(self, name):
        """Fail the process with this name."""
        model_state, replica, process = self.find(name)
        self._apply(Fail(model_state, replica, process.index, "was killed"))

    def lose(self, node):
        """Remove a node without warning."""
        del self.cluster.machines[node]

    def run(self, seconds, tick=0.5):
        """Let time pass. At each tick the planner runs until it has nothing to do."""
        end = self.now + seconds
        while self.now < end:
            quiet = any(not self.step() for _ in range(MOST_PASSES_AT_ONCE))
            assert quiet, f"the planner spins: {[type(a) for _, a in self.history[-6:]]}"
            self.now += tick
        return self

    def until(self, condition, limit=600):
        """Run until the condition holds, and return how long that took."""
        start = self.now
        while not condition():
            assert self.now - start < limit, self.status()
            self.run(0.5)
        return self.now - start

    def settle(self):
        """Run until every model's rollout is complete, and a little longer."""
        self.until(lambda: all(self.rollout(name) == "complete" for name in self.state.servings))
        return self.run(3)

    def step(self):
        """Run and check one pass, and return its actions."""
        self.nodes = self.cluster.read_nodes(self.now)
        self._grant()
        for action in self._news():
            self._apply(action)
        busy = {key for key, end in self.streams.items() if end > self.now}
        actions = plan(self.state.models, self.nodes, busy, self.now)
        for action in actions:
            self._apply(action)
        self._release()
        self._check_books()
        for watcher in self.watchers:
            watcher(actions)
        self.state.forget_removed()
        return actions

    def watch(self, measure):
        """Return a list that gains `measure()` after each pass."""
        seen = [measure()]
        self.watchers.append(lambda _: seen.append(measure()))
        return seen

    def find(self, name):
        """Return the model, the role replica and the process that have this name."""
        return next((m, r, p) for m, r, p in self.state.all_processes() if m.name_of(r, p) == name)

    def role_replicas(self, name="m"):
        return list(self.state.servings[name].role_replicas)

    def ready(self, name="m"):
        """Return the version of each ready role replica, by its entry's name."""
        model_state = self.state.servings[name]
        return {
            model_state.name_of(replica, replica.entry): _env(model_state, replica)["VERSION"]
            for replica in self.role_replicas(name)
            if replica.ready
        }

    def versions(self, name="m"):
        """Return the versions of the ready role replicas as one string, such as "112"."""
        return "".join(version for _, version in sorted(self.ready(name).items()))

    def placed(self, name="m"):
        return [replica for replica in self.role_replicas(name) if replica.placement]

    def ids(self):
        """Return each process's id, by its name. A restart changes the id."""
        return {
            model_state.name_of(replica, process): process.id
            for model_state, replica, process in self.state.all_processes()
        }

    def restarted_since(self, ids):
        return {name for name, key in self.ids().items() if key != ids.get(name)}

    def status(self, name="m"):
        return describe_model(self.state.servings[name], self.nodes)

    def rollout(self, name="m"):
        return self.status(name)["rollout"]["state"]

    def times(self, kind):
        """Return when each action of this class was applied."""
        return [when for when, action in self.history if isinstance(action, kind)]

    def _apply(self, action):
        if isinstance(action, Start):
            assert action.replica.placement.granted
        if isinstance(action, Stop):
            self._check_drained(action.model, action.replica)
        self.history.append((self.now, action))
        action.apply(self.now)

    def _grant(self):
        for model_state, replica in self.state.all_replicas():
            if (placement := replica.placement) and not placement.granted:
                bundles = model_state.bundles(replica)
                placement.granted = self.cluster.grant(placement.id, placement.nodes, bundles)
                self._granted.add(placement.id)

    def _release(self):
        wanted = {
            replica.placement.id for _, replica in self.state.all_replicas() if replica.placement
        }
        for key in self._granted - wanted:
            self.cluster.release(key)
        self._granted &= wanted

    def _news(self):
        """Move the fake engines along, and yield the actions that their news would cause."""
        for model_state, replica, process in self.state.all_processes():
            if replica.leaving and replica.leaving.stopping_since:
                if process.running:
                    stopped = self.now - replica.leaving.stopping_since >= STOP
                    process.phase = "stopped" if stopped else process.phase
            elif process.phase == "starting":
                yield from self._come_up(model_state, replica, process)
            elif process.index == 0 and replica.ready:
                process.adapters = model_state.adapters_for(replica)
                end = self.streams.get(process.id, -math.inf)
                self.streams[process.id] = max(end, self.now + self.stream_length)

    def _come_up(self, model_state, replica, process):
        bad, age = _env(model_state, replica).get("BAD"), self.now - process.since
        staying = not replica.leaving and all(
            node in self.nodes for node in replica.placement.nodes
        )
        if bad == "crash" and age >= CRASH:
            yield Fail(model_state, replica, process.index, "exited with status 1")
        elif staying and (age >= WORKER_START if process.index else not bad and age >= ENTRY_START):
            yield Ready(model_state, replica, process.index)

    def _check_drained(self, model_state, replica):
        entry = replica.entry
        if entry.phase == "ready" and self.streams.get(entry.id, 0) > self.now:
            assert self.now - replica.leaving.since >= model_state.spec.drain_timeout, (
                "cut a stream"
            )

    def _check_books(self):
        """Assert that no node is overbooked, and that no engine runs without a placement."""
        cpus, gpus = Counter(), Counter()
        for model_state, replica in self.state.all_replicas():
            if replica.placement:
                for node, bundle in zip(
                    replica.placement.nodes, model_state.bundles(replica), strict=True
                ):
                    cpus[node] += bundle.cpus
                    gpus[node] += bundle.gpus
            else:
                assert not replica.started, "an engine has no placement"
        for name, node in self.nodes.items():
            assert cpus[name] <= node.cpus + 1e-6 and gpus[name] <= node.gpus + 1e-6, "overbooked"


class Cloud(World):
    """A world with Ray's autoscaler, which refuses to add a node if `full` is set."""

    def __init__(self, *gpus, full=True):
        super().__init__(*gpus)
        self.full = full
        self.demand = NodeDemand(verdict_wait=2)

    def step(self):
        """Run and check one pass, and return its actions."""
        for verdict in self.demand.verdicts(self.demand.stand_ins if self.full else (), self.now):
            self._apply(verdict)
        actions = super().step()
        self.demand.update(self.state, self.now)
        return actions

    def scale(self, name, groups, in_use=True, **roles):
        """Set a model's counts, as its autoscaler would."""
        model_state = self.state.servings[name]
        model_state.scaled = Counts(groups, model_state.scaled.roles | roles)
        model_state.in_use = in_use
        return self

    def asked(self):
        """Return the GPUs of each bundle of each stand-in that Ray's autoscaler is shown."""
        return sorted(
            [bundle.gpus for bundle in ask.bundles] for ask in self.demand.stand_ins.values()
        )

    def outlook(self, name):
        return outlook_of(self.state.servings[name])

    def nodes_of(self, name):
        return sorted(replica.placement.nodes[0] for replica in self.placed(name))

    def counts(self, *names):
        """Return how many role replicas of each of these models are ready."""
        return [len(self.ready(name)) for name in names]


def _env(model_state, replica):
    return model_state.revisions[replica.revision].roles[replica.role].env
