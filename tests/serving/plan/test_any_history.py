"""The planner under random edits, failures and restarts. Set PLANNER_SEEDS to try more."""

import copy
import itertools
import math
import os
import random
from collections import Counter, defaultdict

import pytest

from serving.autoscaler import Counts
from serving.plan.actions import LONGEST_BACK_OFF, Drain, Place, Start
from serving.plan.records import RELEASE_LAG, Footprint
from tests.serving.plan.world import BY_ROLE, Cloud, Town, World, by_group, model, on_demand, role

SEEDS = int(os.environ.get("PLANNER_SEEDS", "50"))
ROLE_SETS = [["server"], ["server"], ["server", "more"], ["more"], ["prefill", "decode"]]
LIMITS = [
    {},
    {},
    {"maxUnavailable": 1},
    {"maxUnavailable": 2, "maxSurge": 1},
    {"maxUnavailable": 0, "maxSurge": 1},
    {"maxUnavailable": "50%"},
    {"maxUnavailable": 0, "maxSurge": "50%"},
]


class Spec:
    """One model's config, and the edits that a user might make to it."""

    def __init__(self, name, rng):
        self.name, self.rng, self.earlier = name, rng, []
        self.keys = {"startupTimeout": 20, "drainTimeout": 8}
        self.roles, self.by_role, self.limits, self.least = {}, False, {}, None
        self.edit_roles()
        self.edit_groups()
        self.edit_strategy()

    def written(self):
        roles = [role(name, **keys) for name, keys in self.roles.items()]
        keys = dict(self.keys)
        if self.least is not None:
            least = {r["name"]: min(self.least, r["replicas"]) for r in roles}
            keys["gangPolicy"] = {"minRoleReplicas": least}
        if not self.by_role:
            return model(*roles, name=self.name, **keys, **by_group(**self.limits))
        if keys.get("recoveryPolicy") == "ServingGroupRecreate":
            del keys["recoveryPolicy"]
        return model(*(r | self.limits for r in roles), name=self.name, **keys, **BY_ROLE)

    def edit(self):
        self.rng.choice([getattr(self, name) for name in dir(self) if name.startswith("edit_")])()

    def edit_template(self):
        self.earlier.append(copy.deepcopy(self.roles))
        bad = self.rng.choice([None, None, None, "crash", "hang"])
        self._a_role().update(version=str(self.rng.randrange(4)), bad=bad)

    edit_template_again = edit_template

    def edit_back(self):
        self.roles = self.earlier.pop() if self.earlier else self.roles

    def edit_shape(self):
        gpus, workers = self.rng.choice([0.5, 1, 1, 2]), self.rng.randrange(2)
        self._a_role().update(
            resources={"gpus": gpus}, workerReplicas=workers, engineArgs={"tp": 1 + workers}
        )

    def edit_plugin(self):
        config = {"env": {"A": self.rng.choice("ab")}}
        scope = {"target": self.rng.choice(["All", "Worker"])}
        self.keys["plugins"] = [{"name": "replica-tweaks", "config": config, "scope": scope}]

    def edit_groups(self):
        self.keys["replicas"] = self.rng.choice([0, 1, 1, 2, 3, 4])

    def edit_role_count(self):
        self._a_role()["replicas"] = self.rng.choice([0, 1, 1, 2, 2, 3])

    def edit_roles(self):
        names = self.rng.choice(ROLE_SETS)
        fresh = {name: {"replicas": self.rng.choice([1, 1, 2, 3])} for name in names}
        self.roles = {name: self.roles.get(name, fresh[name]) for name in names}

    def edit_strategy(self):
        self.by_role = self.rng.random() < 0.4
        self.limits = self.rng.choice(LIMITS) | {"partition": self.rng.choice([0, 0, 0, 1, "50%"])}

    def edit_placement(self):
        self.least = self.rng.choice([None, 0, 1])
        policy = {"highestTierName": "rack", "mode": self.rng.choice(["hard", "soft"])}
        self.keys["networkTopology"] = self.rng.choice(
            [{}, {"groupPolicy": policy}, {"rolePolicy": policy}]
        )

    def edit_recovery(self):
        policies = ["None", "RoleRecreate", "ServingGroupRecreate"]
        self.keys["recoveryPolicy"] = self.rng.choice(policies)
        self.keys["restartGracePeriodSeconds"] = self.rng.choice([0, 3, 10])

    def repair(self):
        self.limits["partition"] = 0
        for keys in self.roles.values():
            keys.update(version="last", bad=None)

    def _a_role(self):
        return self.rng.choice(list(self.roles.values()))


