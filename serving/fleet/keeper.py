"""Owns an application's engines, so that they outlive the Router, the Fleet and a redeploy.

Ray ends an actor or a placement group when its owner ends. The keeper is the one detached actor,
and it ends itself when the application is gone, so nothing can leak. It holds no policy, and it
outlives upgrades of the Fleet: its two methods take built-in types, and may only gain arguments.
"""

import threading
import time
from typing import Any, cast

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.serve import context as serve_context
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from serving.replica.actor import ReplicaActor

NAMESPACE = "sluice"
ON_THE_HEAD = {"node:__internal_head__": 0.001}
POLL_INTERVAL = 1.0
ABSENCES_TO_BELIEVE = 3
STOP_TIMEOUT = 5.0

Held = dict[str, PlacementGroup | ActorHandle[Any]]


class Keeper:
    def __init__(self, app: str) -> None:
        self._lock = threading.Lock()
        self._epoch = 0
        self._state = b""
        self._held: Held = {}
        self._absences = 0
        self._actor_class = ray.remote(ReplicaActor)
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._outlive, args=(app, itself), daemon=True).start()

    def claim(self) -> tuple[int, bytes, Held]:
        """From now on, only the caller may commit."""
        with self._lock:
            self._epoch += 1
            self._absences = 0
            return self._epoch, self._state, self._held

    def commit(
        self, epoch: int, state: bytes | None, create: dict[str, dict[str, Any]], release: list[str]
    ) -> tuple[Held, dict[str, str]] | None:
        """Saves, releases and creates in one step, so that no crash can come between them.

        Returns what was created and why the rest was not, or None if the caller is superseded.
        """
        refused = {}
        with self._lock:
            if epoch != self._epoch:
                return None
            self._state = state or self._state
            for key in release:
                self._release(key)
            for key, spec in create.items():
                try:
                    self._held[key] = self._held.get(key) or self._create(spec)
                except Exception as error:  # a bad `runtimeEnv` must fail only its own replica
                    refused[key] = f"{type(error).__name__}: {error}"
            return {key: self._held[key] for key in create if key in self._held}, refused

    def _create(self, spec: dict[str, Any]) -> PlacementGroup | ActorHandle[Any]:
        if "bundles" in spec:
            return cast(PlacementGroup, placement_group(**spec))
        group = self._held[spec.pop("placement")]
        assert isinstance(group, PlacementGroup)
        strategy = PlacementGroupSchedulingStrategy(group, spec.pop("bundle"))
        actor = self._actor_class.options(scheduling_strategy=strategy, **spec).remote()
        return cast(ActorHandle[Any], actor)

    def _release(self, key: str) -> None:
        match self._held.pop(key, None):
            case PlacementGroup() as group:
                remove_placement_group(group)
            case ActorHandle() as actor:
                ray.kill(actor)

    def _outlive(self, app: str, itself: ActorHandle[Any]) -> None:
        while True:
            time.sleep(POLL_INTERVAL)
            present = _is_deployed(app)
            with self._lock:
                if present is not None:
                    self._absences = 0 if present else self._absences + 1
                if self._absences >= ABSENCES_TO_BELIEVE:
                    actors = [held for held in self._held.values() if isinstance(held, ActorHandle)]
                    stops: list[Any] = [actor.stop.remote() for actor in actors]
                    ray.wait(stops, num_returns=len(stops), timeout=STOP_TIMEOUT)
                    ray.kill(itself)
                    threading.Event().wait()  # with the lock held, so no claim can succeed


def _is_deployed(app: str) -> bool | None:
    """An application that is being deleted still counts: its streams are finishing."""
    try:
        status = serve.status().applications.get(app)
    except Exception:
        # Look the controller up afresh next time. If it is gone for good, the status is empty.
        serve_context._disconnect()
        return None
    # Something else may have been deployed under its name.
    return status is not None and (status.status != "RUNNING" or "Fleet" in status.deployments)


def find_or_start(app: str) -> ActorHandle[Any]:
    options = ray.remote(Keeper).options(
        name=f"keeper:{app}",
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        resources=ON_THE_HEAD,
    )
    return cast(ActorHandle[Any], options.remote(app))
