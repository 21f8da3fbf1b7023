"""The config that an import builds up."""

from dataclasses import dataclass, field
from typing import Any

from serving.importing.source import Field

Json = dict[str, Any]
Targets = dict[str, int]  # the weight of each model or adapter that answers to a name


@dataclass
class Draft:
    """The parts of the application's `args` that have been translated so far."""

    models: dict[str, Json] = field(default_factory=dict)
    aliases: dict[str, Targets] = field(default_factory=dict)
    # The names that the engines served. Each becomes an alias, unless a route takes its name.
    served_names: dict[str, Targets] = field(default_factory=dict)
    priorities: dict[str, int] = field(default_factory=dict)  # by objective
    tenant_weights: dict[str, float] = field(default_factory=dict)
    flow_control: Json = field(default_factory=dict)
    endpoints: list[str] = field(default_factory=list)

    def resolve(self, name: str, where: Field) -> Targets:
        """Return the models, or the adapter, that serve `name`. It is empty if none is known to.

        With `--endpoint`, the servers are taken to serve any name, so a model is added for it.
        """
        if name in self.models or name in self.adapters():
            return {name: 1}
        if name not in self.served_names and self.endpoints:
            self.models[name] = {"name": name, "endpoints": list(self.endpoints)}
            where.note_change(
                f"{name} is a model on the same endpoints, with queues and counts of its own"
            )
            return {name: 1}
        return self.served_names.get(name, {})

    def add_alias(self, name: str, weighted: list[tuple[Targets, int]], where: Field) -> None:
        """Add an alias, from results of `resolve`. The models of each share its weight evenly."""
        targets: Targets = {}
        for models, weight in weighted:
            for model in models:
                share = -(-weight // len(models))  # rounded up
                targets[model] = targets.get(model, 0) + share
        if name in self.aliases:
            where.leave_out(f"an earlier rule already routes {name}")
        elif name in self.adapters() and list(targets) != [name]:
            where.leave_out(f"{name} is an adapter, and an alias cannot have its name")
        else:
            self.aliases[name] = targets

    def adapters(self) -> set[str]:
        """Return the names of all the models' adapters."""
        return {a["name"] for model in self.models.values() for a in model.get("adapters", ())}

    def args(self) -> Json:
        """Return the finished `args`, without empty sections."""
        aliases = self._all_aliases()
        # Models and aliases share one set of names. Clients send the alias, so the model gives way.
        renamed = {name: f"{name}-direct" for name in self.models if name in aliases}
        models: list[Json] = [
            {"name": name, "model": name} | model | {"name": renamed[name]}
            if name in renamed
            else model
            for name, model in self.models.items()
        ]
        uses_gpus = any(
            role.get("resources", {}).get("gpus")
            for model in models
            for role in model.get("roles", ())
        )
        args = {
            "device": "gpu" if uses_gpus else None,
            "models": models,
            "aliases": [_alias(name, targets, renamed) for name, targets in aliases.items()],
            "flowControl": self.flow_control,
            "objectives": [{"name": name, "priority": p} for name, p in self.priorities.items()],
            "tenants": [{"name": name, "weight": w} for name, w in self.tenant_weights.items()],
        }
        return {key: value for key, value in args.items() if value}

    def _all_aliases(self) -> dict[str, Targets]:
        """Return the served names and the routes together, less any that leads only to itself."""
        served = {name: each for name, each in self.served_names.items() if name not in self.models}
        aliases = served | self.aliases
        return {name: targets for name, targets in aliases.items() if list(targets) != [name]}


def _alias(name: str, targets: Targets, renamed: dict[str, str]) -> Json:
    listed: list[Json] = [{"model": renamed.get(model, model)} for model in targets]
    if len(set(targets.values())) > 1:
        listed = [each | {"weight": w} for each, w in zip(listed, targets.values(), strict=True)]
    return {"name": name, "targets": listed}


def policy_ref(name: str, **parameters: Any) -> Json:
    """Return the config that chooses a policy, with its parameters if there are any."""
    return {"pluginRef": name, "parameters": parameters} if parameters else {"pluginRef": name}


def without_empty(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value not in (None, [], {})}
