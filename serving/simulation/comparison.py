"""One workload under several configs, with progress on a terminal."""

from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from serving.config.root import Config
from serving.simulation.errors import SimulationError
from serving.simulation.results import Run
from serving.simulation.simulator import check, simulate
from serving.simulation.sizing import Sizing, SizingTarget, fewest_replicas
from serving.simulation.workload import Request

MAX_REPLICAS = 64


@dataclass(frozen=True)
class Comparison:
    configs: dict[str, Config]
    workload: list[Request]
    model: str | None
    delay: float
    cold_start: float

    def __post_init__(self) -> None:
        """A mistake in the last config should not wait for the others to run."""
        for name, config in self.configs.items():
            try:
                check(config, self.workload, self.model)
            except SimulationError as error:
                raise SimulationError(f"{name}: {error}") from None

    def run(self, replicas: int | None) -> dict[str, Run]:
        return {name: self._run(name, replicas) for name in self.configs}

    def size(self, target: SizingTarget, most: int) -> dict[str, Sizing]:
        target.check({request.tenant for request in self.workload})
        return {
            name: fewest_replicas(partial(self._run, name), target, most) for name in self.configs
        }

    def _run(self, name: str, replicas: int | None) -> Run:
        label = f"Simulating {name}" + (f", replicas: {replicas}" if replicas else "")
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
            task = progress.add_task(label, total=len(self.workload))
            return simulate(
                self.configs[name],
                self.workload,
                model=self.model,
                replicas=replicas,
                delay=self.delay,
                cold_start=self.cold_start,
                on_progress=lambda ended: progress.update(task, completed=ended),
            )
