"""Runs each start's launch hooks. A user's run in threads, so that the fleet never waits on one."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from policies.faults import Nonsense
from serving.fleet.faults import FleetFaults
from serving.fleet.launching import PluginPass
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Fail, Ready
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.plugins.chain import Hook, HookCall, PluginError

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
