"""The extension points.

A policy is a frozen model whose fields are its `parameters`. What it must remember lives in the
object that `new_state` returns, which the core keeps and passes back on every call. Each point has
one deciding method; the `on_` hooks do nothing unless overridden. All run on the router's event
loop, so none may block. For one that raises, see `guards`.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from policies.settings import Settings
from policies.views import Attempt, Flow, Load, Replica, Request


class FairnessPolicy(Settings):
    """Which flow of a band goes next. There is one state for each band of each model.

    A hook sees the flow after the change. A flow with nothing queued or running is dropped, and a
    policy must let go of it too.
    """

    def new_state(self) -> Any:
        return None

    @abstractmethod
    def select_queue(self, state: Any, flows: Mapping[str, Flow]) -> Flow:
        """One of `flows`: those with a request queued, by tenant.

        Choosing must cost the flow nothing, since its request may find no room.
        """

    def on_enqueued(self, state: Any, flow: Flow, request: Request) -> None:
        """The request joined the queue, for the first time or for another attempt."""

    def on_dequeued(self, state: Any, flow: Flow, request: Request) -> None:
        """The request left the queue, whether to run or not."""

    def on_dispatched(self, state: Any, flow: Flow, request: Request) -> None:
        """It left to run. Follows `on_dequeued`."""

    def on_tokens(self, state: Any, flow: Flow, input_tokens: int, output_tokens: int) -> None:
        """Service since the last call. Input is negative when it corrects an estimate down."""

    def on_finished(self, state: Any, flow: Flow, request: Request) -> None:
        """The request stopped running."""


class OrderingPolicy(Settings):
    """Which request of a flow goes first. Ties go by arrival."""

    @abstractmethod
    def compare(self, a: Request, b: Request) -> int:
        """Negative if `a` goes first, positive if `b` does, else 0."""

    def sort_key(self, request: Request) -> Any:
        return functools.cmp_to_key(self.compare)(request)


class KeyedOrdering(OrderingPolicy):
    """An ordering given by a sort key, which is several times faster in a heap."""

    @abstractmethod
    def sort_key(self, request: Request) -> Any:
        """The least goes first."""

    def compare(self, a: Request, b: Request) -> int:
        first, second = self.sort_key(a), self.sort_key(b)
        return int(first > second) - int(first < second)


class PoolPolicy(Settings):
    """A policy with one state for each model."""

    def new_state(self) -> Any:
        return None

    def on_dispatched(self, state: Any, attempt: Attempt) -> None:
        """The attempt has been reserved on its replica."""

    def on_tokens(self, state: Any, attempt: Attempt, now: float) -> None:
        """The attempt's token counts have moved."""

    def on_finished(self, state: Any, attempt: Attempt, now: float) -> None:
        """The attempt's reservation has been released, however it ended."""

    def on_reading(self, state: Any, replica: Replica) -> None:
        """The replica has a new `reading`."""

    def on_replica_gone(self, state: Any, replica: Replica) -> None:
        """It will not be offered again, so let go of whatever is kept under its `id`."""


class SaturationController(PoolPolicy):
    """Whether a request may go now, and to which replicas."""

    @property
    def metrics_interval(self) -> float:
        """Seconds between readings of a busy engine's `/metrics`."""
        return 1.0

    @abstractmethod
    def should_dispatch(
        self, state: Any, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        """Those of `replicas` that may take the request; with none, it waits.

        It is asked again on every first token, finish and reading. To find whom to pause, it is
        also asked about replicas whose totals leave some attempts out.
        """

    def recheck_after(self, state: Any, replicas: Sequence[Replica], now: float) -> float:
        """Seconds until it should be asked again, if time alone can undo the refusal just given."""
        return math.inf

    def saturation(self, state: Any, replica: Replica, now: float) -> float:
        """How full the replica is, for ceilings, status and metrics: 0 is idle and 1 is full."""
        return 0.0

    def pressures(
        self, state: Any, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        """What fills the replica, by name and on the same scale, to tell an operator why.

        Whatever keeps the `waiting` request out is at least 1.
        """
        return {"saturation": self.saturation(state, replica, now)}


class ReplicaPicker(PoolPolicy):
    """Which of the permitted replicas takes a request."""

    @abstractmethod
    def pick(self, state: Any, request: Request, replicas: Sequence[Replica]) -> Replica:
        """One of `replicas`, which is never empty. The request does go there."""

    def shortlist(
        self, state: Any, request: Request, replicas: Sequence[Replica]
    ) -> Sequence[Replica]:
        """Its favourites in a large pool. If several have room, the gate is spared the others."""
        return replicas


class ScalingPolicy(Settings):
    """How many replicas a role should have, over all groups. There is one state for each role.

    It runs in the Fleet, which keeps to the minimum and maximum, delays the way down, and keeps
    one replica while there is any request.
    """

    def new_state(self) -> Any:
        return None

    @abstractmethod
    def desired(self, state: Any, load: Load, now: float) -> float:
        """A fraction is rounded up."""

    def figures(self, state: Any) -> dict[str, float]:
        """What the last answer rested on, for status, the log and the metrics."""
        return {}