class ScaledSpec(Spec):
    """A config whose groups, roles or both are autoscaled, from zero or from one."""

    def __init__(self, name, rng):
        super().__init__(name, rng)
        self.edit_scaling()

    def edit_scaling(self):
        self.of_groups, self.of_roles = self.rng.choice([(0, None), (1, None), (None, 0), (0, 1)])

    def written(self):
        written = super().written()
        parts = [(written, self.of_groups), *((r, self.of_roles) for r in written["roles"])]
        for part, least in parts:
            if least is not None:
                part["autoscaling"] = {"minReplicas": least, "maxReplicas": 4}
                del part["replicas"]
        return written


def limits_of(written, wanted):
    """Return maxUnavailable and maxSurge, worked out apart from the code under test."""

    def count(share, rounding):
        return share if isinstance(share, int) else rounding(int(share[:-1]) * wanted / 100)

    if written.max_unavailable is None and written.max_surge is None:
        return 1, 1
    surge = count(written.max_surge or 0, math.ceil)
    return max(count(written.max_unavailable, math.floor), 0 if surge else 1), surge


def replica_sets_of(model_state):
    """Yield each set that rolls: its key, its wanted size, its limits and its members."""
    spec = model_state.spec
    sets = defaultdict(lambda: defaultdict(list))
    roles = {r.name: r for r in spec.roles}
    for replica in model_state.role_replicas:
        if not spec.rolls_by_role:
            sets[None][replica.group_index, replica.group].append(replica)
        elif replica.role in roles:
            sets[replica.group, replica.role][replica.index, replica.id].append(replica)
    for key, members in sets.items():
        written = roles[key[1]] if key else spec.rollout_strategy.rolling_update_configuration
        wanted = written.replicas if key else spec.replicas
        yield key, wanted, limits_of(written, wanted), members


def in_doubled_groups(model_state):
    """Return the replicas of groups that share a number, after a mid-surge change of strategy."""
    groups = Counter(
        index for index, _ in {(r.group_index, r.group) for r in model_state.role_replicas}
    )
    return {replica.id for replica in model_state.role_replicas if groups[replica.group_index] > 1}


def answers(roles):
    return bool(set(roles) - {"prefill", "decode"}) or len(set(roles)) == 2


def answers_when_up(spec):
    """Return whether a model can answer at all. One with a split role at 0 cannot."""
    return answers([r.name for r in spec.roles if r.replicas])


class LimitChecker:
    """Checks each pass against the rollout limits. Failures may exceed them, but no plan may."""

    def __init__(self, world):
        self.world = world
        self.allowed = defaultdict(int)  # an edit cannot take back what is already under way
        self.were_leaving = set()
        world.watchers.append(self.check)

    def check(self, actions):
        for model_state in self.world.state.models:
            own = [action for action in actions if action.model is model_state]
            retired = {a.replica.id for a in own if isinstance(a, Drain) and a.cause == "replaced"}
            if model_state.spec.rolls_by_role:
                retired -= in_doubled_groups(model_state)
            placed = {a.replica.id for a in own if isinstance(a, Place)}
            for key, wanted, (unavailable, surge), members in replica_sets_of(model_state):
                if retired and (key or answers_when_up(model_state.spec)):
                    self._check_available(members, retired, wanted - unavailable, by_role=bool(key))
                self._check_surge((model_state.name, key), members, placed, wanted + surge)
            for action in own:
                if isinstance(action, Start):
                    self._check_gang(model_state, action.replica)
        self.were_leaving = {
            replica.id for _, replica in self.world.state.all_replicas() if replica.leaving
        }

    def _check_available(self, members, retired, floor, by_role):
        def available(counts):
            up = {key: [r.role for r in replicas if counts(r)] for key, replicas in members.items()}
            return len({key[0] for key in up if (up[key] if by_role else answers(up[key]))})

        def was_ready(replica):
            just_left = replica.id in retired and replica.id not in self.were_leaving
            up = all(process.phase == "ready" for process in replica.processes)
            return replica.ready or (just_left and up)

        before, after = available(was_ready), available(lambda replica: replica.ready)
        assert after >= min(before, floor), "broke maxUnavailable"

    def _check_surge(self, key, members, placed, ceiling):
        def counts(replica):
            return replica.live or replica.leaving.cause == "replaced"

        present = [replicas for replicas in members.values() if any(map(counts, replicas))]
        holding = [
            replicas for replicas in present if any(replica.placement for replica in replicas)
        ]
        if len(present) <= ceiling:
            self.allowed[key] = ceiling
        self.allowed[key] = max(self.allowed[key], ceiling)
        fresh = any(all(r.id in placed for r in replicas if r.placement) for replicas in holding)
        assert not fresh or len(holding) <= self.allowed[key], "broke maxSurge"

    def _check_gang(self, model_state, replica):
        group = [r for r in model_state.role_replicas if r.group == replica.group and r.live]
        if not any(r.has_worked for r in group) and len({r.revision for r in group}) == 1:
            held = [r.role for r in group if r.granted]
            least = model_state.spec.gang_policy.min_role_replicas
            for spec in model_state.spec.roles:
                if replica.revision == model_state.target == model_state.launch_revision:
                    assert held.count(spec.name) >= least.get(spec.name, spec.replicas), "no gang"


