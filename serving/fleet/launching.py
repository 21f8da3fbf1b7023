"""Puts replicas through the plugin chain."""

import copy
from collections.abc import Mapping

from serving.plan.records import EngineProcessState, ModelState, Node, RoleReplica
from serving.plugins import HookRequest, Launch
from serving.plugins.chain import Chain, Hook, HookCall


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
