"""The names that clients may send as `model`."""

import random
from dataclasses import dataclass

from router.config import RouterConfig
from router.errors import ApiError


@dataclass(frozen=True, slots=True)
class Target:
    model: str
    adapter: str | None = None
    endpoint: str | None = None  # if only one will do


class Catalog:
    def __init__(self, config: RouterConfig) -> None:
        served = {name: Target(name) for name in config.models} | {
            adapter: Target(name, adapter)
            for name, model in config.models.items()
            for adapter in model.adapters
        }
        self._choices = {name: ([target], [1]) for name, target in served.items()}
        for name, alias in config.aliases.items():
            drawn = [target for target in alias.targets if target.weight]
            self._choices[name] = [served[t.model] for t in drawn], [t.weight for t in drawn]

    @property
    def names(self) -> list[str]:
        return list(self._choices)

    def targets(self, name: str) -> list[Target]:
        if name not in self._choices:
            message = f"The model {name[:200]!r} does not exist. Known: {', '.join(self.names)}."
            raise ApiError.of(404, "model_not_found", message, param="model")
        return self._choices[name][0]

    def draw(self, name: str) -> Target:
        targets = self.targets(name)
        if len(targets) == 1:
            return targets[0]
        return random.choices(targets, self._choices[name][1])[0]
