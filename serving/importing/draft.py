"""The `args` that are being written."""

from dataclasses import dataclass, field
from typing import Any

from serving.importing.fields import Field

Json = dict[str, Any]


@dataclass
class Draft:
    models: dict[str, Json] = field(default_factory=dict)
    aliases: dict[str, dict[str, int]] = field(default_factory=dict)  # each target's weight
    served_as: dict[str, dict[str, int]] = field(default_factory=dict)  # unless an alias takes it
    objectives: dict[str, int] = field(default_factory=dict)  # priorities
    weights: dict[str, float] = field(default_factory=dict)  # of tenants
    flow_control: Json = field(default_factory=dict)
    endpoints: list[str] = field(default_factory=list)

    def resolve(self, name: str, where: Field) -> dict[str, int]:
        """What answers to the name that an engine serves. Empty if nothing is known to."""
        if name in self.models or name in self.adapters():
            return {name: 1}
        if name not in self.served_as and self.endpoints:
            self.models[name] = {"name": name, "endpoints": list(self.endpoints)}
            where.change(
                f"{name} is a model on the same endpoints, with queues and counts of its own"
            )
            return {name: 1}
        return self.served_as.get(name, {})

    def add_alias(self, name: str, targets: list[tuple[dict[str, int], int]], where: Field) -> None:
        """Each target is what `resolve` gave, with its weight."""
        weights: dict[str, int] = {}
        for models, weight in targets:
            for model in models:
                weights[model] = weights.get(model, 0) + -(-weight // len(models))
        if name in self.aliases:
            where.leave(f"an earlier rule already routes {name}")
        elif name in self.adapters() and list(weights) != [name]:
            where.leave(f"{name} is an adapter, and an alias cannot have its name")
        else:
            self.aliases[name] = weights

    def args(self) -> Json:
        aliases = {k: v for k, v in self.served_as.items() if k not in self.models} | self.aliases
        aliases = {name: targets for name, targets in aliases.items() if list(targets) != [name]}
        # Models and aliases share one set of names, and clients send the alias.
        renamed = {name: f"{name}-direct" for name in self.models if name in aliases}
        gpus = any(
            role.get("resources", {}).get("gpus")
            for model in self.models.values()
            for role in model.get("roles", ())
        )
        args = {
            "device": "gpu" if gpus else None,
            "models": [
                {"name": name, "model": name} | model | {"name": renamed[name]}
                if name in renamed
                else model
                for name, model in self.models.items()
            ],
            "aliases": [_alias(name, targets, renamed) for name, targets in aliases.items()],
            "flowControl": self.flow_control,
            "objectives": [{"name": name, "priority": p} for name, p in self.objectives.items()],
            "tenants": [{"name": name, "weight": weight} for name, weight in self.weights.items()],
        }
        return {key: value for key, value in args.items() if value}

    def adapters(self) -> set[str]:
        return {a["name"] for model in self.models.values() for a in model.get("adapters", ())}


def _alias(name: str, targets: dict[str, int], renamed: dict[str, str]) -> Json:
    listed: list[Json] = [{"model": renamed.get(model, model)} for model in targets]
    if len(set(targets.values())) > 1:
        listed = [each | {"weight": w} for each, w in zip(listed, targets.values(), strict=True)]
    return {"name": name, "targets": listed}


def policy(name: str, **parameters: Any) -> Json:
    return {"pluginRef": name, "parameters": parameters} if parameters else {"pluginRef": name}


def without_empty(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value not in (None, [], {})}
