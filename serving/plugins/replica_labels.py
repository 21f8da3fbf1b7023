import hashlib

from serving.plugins.interface import HookRequest, LaunchPlugin


class ReplicaLabels(LaunchPlugin):
    """The four labels of a Kubernetes LeaderWorkerSet, for tools that go by them."""

    def on_create(self, request: HookRequest) -> None:
        request.launch.labels.update(
            {
                "name": request.model_name,
                "group-index": str(request.group_index),
                "worker-index": str(request.worker_index),
                "group-key": hashlib.sha1(request.group.encode()).hexdigest(),
            }
        )
