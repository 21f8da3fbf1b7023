"""The keeper: the actor that owns an application's engines, so that they outlive a redeploy.

Ray ends an actor or a placement group when its owner ends, and the Router and the Fleet both come
and go. So the engines belong to the keeper, which is Sluice's one detached actor. It ends itself
when its application is gone, so that nothing can leak.

A keeper also outlives an upgrade of Sluice. So it decides nothing, and its methods take built-in
types and may only gain arguments. Do not rename a method, even a private one: Ray has stored the
class of a running keeper as references to them all.
"""

import threading
import time
from typing import Any, cast

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from router import ray_compat
from serving.replica.actor import ReplicaActor

NAMESPACE = "sluice"
FLEET = "Fleet"  # the name of the Fleet's deployment, by which the keeper knows its application
POLL_INTERVAL = 1.0
ABSENCES_BEFORE_EXIT = 3  # polls in a row that do not find the application
STOP_TIMEOUT = 5.0

Held = dict[str, PlacementGroup | ActorHandle[Any]]  # by keys that the Fleet chooses


class Keeper:
    """Holds an application's placement groups and replica actors, and the Fleet's saved state."""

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
        """Put the calling Fleet in charge. Return its epoch, the saved state and what is held.

        From now on, only a commit with that epoch succeeds.
        """
        with self._lock:
            self._epoch += 1
            self._absences = 0
            return self._epoch, self._state, self._held

    def commit(
        self, epoch: int, state: bytes | None, create: dict[str, dict[str, Any]], release: list[str]
    ) -> tuple[Held, dict[str, str]] | None:
        """Save the state, release and create in one step, so that no crash can come between them.

        Return what was created, and the error for each thing that was not. Return None if a newer
        Fleet has claimed the keeper.
        """
        errors = {}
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
                    errors[key] = f"{type(error).__name__}: {error}"
            return {key: self._held[key] for key in create if key in self._held}, errors

    def _create(self, spec: dict[str, Any]) -> PlacementGroup | ActorHandle[Any]:
        """Create a placement group, or a replica actor in a group that is already held."""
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
        """Wait until the application is gone, then stop its engines and end this actor."""
        while True:
            time.sleep(POLL_INTERVAL)
            deployed = _is_deployed(app)
            with self._lock:
                if deployed is not None:
                    self._absences = 0 if deployed else self._absences + 1
                if self._absences >= ABSENCES_BEFORE_EXIT:
                    actors = [held for held in self._held.values() if isinstance(held, ActorHandle)]
                    stops: list[Any] = [actor.stop.remote() for actor in actors]
                    ray.wait(stops, num_returns=len(stops), timeout=STOP_TIMEOUT)
                    ray.kill(itself)
                    threading.Event().wait()  # with the lock held, so no claim can succeed


def find_or_start(app: str) -> ActorHandle[Any]:
    """Return the application's keeper, which is started if there is none."""
    options = ray.remote(Keeper).options(
        name=f"keeper:{app}",
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        resources=ray_compat.ON_THE_HEAD,
    )
    return cast(ActorHandle[Any], options.remote(app))


def _is_deployed(app: str) -> bool | None:
    """Return whether Serve still has the application, or None if Serve does not answer.

    An application that is being deleted still counts, since its streams are finishing.
    """
    try:
        status = ray_compat.app_status(app)
    except Exception:
        # If the controller is gone for good, the next call finds no application.
        ray_compat.forget_controller()
        return None
    # One that runs with no Fleet is something else, which was deployed under the same name.
    return status is not None and (not status.running or FLEET in status.deployments)
