"""Sends each turn of a session only once the turn before it has ended, as its client would."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from serving.simulation.workload import COPY_SPREAD, Request, SimulationError

SessionKey = tuple[str, str | None]  # a tenant, and its name for the session


class ClosedLoop:
    """Decides when each request of a workload arrives, and calls `send` with it.

    With `at_once`, that many sessions are kept going. The first of them begin evenly over
    `COPY_SPREAD`, and each of the rest begins when one ends.
    """

    def __init__(
        self, requests: Sequence[Request], at_once: int | None, send: Callable[[Request], None]
    ) -> None:
        self._send = send
        self._later_turns: dict[SessionKey, deque[Request]] = {}
        self._unbegun: deque[Request] = deque()
        for request in requests:
            key = request.tenant, request.session
            if request.session is None or request.think is None:
                send(request)
            elif key in self._later_turns:
                self._later_turns[key].append(request)
            else:
                self._later_turns[key] = deque()
                if at_once:
                    self._unbegun.append(request)
                else:
                    send(request)
        if at_once and at_once > len(self._unbegun):
            raise SimulationError(
                f"{at_once} sessions cannot be kept going: the workload has {len(self._unbegun)}, "
                "by its columns session and think_s"
            )
        first = at_once or 0
        for number in range(first):
            send(replace(self._unbegun.popleft(), arrival=COPY_SPREAD * number / first))

    def on_ended(self, request: Request, now: float) -> None:
        """Send whatever follows a request. A session goes on after a turn that was rejected."""
        if request.session is None or request.think is None:
            return
        if turns := self._later_turns[request.tenant, request.session]:
            turn = turns.popleft()
            self._send(replace(turn, arrival=now + (turn.think or 0.0)))
        elif self._unbegun:
            self._send(replace(self._unbegun.popleft(), arrival=now))
