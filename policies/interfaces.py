"""The base classes of the five families of policy. To write a policy, subclass one of them.

Whenever a request arrives, makes progress or ends, the router takes the highest priority band that
has a request queued. It then asks four questions, again and again until a request does not fit:

    FairnessPolicy.select_queue            Which tenant goes next?
    OrderingPolicy.compare                 Which of that tenant's requests?
    SaturationController.should_dispatch   Which replicas have room for it?
    ReplicaPicker.pick                     Which of those takes it?

The autoscaler asks the fifth, about twice a second:

    ScalingPolicy.desired                  How many replicas should this role have?

That method is the only one that you must write. The same rules hold for every family:

- A policy is a frozen pydantic model. Its fields are the `parameters` that a config can set.
- Whatever it must remember goes in the object that `new_state` returns. Sluice keeps that object,
  and passes it back as `state` on every call.
- The `on_` hooks tell it what has happened, so that it can update its state. They are optional.
- It runs on an event loop, so it must not block. It must not change the `views` that it is given.
- If it raises or gives an unusable answer, Sluice reports that and carries on; see `guards`.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from policies.settings import Settings
from policies.views import Attempt, Flow, Load, Replica, Request


class FairnessPolicy(Settings):
    """Chooses which tenant's queue (flow) is served next, within one priority band.

    Each hook sees the flow as it is after the change. Sluice drops a flow that has nothing queued
    or running. The policy must forget it too, or its state grows with every tenant ever seen.

    A new Router replays recent requests through the hooks, so that tenants' shares carry over.
    """

    def new_state(self) -> Any:
        """Return an empty state. Each band of each model gets one of its own."""
        return None

    @abstractmethod
    def select_queue(self, state: Any, flows: Mapping[str, Flow]) -> Flow:
        """Return the flow to serve next. `flows` holds those with a request queued, by tenant.

        Do not charge the flow here, since its request may find no room. Use `on_dispatched`.
        """

    def share(self, state: Any, flow: Flow) -> float:
        """Return the flow's fair share of the engines' room, relative to the other flows'.

        A flow that holds far less than this may preempt one that holds far more, once
        `select_queue` has chosen it. A flow with a share of 0 neither preempts nor is preempted.
        """
        return flow.weight

    def on_enqueued(self, state: Any, flow: Flow, request: Request) -> None:
        """Called when a request joins the flow's queue, on arrival or for another attempt."""

    def on_dequeued(self, state: Any, flow: Flow, request: Request) -> None:
        """Called when a request leaves the flow's queue, whether it is going to run or not."""

    def on_dispatched(self, state: Any, flow: Flow, request: Request) -> None:
        """Called when a request is sent to a replica, just after `on_dequeued`.

        A request that is owed `among_keys` may go though `select_queue` chose another flow.
        """

    def on_tokens(self, state: Any, flow: Flow, input_tokens: int, output_tokens: int) -> None:
        """Called with the tokens that a running request has used since it was last reported.

        `input_tokens` corrects the estimate that the request was dispatched with, so it is negative
        if that estimate was too high. It also refunds a prompt that the engine did not read, as
        when it refused the request.
        """

    def on_finished(self, state: Any, flow: Flow, request: Request) -> None:
        """Called when a dispatched request stops running, for any reason."""


class OrderingPolicy(Settings):
    """Chooses which of one tenant's queued requests goes first. Ties go to the earlier arrival."""

    @abstractmethod
    def compare(self, a: Request, b: Request) -> int:
        """Return a negative number if `a` goes first, a positive one if `b` does, or else 0."""

    def sort_key(self, request: Request) -> Any:
        """Return a key that sorts requests as `compare` does."""
        return functools.cmp_to_key(self.compare)(request)


class KeyedOrdering(OrderingPolicy):
    """An ordering policy that is defined by a sort key, which is several times faster."""

    @abstractmethod
    def sort_key(self, request: Request) -> Any:
        """Return the request's sort key. The request with the least key goes first."""

    def compare(self, a: Request, b: Request) -> int:
        """Compare two requests by their sort keys."""
        first, second = self.sort_key(a), self.sort_key(b)
        if first < second:
            return -1
        return 1 if first > second else 0


