"""Fetches the weights that the planner asks for, so that an old engine serves until they come."""

import asyncio
from collections.abc import Callable, Container, Iterator

from serving.fleet.actors import KeeperClient
from serving.fleet.state import FleetState
from serving.plan.actions import Action, Halt


class WeightFetcher:
    """Runs one download for each node that a model's `fetched` waits for.

    A download ends with this Fleet, and the next one's takes up the files that it left.
    """

    def __init__(self, keeper: KeeperClient, on_done: Callable[[], None]) -> None:
        self._keeper = keeper
        self._on_done = on_done
        self._tasks: dict[tuple[str, str, str], asyncio.Task[str]] = {}  # by model, revision, node

    def advance(self, state: FleetState, nodes: Container[str]) -> Iterator[Action]:
        """Start and end downloads, and halt the rollout of a model whose weights cannot be had."""
        tasks = {}
        for model in state.models:
            for node, done in model.fetched.items():
                weights = model.revisions[model.target].weights
                if done or node not in nodes or model.removed or not (weights and model.rolling):
                    continue
                key = model.name, model.target, node
                if not (task := self._tasks.pop(key, None)):
                    task = asyncio.create_task(self._keeper.fetch_weights(weights, node))
                    task.add_done_callback(lambda _: self._on_done())
                if not task.done():
                    tasks[key] = task
                elif why := task.result():
                    yield Halt(model, f"its weights could not be fetched: {why}")
                else:
                    model.fetched[node] = True
        self.close()
        self._tasks = tasks

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
