from collections.abc import Sequence

from policies.interfaces import SaturationController
from policies.views import Replica, Request


class NoGate(SaturationController):
    """Everything goes at once and waits inside the engine, where no policy reaches it."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return replicas