class History:
    """A random sequence of events that befall two models."""

    def __init__(self, seed, world, spec=Spec):
        self.rng = rng = random.Random(seed)
        self.world = world
        self.specs = [spec("m", rng), spec("other", rng)]
        for _ in range(rng.randint(1, 4)):
            self.add_node()
        self.apply()

    def apply(self, models=2):
        self.world.apply(*(spec.written() for spec in self.specs[:models]))

    def something_happens(self):
        happenings = [self.edit] * 7 + [self.kill, self.kill, self.upset_node, self.add_node]
        self.rng.choice([*happenings, self.world.restart_fleet, self.change_load])()
        for _ in range(self.rng.randrange(3)):
            self.world.step()
        self.world.run(self.rng.choice([0, 0, 1, 3, 8, 15, 40]), tick=1)

    def edit(self):
        spec = self.rng.choices(self.specs, [3, 1])[0]
        for _ in range(self.rng.choice([1, 1, 2])):
            spec.edit()
        self.apply(self.rng.choice([1, 2, 2, 2, 2]))

    def kill(self):
        state = self.world.state
        running = [
            m.name_of(r, process) for m, r, process in state.all_processes() if process.running
        ]
        if running and self.world.find(name := self.rng.choice(running))[2].running:
            self.world.kill(name)

    def add_node(self):
        self.world.cluster.add(self.rng.choice([1, 2, 4, 8]), rack=self.rng.choice("ab"))

    def upset_node(self):
        if machines := self.world.cluster.machines:
            name = self.rng.choice(list(machines))
            match self.rng.randrange(3):
                case 0:
                    self.world.lose(name)
                case 1:
                    machines[name].draining = True
                case 2:
                    machines[name].grants = False

    def change_load(self):
        self.world.stream_length = self.rng.choice([0, 4, 100])

    def repair(self):
        for machine in self.world.cluster.machines.values():
            machine.grants = True
        for spec in self.specs:
            spec.repair()
        self.apply()

    def add_spare_nodes(self):
        for spec, rack in itertools.product(self.specs, "ab"):
            self.world.cluster.add(64, rack=rack)
            spec.keys["startupTimeout"] = 21
        self.world.run(RELEASE_LAG)
        self.apply()
        self.come_to_rest()

    def come_to_rest(self):
        """Run until nothing moves for longer than a back-off. A bad engine may keep restarting."""

        def layout():
            replicas = self.world.state.all_replicas()
            return {(r.id, r.placement and r.placement.id, r.has_worked) for _, r in replicas}

        for _ in range(20):
            before = layout()
            self.world.run(LONGEST_BACK_OFF + 15, tick=3)
            if layout() == before:
                return
        pytest.fail("never came to rest")


def seeds(count):
    """Return this many seeds, of which only the first few are in the quick tests."""
    return [pytest.param(n, marks=pytest.mark.slow) if n >= 5 else n for n in range(count)]


def is_explained(status):
    """Return whether a rollout is complete, or its status says why not."""
    waiting = [r for r in status["replicas"] if r["state"] == "pending" and r.get("message")]
    return status["rollout"]["state"] == "complete" or status["rollout"]["message"] or waiting


@pytest.mark.parametrize("seed", seeds(SEEDS))
def test_any_history_keeps_the_limits_converges_and_leaves_nothing_behind(seed):
    world = World()
    history = History(seed, world)
    LimitChecker(world)
    for _ in range(25):
        history.something_happens()

    # With a good spec on the nodes that are left, it gets there or says why not.
    history.repair()
    history.come_to_rest()
    assert all(is_explained(world.status(spec.name)) for spec in history.specs)

    # With nodes to spare, it gets there.
    history.add_spare_nodes()
    for spec in history.specs:
        wanted = spec.keys["replicas"] * sum(keys["replicas"] for keys in spec.roles.values())
        assert world.rollout(spec.name) == "complete"
        assert list(world.ready(spec.name).values()) == ["last"] * wanted
        assert len(world.role_replicas(spec.name)) == wanted

    check_nothing_is_left(world)


