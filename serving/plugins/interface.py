"""What the author of a launch plugin works with: the base class, and what its hooks are given."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from policies.registry import ALREADY_CHECKED
from policies.settings import Problem, Settings, text_or_number, validation_error
from router.config.secrets import EnvValue

# A config value that is text, though YAML may have read it as a number.
Text = Annotated[str, Field(coerce_numbers_to_str=True), text_or_number("text")]


KEY_VARIABLES = ("SLUICE_ENGINE_KEY", "VLLM_API_KEY")
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_RESERVED = {
    **dict.fromkeys(KEY_VARIABLES, "would lock the router out of its own engine"),
    **dict.fromkeys(GPU_VARIABLES, "would take GPUs that others have reserved; set resources.gpus"),
}


def _reject_reserved(env: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    problems: list[Problem] = [((name,), why) for name, why in _RESERVED.items() if name in env]
    if problems and info.context != ALREADY_CHECKED:  # an earlier release may have taken them
        raise validation_error(problems)
    return env


# An engine's environment variables, as the config gives them.
Env = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], EnvValue],
    AfterValidator(_reject_reserved),
]


@dataclass
class Launch:
    """How one engine process is started: `command`, then `engine_args` as flags.

    An `env` value is text, `{"fromEnv": NAME}` or `{"fromFile": PATH}`. In the command line and in
    text values, the node fills in `{host}`, `{port}`, `{side_channel_port}`, and two ports that an
    entry shares with its workers, `{master_port}` and `{rpc_port}`.
    """

    command: list[str] = field(default_factory=list)
    engine_args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str | dict[str, str]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    loads_alone: bool = False  # waits while another such engine is loading on the same GPU
    reads_adapters: bool = False  # so its node is to hold a copy of each adapter's files


@dataclass(frozen=True)
class HookRequest:
    """What a hook is told about one engine process, which is an entry or a worker.

    `launch` is this process's own copy, for `on_create` to change.
    """

    launch: Launch
    model_name: str  # what clients call the model
    model: str | None  # the weights that the engine loads
    revision: str
    group_index: int
    role: str
    role_index: int
    worker_index: int  # 0 is the entry
    group_size: int  # how many processes: the entry and its workers
    engine: Literal["vllm", "simulated", "command"]
    device: Literal["gpu", "cpu"]
    cpus: float
    gpus: float
    lora: bool  # whether the engine is to take LoRA adapters
    address: str  # of its node
    entry_address: str
    url: str | None = None  # an entry's, once it is ready
    adapters: int = 0  # how many it is to load at first
    scheduler_plugin: bool = True  # the role's `schedulerPlugin`
    sleep: bool = False  # the model's `sleep`

    @property
    def is_entry(self) -> bool:
        return self.worker_index == 0

    @property
    def group(self) -> str:
        return f"{self.model_name}-{self.group_index}"

    @property
    def name(self) -> str:
        return f"{self.group}-{self.role}-{self.role_index}-{self.worker_index}"


class LaunchPlugin(Settings):
    """The base of a plugin that changes how engines start, or acts once they are ready.

    Its fields are its `config`. It keeps no state, and each call has a thread of its own. A hook
    that raises, leaves an invalid launch or takes over 30 s fails that start, which is tried again
    after a back-off.
    """

    def on_create(self, request: HookRequest) -> None:
        """Change `request.launch` before the process starts. Earlier plugins have run."""

    def on_ready(self, request: HookRequest) -> None:
        """Act once the process is ready, before it gets a request.

        This is called once for each start. Changes to `request.launch` are not kept.
        """
