"""A fake of what the planner sees of Ray: nodes, single GPUs, grants, and counts that lag."""

from collections import deque
from dataclasses import dataclass, field

from serving.plan.records import Node

LAG = 1.0


@dataclass
class Machine:
    """One node, and the bundles that are reserved on it."""

    gpus: int
    cpus: float
    labels: dict
    draining: bool = False
    grants: bool = True
    memory: float = 0.0
    held: dict = field(default_factory=dict)  # (placement, position): (cpus, {device: share})

    def free_cpus(self):
        return round(self.cpus - sum(cpus for cpus, _ in self.held.values()), 4)

    def free_devices(self):
        free = [1.0] * self.gpus
        for _, shares in self.held.values():
            for device, share in shares.items():
                free[device] = round(free[device] - share, 4)
        return free

    def reserve(self, key, cpus, gpus):
        """Reserve a bundle on the fullest GPUs that will hold it. Return whether it fit."""
        share, count = min(gpus, 1), max(int(gpus), gpus > 0)
        roomy = sorted((free, i) for i, free in enumerate(self.free_devices()) if free >= share)
        if len(roomy) < count or cpus > self.free_cpus():
            return False
        self.held[key] = cpus, {device: share for _, device in roomy[:count]}
        return True


class Cluster:
    """The nodes of a fake Ray cluster."""

    def __init__(self):
        self.machines = {}
        self._added = 0
        self._counts = deque()

    def add(self, gpus, cpus=64, **labels):
        name, self._added = f"n{self._added}", self._added + 1
        self.machines[name] = Machine(gpus, cpus, labels)
        return name

    def grant(self, key, nodes, bundles):
        """Reserve all of a placement's bundles or none. Return whether it was granted."""
        machines = [self.machines.get(node) for node in nodes]
        for position, (machine, bundle) in enumerate(zip(machines, bundles, strict=True)):
            willing = machine and machine.grants and not machine.draining
            if not (willing and machine.reserve((key, position), bundle.cpus, bundle.gpus)):
                self.release(key)
                return False
        return True

    def release(self, key):
        for machine in self.machines.values():
            machine.held = {k: held for k, held in machine.held.items() if k[0] != key}

    def read_nodes(self, now):
        """Return the nodes as Ray would report them, with free counts that are `LAG` old."""
        fresh = {n: (m.free_cpus(), sum(m.free_devices())) for n, m in self.machines.items()}
        self._counts.append((now, fresh))
        while len(self._counts) > 1 and self._counts[1][0] <= now - LAG:
            self._counts.popleft()
        free = fresh | self._counts[0][1]
        return {
            name: Node(name, name, m.cpus, m.gpus, *free[name], m.labels, m.draining, m.memory)
            for name, m in self.machines.items()
        }
