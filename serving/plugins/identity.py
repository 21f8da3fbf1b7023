from serving.plugins.interface import HookRequest, LaunchPlugin


class Identity(LaunchPlugin):
    """Tells every process who it is, under Kthena's names. These replace the role's own values."""

    def on_create(self, request: HookRequest) -> None:
        request.launch.env.update(
            GROUP_SIZE=str(request.group_size),
            WORKER_INDEX=str(request.worker_index),
            ENTRY_ADDRESS=request.entry_address,
            SLUICE_REPLICA=request.name,
        )
        request.launch.labels.update(
            group=request.group,
            role=request.role,
            revision=request.revision,
            entry=str(request.is_entry).lower(),
        )