@pytest.mark.parametrize("seed", seeds(SEEDS // 4))
def test_any_history_of_autoscaled_counts_converges_and_leaves_nothing_behind(seed):
    world = Cloud()
    history = History(seed, world, ScaledSpec)
    rng = history.rng
    for _ in range(25):
        model_state = rng.choice(list(world.state.models))
        totals = {role.name: rng.choice([0, 1, 2, 5]) for role in model_state.spec.roles}
        model_state.scaled, model_state.in_use = (
            Counts.for_totals(model_state.spec, totals),
            rng.random() < 0.7,
        )
        history.something_happens()

    history.repair()
    history.come_to_rest()
    assert all(is_explained(world.status(spec.name)) for spec in history.specs)

    history.add_spare_nodes()
    for name, model_state in world.state.servings.items():
        wanted = sum(map(model_state.scaled.total, model_state.scaled.roles))
        assert world.rollout(name) == "complete"
        assert list(world.ready(name).values()) == ["last"] * wanted
        assert len(world.role_replicas(name)) == wanted
    check_nothing_is_left(world)
    assert not world.demand.stand_ins


class SleeperSpec:
    """The config of a model that mostly sleeps, and the edits that a user might make to it."""

    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.keys = {"sleep": True, "startupTimeout": 20, "drainTimeout": 8}
        self.fixed = 0  # its number of replicas, while it is not autoscaled

    def written(self):
        written = on_demand(self.name, **self.keys)
        if self.fixed:
            del written["autoscaling"], written["sleep"]
            written["roles"][0]["replicas"] = self.fixed
        return written

    def edit(self):
        rng = self.rng
        self.fixed = rng.choice([0] * 6 + [1, 3])
        bad = rng.choice([None, None, "crash", "hang", "stuck"])
        template = {"version": str(rng.randrange(4)), "bad": bad}
        recovery = {"recoveryPolicy": "None", "restartGracePeriodSeconds": 5}
        delay = {"autoscaling": {"scaleDownDelay": rng.choice([10, 1000])}}
        edits = [template, template, recovery, delay, by_group(**rng.choice(LIMITS))]
        edits += [{"gpus": rng.choice([1, 1, 2])}, {"wants": rng.choice([1, 2, 3])}]
        self.keys |= rng.choice([*edits, {"sleep": rng.random() < 0.7}])

    def repair(self):
        self.fixed = 0
        self.keys.update(version="last", bad=None)


class SleeperHistory(History):
    """A random sequence of requests and faults among models that share a few GPUs."""

    def __init__(self, seed, world):
        self.rng = random.Random(seed)
        self.world = world
        self.specs = [SleeperSpec(name, self.rng) for name in "abcde"]
        self.add_node()
        self.apply()

    def apply(self, models=5):
        self.world.apply(*(spec.written() for spec in self.specs[:models]))

    def edit(self):
        self.rng.choice(self.specs).edit()
        self.apply(self.rng.choice([4, 5, 5, 5]))

    def add_node(self):
        machine = self.world.cluster.machines[self.world.cluster.add(self.rng.choice([1, 2]))]
        machine.memory = self.rng.choice([0, 3, 8])

    def change_load(self):
        self.world.steady = {self.rng.choice("abcd"): {"priority": self.rng.choice([-1, 0, 5])}}
        self.rng.choice(list(self.world.state.models)).footprint = Footprint(0.05, 1)

    def something_happens(self):
        rng, world = self.rng, self.world
        for _ in range(rng.randrange(3)):
            world.send(rng.choice("abcde"), rng.choice([-1, 0, 5]), rng.choice("tu"), length=3)
        world.run(rng.randrange(8), tick=1)
        faults = [self.kill, self.kill, world.restart_fleet, world.restart_fleet, self.change_load]
        rng.choice([self.edit] * 4 + faults * 2 + [self.upset_node, self.add_node])()
        for _ in range(rng.randrange(3)):
            world.step()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_any_history_of_sleepers_has_one_awake_on_a_gpu_and_answers_every_request(seed):
    world = Town()
    history = SleeperHistory(seed, world)
    for _ in range(60):
        history.something_happens()

    world.steady = {}
    world.cluster.add(2)
    history.repair()
    for _ in range(90):
        if world.run(10, tick=2).requests == []:
            break
    assert not world.requests

    world.cluster.add(64)
    for spec in history.specs:
        spec.keys["startupTimeout"] = 21
    history.apply()
    for _ in range(100):  # each old engine that is stuck holds its GPU until it times out
        if all(world.run(15, tick=5).rollout(spec.name) == "complete" for spec in history.specs):
            break
    for spec in history.specs:
        assert world.rollout(spec.name) == "complete", world.status(spec.name)["rollout"]["message"]
    for spec in history.specs:
        assert world.ask(spec.name) < 20
        assert set(world.ready(spec.name).values()) == {"last"}
    check_nothing_is_left(world)


def check_nothing_is_left(world):
    world.apply(model(name="idle", replicas=0)).run(30, tick=2)
    assert list(world.state.servings) == ["idle"]
    assert not any(machine.held for machine in world.cluster.machines.values())
