"""Runs each start's launch hooks. A user's run in threads, so that the fleet never waits on one."""

import copy
import math
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field

from policies.faults import Fault, Faults, Nonsense
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Fail, Ready
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.plugins import HookRequest, Launch
from serving.plugins.chain import Chain, Hook, HookCall, PluginError

# MERGED launching:
# MERGED Puts replicas through the plugin chain.


class PluginPass:
    """Lasts one pass, and builds each model's chain at most once, when it is first needed."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = nodes
        self._chains: dict[tuple[str, str], Chain] = {}

    def call(
        self, hook: Hook, serving: ModelState, unit: RoleReplica, replica: EngineProcessState
    ) -> HookCall:
        """It shares nothing with the records, so it may run in any thread."""
        if hook == "on_create":
            launch = _as_written(serving, unit, replica)
        else:
            launch = copy.deepcopy(replica.launch) or Launch()
        return HookCall(
            self._chain(serving, unit), hook, self._request(serving, unit, replica, launch)
        )

    def _chain(self, serving: ModelState, unit: RoleReplica) -> Chain:
        # During a rollout, a replica of the old revision needs the old revision's plugins.
        plugins = serving.revisions[unit.revision].spec.plugins
        key = serving.name, repr(plugins)
        if key not in self._chains:
            self._chains[key] = Chain(plugins)
        return self._chains[key]

    def _request(
        self, serving: ModelState, unit: RoleReplica, replica: EngineProcessState, launch: Launch
    ) -> HookRequest:
        assert unit.placement
        revision = serving.revisions[unit.revision]
        role, bundle = revision.roles[unit.role], serving.bundles(unit)[replica.index]
        nodes = unit.placement.nodes
        return HookRequest(
            launch=launch,
            model_name=serving.name,
            model=revision.spec.model,
            revision=revision.role_hashes[unit.role],
            group_index=unit.group_index,
            role=unit.role,
            role_index=unit.index,
            worker_index=replica.index,
            group_size=len(unit.replicas),
            engine="command" if replica.index and role.worker.command else role.kind,
            device=revision.device,
            cpus=bundle.cpus,
            gpus=bundle.gpus,
            lora=revision.lora,
            address=self.nodes[nodes[replica.index]].address,
            entry_address=self.nodes[nodes[0]].address,
            url=replica.url,
        )


def _as_written(serving: ModelState, unit: RoleReplica, replica: EngineProcessState) -> Launch:
    role = serving.revisions[unit.revision].roles[unit.role]
    written = role.model_dump(by_alias=False)  # a deep copy
    launch = Launch(written["command"] or [], written["engine_args"], written["env"])
    if replica.index:
        launch.env |= written["worker"]["env"]
        if role.worker.command:
            launch.command, launch.engine_args = list(role.worker.command), {}
    return launch


# MERGED faults:
# MERGED What scaling policies and launch plugins have got wrong, on its way to the router's table.


# A policy can fail twice a second for ever, and each new count makes a new table.
RECOUNT_EVERY = 5.0


class FleetFaults:
    def __init__(self) -> None:
        self._by_model: dict[str, Faults] = {}
        self._published: tuple[Fault, ...] = ()
        self._published_at = -math.inf

    def of(self, model: str) -> Faults:
        return self._by_model.setdefault(model, Faults(model))

    def to_publish(self, models: Container[str], now: float) -> tuple[Fault, ...]:
        faults = tuple(f for name, own in self._by_model.items() if name in models for f in own)
        if len(faults) != len(self._published) or now >= self._published_at + RECOUNT_EVERY:
            self._published, self._published_at = faults, now
        return self._published


TIMEOUT = 30.0  # for one hook of a whole chain
MOST_ABANDONED = 100  # for each model: a thread cannot be stopped


@dataclass(slots=True)
class _Job:
    call: HookCall
    since: float
    error: PluginError | None = None
    done: bool = False


@dataclass
class Hooks:
    faults: FleetFaults
    on_done: Callable[[], object]  # called from a hook's own thread
    _jobs: dict[str, _Job] = field(default_factory=dict)  # by the id of the start
    _healthy: set[str] = field(default_factory=set)
    _abandoned: list[_Job] = field(default_factory=list)

    def engine_ready(self, start: str) -> None:
        self._healthy.add(start)

    def advance(self, state: FleetState, plugins: PluginPass, now: float) -> list[Action]:
        """Gives a replica its launch after `on_create`, and makes it ready after `on_ready`."""
        actions: list[Action] = []
        going, nodes = set(), plugins.nodes
        for serving, unit, replica in state.replicas():
            if replica.phase != "starting" or not replica.id:
                continue
            going.add(replica.id)
            if unit.stopping and not replica.launch:
                replica.phase = "stopped"  # it has no actor to say so
            elif _is_staying(unit, nodes) and (not replica.launch or replica.id in self._healthy):
                actions += self._step(plugins, serving, unit, replica, now)
        self._healthy &= going
        self._abandoned += [self._jobs.pop(key) for key in self._jobs.keys() - going]
        self._abandoned = [job for job in self._abandoned if not job.done]
        return actions

    def _step(
        self,
        plugins: PluginPass,
        serving: ModelState,
        unit: RoleReplica,
        replica: EngineProcessState,
        now: float,
    ) -> Iterator[Action]:
        assert replica.id
        hook: Hook = "on_ready" if replica.launch else "on_create"
        if not (job := self._jobs.get(replica.id)):
            job = self._jobs[replica.id] = _Job(plugins.call(hook, serving, unit, replica), now)
            self._begin(job)
        done = job.done  # read once, and before the error, since its thread may end meanwhile
        error = job.error if done else _overdue(job, now)
        if error:
            self.faults.of(serving.name).note(error.plugin, error.hook, error.cause)
            yield Fail(serving, unit, replica.index, f"could not start: {error}")
        elif not done:
            replica.message = f"waits for plugin {job.call.at[0]!r} in {job.call.at[1]}"
        elif replica.launch:
            yield Ready(serving, unit, replica.index)
        else:
            del self._jobs[replica.id]
            replica.launch, replica.message = job.call.request.launch, ""

    def _begin(self, job: _Job) -> None:
        model = job.call.request.model_name
        stuck = [each.call for each in self._abandoned if each.call.request.model_name == model]
        if job.call.chain.is_built_in:
            _run(job)
        elif len(stuck) >= MOST_ABANDONED:
            cause = Nonsense(f"{len(stuck)} earlier calls have still not returned")
            job.error, job.done = PluginError(*stuck[-1].at, cause), True
        else:
            threading.Thread(target=_run, args=(job, self.on_done), daemon=True).start()


def _run(job: _Job, then: Callable[[], object] = lambda: None) -> None:
    try:
        job.call.run()
    except PluginError as error:
        job.error = error
    job.done = True
    then()


def _overdue(job: _Job, now: float) -> PluginError | None:
    if now - job.since < TIMEOUT:
        return None
    return PluginError(*job.call.at, Nonsense(f"it did not return within {TIMEOUT:g} s"))


def _is_staying(unit: RoleReplica, nodes: Mapping[str, Node]) -> bool:
    used = unit.placement.nodes if unit.placement else ()
    return not unit.leaving and all(node in nodes for node in used)
