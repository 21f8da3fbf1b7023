"""Random edits, failures and restarts. Set PLANNER_SEEDS to try more of them."""

import copy
import itertools
import math
import os
import random
from collections import Counter, defaultdict

import pytest

from serving.autoscaler import Counts
from serving.plan.actions import LONGEST_BACK_OFF, Drain, Place, Start
from serving.plan.records import RELEASE_LAG
from tests.serving.plan.world import BY_ROLE, Cloud, World, by_group, model, role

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

    def mend(self):
        self.limits["partition"] = 0
        for keys in self.roles.values():
            keys.update(version="last", bad=None)

    def _a_role(self):
        return self.rng.choice(list(self.roles.values()))


class ScaledSpec(Spec):
    """Its groups, its roles or both are autoscaled, from zero or from one."""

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
    """maxUnavailable and maxSurge, worked out apart from the code under test."""

    def count(share, rounding):
        return share if isinstance(share, int) else rounding(int(share[:-1]) * wanted / 100)

    if written.max_unavailable is None and written.max_surge is None:
        return 1, 1
    surge = count(written.max_surge or 0, math.ceil)
    return max(count(written.max_unavailable, math.floor), not surge), surge


def rows_of(serving):
    """What rolls: its key, how many are wanted, its limits, and the units of each member."""
    spec, rows = serving.spec, defaultdict(lambda: defaultdict(list))
    roles = {r.name: r for r in spec.roles}
    for unit in serving.units.values():
        if not spec.rolls_by_role:
            rows[None][unit.group_index, unit.group].append(unit)
        elif unit.role in roles:
            rows[unit.group, unit.role][unit.index, unit.id].append(unit)
    for key, members in rows.items():
        written = roles[key[1]] if key else spec.rollout_strategy.rolling_update_configuration
        wanted = written.replicas if key else spec.replicas
        yield key, wanted, limits_of(written, wanted), members


def doubled(serving):
    """Units of groups that share a number, as a change of strategy in mid-surge leaves them."""
    groups = Counter(
        index for index, _ in {(u.group_index, u.group) for u in serving.units.values()}
    )
    return {unit.id for unit in serving.units.values() if groups[unit.group_index] > 1}


def answers(roles):
    return bool(set(roles) - {"prefill", "decode"}) or len(set(roles)) == 2


def answers_when_up(spec):
    """A split model with one of its roles scaled to 0 has no availability to keep."""
    return answers([r.name for r in spec.roles if r.replicas])


class Referee:
    """Checks each pass against the limits. Failures may exceed them; the planner may not."""

    def __init__(self, world):
        self.world = world
        self.allowed = defaultdict(int)  # an edit cannot take back what is already under way
        self.were_leaving = set()
        world.watchers.append(self.check)

    def check(self, actions):
        for serving in self.world.state.servings.values():
            own = [action for action in actions if action.serving is serving]
            retired = {a.unit.id for a in own if isinstance(a, Drain) and a.cause == "replaced"}
            if serving.spec.rolls_by_role:
                retired -= doubled(serving)
            placed = {a.unit.id for a in own if isinstance(a, Place)}
            for key, wanted, (unavailable, surge), members in rows_of(serving):
                if retired and (key or answers_when_up(serving.spec)):
                    self._check_available(members, retired, wanted - unavailable, by_role=bool(key))
                self._check_surge((serving.name, key), members, placed, wanted + surge)
            for action in own:
                if isinstance(action, Start):
                    self._check_gang(serving, action.unit)
        self.were_leaving = {unit.id for _, unit in self.world.state.units() if unit.leaving}

    def _check_available(self, members, retired, floor, by_role):
        def available(counts):
            up = {key: [u.role for u in units if counts(u)] for key, units in members.items()}
            return len({key[0] for key in up if (up[key] if by_role else answers(up[key]))})

        def was_ready(unit):
            just_left = unit.id in retired and unit.id not in self.were_leaving
            up = all(replica.phase == "ready" for replica in unit.replicas)
            return unit.ready or (just_left and up)

        before, after = available(was_ready), available(lambda unit: unit.ready)
        assert after >= min(before, floor), "broke maxUnavailable"

    def _check_surge(self, key, members, placed, ceiling):
        def counts(unit):
            return unit.live or unit.leaving.cause == "replaced"

        present = [units for units in members.values() if any(map(counts, units))]
        holding = [units for units in present if any(unit.placement for unit in units)]
        if len(present) <= ceiling:
            self.allowed[key] = ceiling
        self.allowed[key] = max(self.allowed[key], ceiling)
        fresh = any(all(u.id in placed for u in units if u.placement) for units in holding)
        assert not fresh or len(holding) <= self.allowed[key], "broke maxSurge"

    def _check_gang(self, serving, unit):
        group = [u for u in serving.units.values() if u.group == unit.group and u.live]
        if not any(u.has_worked for u in group) and len({u.revision for u in group}) == 1:
            held = [u.role for u in group if u.granted]
            least = serving.spec.gang_policy.min_role_replicas
            for spec in serving.spec.roles:
                if unit.revision == serving.target == serving.aim:
                    assert held.count(spec.name) >= least.get(spec.name, spec.replicas), "no gang"


