"""All that a front end tells the Router and asks of it."""

from collections.abc import Iterable
from typing import Protocol

from router.engines.client import EngineClient
from router.flow.events import Arrival
from router.request.record import EarlyRejection, RequestRecord
from router.table import Backend


class Control(Protocol):
    """No call waits. The core's commands come back through `FrontEnd.deliver`."""

    def arrive(self, arrival: Arrival, record: RequestRecord) -> None: ...

    def prefilled(self, request: int) -> None: ...

    def progress(self, request: int, input_tokens: int, output_tokens: int) -> None: ...

    def requeue(self, request: int, failed_on: str) -> None: ...

    def paused(self, record: RequestRecord) -> None: ...

    def resumed(self, record: RequestRecord) -> None: ...

    def keep_running(self, request: int) -> None: ...

    def finish(self, record: RequestRecord) -> None: ...

    def turned_away(self, request: EarlyRejection) -> None: ...

    def backends(self) -> Iterable[Backend]: ...

    def engine(self, endpoint: str) -> EngineClient:
        """One that a `Dispatch` has named, or that is among the `backends`."""

    def failed(
        self, engine: EngineClient, fingerprint: int, tenant: str, unreachable: bool
    ) -> None: ...

    def blame(self, engine: EngineClient) -> None:
        """A failure that was reported is the engine's own, and not the request's."""

    def free_prefill(self, decode: EngineClient, params: object) -> None: ...
