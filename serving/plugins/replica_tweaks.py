from pydantic import field_validator

from serving.config.role import Env, Text
from serving.engine_args import PARALLEL_SIZES, EngineArgs
from serving.plugins.interface import HookRequest, LaunchPlugin


class ReplicaTweaks(LaunchPlugin):
    """Adds env, labels and engine arguments, over whatever is there."""

    env: Env = {}
    labels: dict[str, Text] = {}
    engine_args: EngineArgs = {}

    @field_validator("engine_args")
    @classmethod
    def _leaves_the_gpus_alone(cls, args: EngineArgs) -> EngineArgs:
        if sizes := [name for name in PARALLEL_SIZES if name in args]:
            raise ValueError(
                f"{sizes[0]} belongs on the role: GPUs are reserved before plugins run"
            )
        return args

    def on_create(self, request: HookRequest) -> None:
        tweaks = self.model_dump(by_alias=False)  # a copy, which later plugins may change
        request.launch.env.update(tweaks["env"])
        request.launch.labels.update(tweaks["labels"])
        request.launch.engine_args.update(tweaks["engine_args"])