class History:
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
        running = [s.name_of(unit, r) for s, unit, r in state.replicas() if r.running]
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

    def mend(self):
        for machine in self.world.cluster.machines.values():
            machine.grants = True
        for spec in self.specs:
            spec.mend()
        self.apply()

    def make_room(self):
        for spec, rack in itertools.product(self.specs, "ab"):
            self.world.cluster.add(64, rack=rack)
            spec.keys["startupTimeout"] = 21
        self.world.run(RELEASE_LAG)
        self.apply()
        self.come_to_rest()

    def come_to_rest(self):
        """Until nothing moves for longer than a back-off. A bad engine may go on restarting."""

        def layout():
            units = self.world.state.units()
            return {(u.id, u.placement and u.placement.id, u.has_worked) for _, u in units}

        for _ in range(20):
            before = layout()
            self.world.run(LONGEST_BACK_OFF + 15, tick=3)
            if layout() == before:
                return
        pytest.fail("never came to rest")


def is_explained(status):
    waiting = [r for r in status["replicas"] if r["state"] == "pending" and r.get("message")]
    return status["rollout"]["state"] == "complete" or status["rollout"]["message"] or waiting


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_history_keeps_the_limits_converges_and_leaves_nothing_behind(seed):
    history = History(seed, world := World())
    Referee(world)
    for _ in range(25):
        history.something_happens()

    # With a good spec on the nodes that are left, it gets there or says why not.
    history.mend()
    history.come_to_rest()
    assert all(is_explained(world.status(spec.name)) for spec in history.specs)

    # With room to spare, it gets there.
    history.make_room()
    for spec in history.specs:
        wanted = spec.keys["replicas"] * sum(keys["replicas"] for keys in spec.roles.values())
        assert world.rollout(spec.name) == "complete"
        assert list(world.ready(spec.name).values()) == ["last"] * wanted
        assert len(world.units(spec.name)) == wanted

    check_nothing_is_left(world)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_any_history_of_autoscaled_counts_converges_and_leaves_nothing_behind(seed):
    history = History(seed, world := Cloud(), ScaledSpec)
    rng = history.rng
    for _ in range(25):
        serving = rng.choice(list(world.state.servings.values()))
        totals = {role.name: rng.choice([0, 1, 2, 5]) for role in serving.spec.roles}
        serving.scaled, serving.in_use = Counts.holding(serving.spec, totals), rng.random() < 0.7
        history.something_happens()

    history.mend()
    history.come_to_rest()
    assert all(is_explained(world.status(spec.name)) for spec in history.specs)

    history.make_room()
    for name, serving in world.state.servings.items():
        wanted = sum(map(serving.scaled.total, serving.scaled.roles))
        assert world.rollout(name) == "complete"
        assert list(world.ready(name).values()) == ["last"] * wanted
        assert len(world.units(name)) == wanted
    check_nothing_is_left(world)
    assert not world.demand.asks


def check_nothing_is_left(world):
    world.apply(model(name="idle", replicas=0)).run(30, tick=2)
    assert list(world.state.servings) == ["idle"]
    assert not any(machine.held for machine in world.cluster.machines.values())
