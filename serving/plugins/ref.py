"""One item of a model's `plugins`."""

from typing import Any, Literal, cast

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from policies.registry import ALREADY_CHECKED, Family
from policies.settings import Settings
from serving.plugins.builtin import ReplicaLabels, ReplicaTweaks
from serving.plugins.interface import LaunchPlugin

PLUGINS = Family(
    LaunchPlugin,
    "sluice.plugins",
    {"replica-labels": ReplicaLabels, "replica-tweaks": ReplicaTweaks},
)


class Scope(Settings):
    roles: list[str] = []
    """With none listed, all."""
    target: Literal["All", "Entry", "Worker"] = "All"
    """Which of a role's processes."""

    def covers(self, role: str, is_entry: bool) -> bool:
        target = "Entry" if is_entry else "Worker"
        return (not self.roles or role in self.roles) and self.target in ("All", target)


class PluginRef(Settings):
    name: str
    """`replica-labels`, `replica-tweaks`, an entry point's name or `module:Class`."""
    config: dict[str, JsonValue] = Field(default={}, validate_default=True)
    """The plugin's own settings."""
    scope: Scope = Scope()
    """Where it applies."""

    @field_validator("name")
    @classmethod
    def _exists(cls, name: str, info: ValidationInfo) -> str:
        if info.context != ALREADY_CHECKED:
            PLUGINS.find(name)
        return name

    @field_validator("config")
    @classmethod
    def _accepted(cls, config: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.context != ALREADY_CHECKED and (name := info.data.get("name")):
            PLUGINS.build(name, config)
        return config

    def build(self) -> LaunchPlugin:
        return cast(LaunchPlugin, PLUGINS.build(self.name, self.config))
