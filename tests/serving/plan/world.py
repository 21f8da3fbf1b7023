"""Drives the planner as the reconciler does, against a fake cluster and in virtual time.

An engine's env says how it behaves: `BAD: crash` exits as it starts, `BAD: hang` never gets ready,
and `BAD: stuck` never falls asleep.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import msgspec

from policies import ScalingPolicy
from policies.faults import Faults
from router.flow.traffic import Demand, StageLoad, TenantLoad, Traffic
from serving.autoscaler import Counts, Scaler
from serving.config.file import parse_args
from serving.config.show import differences
from serving.fleet.cluster import NodeDemand
from serving.fleet.operations import describe_model
from serving.fleet.preview import preview
from serving.fleet.state import FleetState
from serving.plan.actions import Fail, Ready, Sleep, Start, Stop
from serving.plan.lifecycle import KILL_WAIT
from serving.plan.outlook import outlook_of
from serving.plan.planner import plan
from serving.plan.scaling import take_traffic
from tests.serving.plan.fake_cluster import Cluster

# How many seconds each takes.
ENTRY_START = 5.0
WORKER_START = 1.0
CRASH = 2.0
STOP = 1.0
SWAP_STEP = 2.0  # to fall asleep, or to wake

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
        self.hub_answers = True  # or else a fetch of weights does not end
        self.history = []
        self.watchers = []  # called after each pass, with its actions
        self._granted = set()
        self._on_gpu = {}  # the engines that truly use their GPUs: the placement and until when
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
        return {
            "changes": differences(self.config, new),
            **preview(self.state, new, self.nodes, self.now),
        }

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
        self._check_one_awake()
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
            self._check_drained(action.model, action.replica, action.replica.leaving.since)
        if isinstance(action, Sleep):
            self._check_drained(action.model, action.replica, action.replica.turn_since)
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
        for model_state in self.state.models:
            if self.hub_answers:
                model_state.fetched = dict.fromkeys(model_state.fetched, True)
        for model_state, replica, process in self.state.all_processes():
            if replica.leaving and replica.leaving.stopping_since:
                if process.running:
                    stopped = self.now - replica.leaving.stopping_since >= STOP
                    process.phase = "stopped" if stopped else process.phase
            elif process.phase == "starting":
                yield from self._come_up(model_state, replica, process)
            elif process.phase == "ready" and process.order_done != replica.order:
                stuck = _env(model_state, replica).get("BAD") == "stuck"
                if self.now - replica.turn_since >= SWAP_STEP and not stuck:
                    process.order_done = replica.order
            elif process.index == 0 and replica.serving:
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
        elif staying and (
            age >= WORKER_START if process.index else bad in (None, "stuck") and age >= ENTRY_START
        ):
            yield Ready(model_state, replica, process.index)

    def _check_drained(self, model_state, replica, since):
        entry = replica.entry
        if entry.phase == "ready" and self.streams.get(entry.id, 0) > self.now:
            assert self.now - since >= model_state.spec.drain_timeout, "cut a stream"

    def _check_one_awake(self):
        """Assert that no two engines use one GPU, by their orders and not by the planner's turns.

        An engine whose actor is killed takes a while to die, even if it was thought to have failed.
        """
        for model_state, replica, process in self.state.all_processes():
            if process.id and model_state.sleeps(replica):
                asleep = process.order_done == replica.order and replica.order % 2
                until = self.now + (0 if asleep or process.phase == "stopped" else KILL_WAIT / 2)
                self._on_gpu[process.id] = replica.placement.id, until
        self._on_gpu = {key: use for key, use in self._on_gpu.items() if use[1] > self.now}
        placements = [placement for placement, _ in self._on_gpu.values()]
        assert len(placements) == len(set(placements)), "two are awake on one GPU"

    def _check_books(self):
        """Assert that no node is overbooked, and that no engine runs without a placement."""
        cpus, gpus, counted = Counter(), Counter(), set()
        for model_state, replica in self.state.all_replicas():
            if replica.placement and replica.placement.id not in counted:
                counted.add(replica.placement.id)
                for node, bundle in zip(
                    replica.placement.nodes, model_state.bundles(replica), strict=True
                ):
                    cpus[node] += bundle.cpus
                    gpus[node] += bundle.gpus
            elif not replica.placement:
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


class Town(Cloud):
    """A cloud with clients, whose traffic reaches the records through the real autoscaler.

    A request waits until its model has a replica that serves, and then runs for `length` seconds.
    """

    def __init__(self, *gpus, full=True):
        super().__init__(*gpus, full=full)
        self.steady = {}  # by model: the keys of a request that is sent at every report
        self.requests = []  # the open ones
        self.waits = defaultdict(list)  # of those that have begun, by model
        self._scalers = defaultdict(lambda: Scaler(Faults("")))
        self._reported_at = self.now

    def send(self, name, priority=0, tenant="t", length=1.0):
        self.requests.append(Call(name, priority, tenant, length, self.now))
        return self

    def ask(self, name, **keys):
        """Send one request, run until it has ended, and return how long it waited."""
        call = self.send(name, **keys).requests[-1]
        self.until(lambda: call not in self.requests)
        return call.began - call.sent

    def step(self):
        """Run and check one pass, and return its actions."""
        if self.now > self._reported_at:
            for name, keys in self.steady.items():
                self.send(name, **keys)
            for model_state in self.state.models:
                if model_state.scaled and not model_state.removed:
                    traffic = self._serve(model_state)
                    take_traffic(model_state, self._scalers[model_state.name], traffic, self.now)
            self._reported_at = self.now
        return super().step()

    def awake(self):
        """Return the names of the models of the replicas that serve."""
        return sorted(m.name for m, replica in self.state.all_replicas() if replica.serving)

    def handovers(self):
        """Return who gave a GPU to whom and why, in order."""
        given = [(h.at, m.name, h.to, h.why) for m in self.state.models for h in m.handovers]
        return [each[1:] for each in sorted(given)]

    def _serve(self, model_state):
        """Begin and end a model's requests, and return the report of them."""
        serving = [replica.entry.id for replica in model_state.role_replicas if replica.serving]
        own = [call for call in self.requests if call.model == model_state.name]
        for call in own:
            if call.began is None and serving:
                call.began = self.now
                self.waits[call.model].append(self.now - call.sent)
                for key in serving:
                    self.streams[key] = max(self.streams.get(key, 0), self.now + call.length)
            elif call.began and self.now >= call.began + call.length:
                self.requests.remove(call)
        running = sum(1 for call in own if call.began and self.now < call.began + call.length)
        arrivals = sum(1 for call in own if call.sent >= self._reported_at)
        loads = Counter((call.priority, call.tenant) for call in own)
        return Traffic(
            seconds=self.now - self._reported_at,
            firm=Demand(arrivals, queued=sum(1 for call in own if call.began is None)),
            stages={"whole": StageLoad(len(serving), running=running)},
            busy=bool(own),
            tenants=tuple(TenantLoad(*key, count) for key, count in loads.items()),
        )


@dataclass(eq=False)
class Call:
    """One request in a `Town`."""

    model: str
    priority: int
    tenant: str
    length: float
    sent: float
    began: float | None = None


class Wants(ScalingPolicy):
    """A policy that wants a fixed number of replicas while there are requests."""

    count: int

    def desired(self, state, load, now):
        return self.count if load.queued or load.running or load.arrivals else 0


def on_demand(name, wants=1, least=0, gpus=1, version="1", bad=None, **keys):
    """Return an autoscaled model that wants so many replicas while it has requests."""
    policy = {"pluginRef": f"{__name__}:Wants", "parameters": {"count": wants}}
    scaling = {"minReplicas": least, "maxReplicas": wants, "scaleDownDelay": "1h"}
    scaling |= {"scalingPolicy": policy} | keys.pop("autoscaling", {})
    only = role(version=version, bad=bad, resources={"gpus": gpus}, **keys.pop("role", {}))
    return model(only, name=name, autoscaling=scaling, **keys)


def _env(model_state, replica):
    return model_state.revisions[replica.revision].roles[replica.role].env