class PoolPolicy(Settings):
    """The hooks that gates and pickers share, which follow the work on one model's replicas."""

    def new_state(self) -> Any:
        """Return an empty state. Each model gets one of its own."""
        return None

    def on_dispatched(self, state: Any, attempt: Attempt) -> None:
        """Called when a request is sent to a replica. The replica's totals already include it."""

    def on_tokens(self, state: Any, attempt: Attempt, now: float) -> None:
        """Called when an attempt's token counts change, starting with its first token."""

    def on_finished(self, state: Any, attempt: Attempt, now: float) -> None:
        """Called when an attempt ends, for any reason. The replica's totals now leave it out."""

    def on_reading(self, state: Any, replica: Replica) -> None:
        """Called when `replica.reading` has been refreshed from the engine's `/metrics`."""

    def on_replica_gone(self, state: Any, replica: Replica) -> None:
        """Called when a replica leaves the pool. Drop whatever the state keeps under its `id`."""


class SaturationController(PoolPolicy):
    """A gate: decides which replicas have room for a request now, and so whether it must wait."""

    admits_by_session: ClassVar[bool] = False
    """Whether sessions keep to their replicas, and take turns when their contexts do not fit.

    If so, the gate is asked about a turn only once its session has a place.
    """

    @property
    def metrics_interval(self) -> float:
        """The seconds between two readings of a busy engine, by `/metrics` or a plugin's report."""
        return 1.0

    @abstractmethod
    def should_dispatch(
        self, state: Any, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        """Return a list of the `replicas` that may take the request. If it is empty, it waits.

        The gate is asked again after every first token, finish and reading. Do not count the
        request here, since the question may be hypothetical: to find which requests to preempt,
        Sluice also asks about replicas whose totals leave some attempts out.
        """

    def recheck_after(self, state: Any, replicas: Sequence[Replica], now: float) -> float:
        """Return the seconds after which to ask again, when a request has just found no room.

        Override this if room can appear through the passing of time alone.
        """
        return math.inf

    def saturation(self, state: Any, replica: Replica, now: float) -> float:
        """Return how full a replica is, where 0 is idle and 1 is full.

        The bands' ceilings, the autoscaler, status and the metrics all use this figure.
        """
        return 0.0

    def pressures(
        self, state: Any, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        """Return how full each of a replica's resources is, such as `{"slots": 0.5}`.

        Operators see these on the live page and in `sluice explain`. The scale is that of
        `saturation`. A resource that keeps the `waiting` request out should be at 1 or above.
        """
        return {"saturation": self.saturation(state, replica, now)}


class ReplicaPicker(PoolPolicy):
    """Chooses which replica takes a request, among those that the gate says have room."""

    @abstractmethod
    def pick(self, state: Any, request: Request, replicas: Sequence[Replica]) -> Replica:
        """Return one of `replicas`, which is never empty.

        The request does go there, so the picker may record the choice in its state.
        """

    def shortlist(
        self, state: Any, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """Return the few replicas that the picker likes best, to save CPU in a large pool.

        The gate is asked about these first. If several have room, it is not asked about the rest.
        """
        return replicas


class ScalingPolicy(Settings):
    """Decides how many replicas a role should have, counted over all of the model's groups.

    The autoscaler does the rest. It keeps to the configured minimum and maximum, delays scaling
    down, and keeps one replica for as long as there is any request.
    """

    def new_state(self) -> Any:
        """Return an empty state. Each role gets one of its own."""
        return None

    @abstractmethod
    def desired(self, state: Any, load: Load, now: float) -> float:
        """Return the number of replicas that the role needs. A fraction is rounded up."""

    def reserve(self, state: Any, load: Load, now: float) -> float:
        """Return a number of replicas that is worth having, if it is more than `desired` gave.

        Unlike those that are needed, they never take GPUs from another model.
        """
        return 0.0

    def figures(self, state: Any) -> dict[str, float]:
        """Return the numbers behind the last `desired`, for status, the log and the metrics."""
        return {}
