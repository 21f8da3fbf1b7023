"""Runs the launch plugins for each process that starts.

Their `on_create` hooks build the process's command line, and their `on_ready` hooks run before it
gets requests. A user's plugins run in threads, so that the Fleet never waits on one.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from policies.faults import UnusableAnswer
from serving.fleet.publisher import FleetFaults
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Fail, Ready
from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.plugins import HookRequest, Launch
from serving.plugins.chain import Chain, Hook, HookCall, PluginError

HOOK_TIMEOUT = 30.0  # for one hook of a whole chain
# A thread cannot be stopped, so a model gets no more once this many of its calls have hung.
MAX_ABANDONED = 100


class PluginPass:
    """Prepares the hook calls of one pass. It builds each model's plugin chain at most once."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = nodes
        self._chains: dict[tuple[str, str], Chain] = {}

    def call(
        self, hook: Hook, model: ModelState, replica: RoleReplica, process: EngineProcessState
    ) -> HookCall:
        """Return a call of one hook for a process, ready to run.

        The call shares nothing with the records, so it may run in any thread.
        """
        if hook == "on_create":
            launch = _launch_as_written(model, replica, process)
        else:
            launch = copy.deepcopy(process.launch) or Launch()
        chain = self._chain(model, replica)
        return HookCall(chain, hook, self._request(model, replica, process, launch))

    def _chain(self, model: ModelState, replica: RoleReplica) -> Chain:
        # During a rollout, a replica of the old revision needs the old revision's plugins.
        plugins = model.revisions[replica.revision].spec.plugins
        key = model.name, repr(plugins)
        if key not in self._chains:
            self._chains[key] = Chain(plugins)
        return self._chains[key]

    def _request(
        self, model: ModelState, replica: RoleReplica, process: EngineProcessState, launch: Launch
    ) -> HookRequest:
        assert replica.placement
        revision = model.revisions[replica.revision]
        role = revision.roles[replica.role]
        bundle = model.bundles(replica)[process.index]
        nodes = replica.placement.nodes
        return HookRequest(
            launch=launch,
            model_name=model.name,
            model=revision.spec.model,
            revision=revision.role_hashes[replica.role],
            group_index=replica.group_index,
            role=replica.role,
            role_index=replica.index,
            worker_index=process.index,
            group_size=len(replica.processes),
            engine="command" if process.index and role.worker.command else role.kind,
            device=revision.device,
            cpus=bundle.cpus,
            gpus=bundle.gpus,
            lora=revision.lora,
            address=self.nodes[nodes[process.index]].address,
            entry_address=self.nodes[nodes[0]].address,
            url=process.url,
            adapters=len(model.adapters_for(replica)),
            scheduler_plugin=role.scheduler_plugin,
            sleep=revision.sleeps,
        )


@dataclass(slots=True)
class _Job:
    """A hook call that has been started, and its outcome."""

    call: HookCall
    since: float
    error: PluginError | None = None
    done: bool = False

    def run(self, on_done: Callable[[], object] = lambda: None) -> None:
        try:
            self.call.run()
        except PluginError as error:
            self.error = error
        self.done = True
        on_done()

    def timeout_error(self, now: float) -> PluginError | None:
        if now - self.since < HOOK_TIMEOUT:
            return None
        return PluginError(
            *self.call.at, UnusableAnswer(f"it did not return within {HOOK_TIMEOUT:g} s")
        )


class HookRunner:
    """Takes each starting process through its hooks. A hook that fails fails only that start."""

    def __init__(
        self,
        faults: FleetFaults,
        on_done: Callable[[], object],  # called from a hook's own thread
        max_abandoned: int = MAX_ABANDONED,
    ) -> None:
        self._faults = faults
        self._on_done = on_done
        self._max_abandoned = max_abandoned
        self._jobs: dict[str, _Job] = {}  # by process id
        self._engines_ready: set[str] = set()  # process ids
        self._abandoned: list[_Job] = []  # still running, for starts that have ended

    def engine_ready(self, process_id: str) -> None:
        """Note that a process's engine is up, so that its `on_ready` hooks are due."""
        self._engines_ready.add(process_id)

    def advance(self, state: FleetState, plugins: PluginPass, now: float) -> list[Action]:
        """Start the hooks that are due, and take in those that have ended.

        A process gets its `launch` after `on_create`, and becomes ready after `on_ready`.
        """
        actions: list[Action] = []
        starting = set()
        for model, replica, process in state.all_processes():
            if process.phase != "starting" or not process.id:
                continue
            starting.add(process.id)
            hook_is_due = not process.launch or process.id in self._engines_ready
            if replica.stopping and not process.launch:
                process.phase = "stopped"  # it has no actor to say so
            elif hook_is_due and _is_staying(replica, plugins.nodes):
                actions += self._advance_one(plugins, model, replica, process, now)
        self._engines_ready &= starting
        self._abandoned += [self._jobs.pop(key) for key in self._jobs.keys() - starting]
        self._abandoned = [job for job in self._abandoned if not job.done]
        return actions

    def _advance_one(
        self,
        plugins: PluginPass,
        model: ModelState,
        replica: RoleReplica,
        process: EngineProcessState,
        now: float,
    ) -> Iterator[Action]:
        assert process.id
        job = self._jobs.get(process.id)
        if not job:
            hook: Hook = "on_ready" if process.launch else "on_create"
            job = self._jobs[process.id] = _Job(plugins.call(hook, model, replica, process), now)
            self._start(job)
        done = job.done  # read once, and before the error, since its thread may end meanwhile
        error = job.error if done else job.timeout_error(now)
        if error:
            self._faults.of(model.name).note(error.plugin, error.hook, error.cause)
            yield Fail(model, replica, process.index, f"could not start: {error}")
        elif not done:
            process.message = f"waits for plugin {job.call.at[0]!r} in {job.call.at[1]}"
        elif process.launch:
            yield Ready(model, replica, process.index)
        else:
            del self._jobs[process.id]
            process.launch = job.call.request.launch
            process.message = ""

    def _start(self, job: _Job) -> None:
        """Run a job: at once if all its plugins are built in, and otherwise in a thread."""
        name = job.call.request.model_name
        hung = [other.call for other in self._abandoned if other.call.request.model_name == name]
        if job.call.chain.is_built_in:
            job.run()
        elif len(hung) >= self._max_abandoned:
            cause = UnusableAnswer(f"{len(hung)} earlier calls have still not returned")
            job.error = PluginError(*hung[-1].at, cause)
            job.done = True
        else:
            threading.Thread(target=job.run, args=(self._on_done,), daemon=True).start()


def _launch_as_written(
    model: ModelState, replica: RoleReplica, process: EngineProcessState
) -> Launch:
    """Return a process's command, flags and variables as the config has them, before any plugin."""
    role = model.revisions[replica.revision].roles[replica.role]
    written = role.model_dump(by_alias=False)  # a deep copy
    launch = Launch(written["command"] or [], written["engine_args"], written["env"])
    if process.index:
        launch.env |= written["worker"]["env"]
        if role.worker.command:
            launch.command = list(role.worker.command)
            launch.engine_args = {}
    return launch


def _is_staying(replica: RoleReplica, nodes: Mapping[str, Node]) -> bool:
    """Return whether a replica is not leaving, and has lost none of its nodes."""
    used = replica.placement.nodes if replica.placement else ()
    return not replica.leaving and all(node in nodes for node in used)
