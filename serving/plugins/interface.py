from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
)

from policies.settings import (
    Settings,
    text_or_number,
    validation_error,
)
from router.config.secrets import EnvValue

Text = Annotated[str, Field(coerce_numbers_to_str=True), text_or_number("text")]


def _open_to_the_router(env: dict[str, Any]) -> dict[str, Any]:
    if keys := [name for name in ("VLLM_API_KEY", "SLUICE_ENGINE_KEY") if name in env]:
        raise validation_error([((keys[0],), "would lock the router out of its own engine")])
    return env


Env = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], EnvValue],
    AfterValidator(_open_to_the_router),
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


@dataclass(frozen=True)
class HookRequest:
    """One entry or worker. Its `launch` is its own copy, for `on_create` to change."""

    launch: Launch
    model_name: str
    model: str | None  # what the engine loads
    revision: str
    group_index: int
    role: str
    role_index: int
    worker_index: int  # 0 is the entry
    group_size: int  # the entry and its workers
    engine: Literal["vllm", "simulated", "command"]
    device: Literal["gpu", "cpu"]
    cpus: float
    gpus: float
    lora: bool
    address: str  # of its node
    entry_address: str
    url: str | None = None  # an entry's, once it is ready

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
    """Its fields are its `config`. It keeps no state, and each call has a thread of its own.

    A hook that raises, leaves an invalid launch or takes over 30 s fails that start, which is
    tried again after a back-off.
    """

    def on_create(self, request: HookRequest) -> None:
        """Before the process starts. It sees what earlier plugins have changed."""

    def on_ready(self, request: HookRequest) -> None:
        """Once for each start, before the replica gets a request. Changes are not kept."""
