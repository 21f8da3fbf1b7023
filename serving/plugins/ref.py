"""How a model's config names a launch plugin, and says where it applies."""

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
    """The engine processes that a plugin applies to."""

    roles: list[str] = []
    """The roles that the plugin applies to. With none listed, it applies to all."""
    target: Literal["All", "Entry", "Worker"] = "All"
    """Which of a role's processes the plugin applies to."""

    def covers(self, role: str, is_entry: bool) -> bool:
        target = "Entry" if is_entry else "Worker"
        return (not self.roles or role in self.roles) and self.target in ("All", target)


class PluginRef(Settings):
    """One item of a model's `plugins`: a plugin's name, its settings and its scope."""

    name: str
    """`replica-labels`, `replica-tweaks`, an entry point's name or `module:Class`."""
    config: dict[str, JsonValue] = Field(default={}, validate_default=True)
    """The plugin's own settings."""
    scope: Scope = Scope()
    """The engine processes that the plugin applies to."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str, info: ValidationInfo) -> str:
        if info.context != ALREADY_CHECKED:
            PLUGINS.find(name)
        return name

    @field_validator("config")
    @classmethod
    def _check_config(cls, config: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        name = info.data.get("name")  # missing if it failed its own check
        if name and info.context != ALREADY_CHECKED:
            PLUGINS.build(name, config)
        return config

    def build(self) -> LaunchPlugin:
        return cast(LaunchPlugin, PLUGINS.build(self.name, self.config))
