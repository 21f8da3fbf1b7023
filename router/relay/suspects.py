"""A gateway's half of `router.control.quarantine`: it runs the trials, and refuses the guilty."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from router.clock import until
from router.control.interface import Control
from router.control.quarantine import (
    Bulletin,
    Cleared,
    Suspected,
    SuspectList,
    TrialEnded,
    TrialGranted,
    TrialWanted,
)
from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.rewriter import Rewriter
from router.request.body import Body

REMEMBERED_SECONDS = 600.0  # for which a body stays a suspect, or stays refused
MAX_TRIAL_WAIT = 20.0  # after this a suspect is sent anyway, as when there is no Router to ask
# A stream shows how far it has got, so its trial is short. Any other must outlast the crash.
TRIAL_TOKENS = 16
STREAM_TRIAL_SECONDS = 2.0
TRIAL_MARGIN_SECONDS = 3.0
SAME_POINT_SECONDS = 1.0  # by which two crashes of one request may differ, besides a factor of two
# A crash most often comes of the request that has just arrived, so older ones let that go first.
DELAY_BY_AGE = 0.25
MAX_DELAY = 1.0

_REFUSAL = "This request was on two engines as they crashed, so it is refused for ten minutes."


@dataclass(eq=False, slots=True)
class Trial:
    """An attempt at a suspect, which passes once it has got beyond the point of the crash."""

    suspicion: Suspected
    answer: Rewriter
    streamed: bool
    endpoints: frozenset[str]
    began: float
    shared: bool = False  # whether another trial has run beside it

    def has_passed(self, now: float) -> bool:
        lasted = now - self.began
        if not self.streamed:
            return lasted > 2 * self.suspicion.seconds + TRIAL_MARGIN_SECONDS
        return self._has_written_more and lasted > STREAM_TRIAL_SECONDS

    def is_to_blame(self, now: float) -> bool:
        """Return whether a crash at this moment is taken to be its doing.

        Of the trials that share a crash, one that had lasted far longer before is only a bystander.
        """
        far_sooner = 2 * (now - self.began) + SAME_POINT_SECONDS < self.suspicion.seconds
        bystander = self.shared and far_sooner and (self._has_written_more or not self.streamed)
        return not (bystander or self.has_passed(now))

    @property
    def _has_written_more(self) -> bool:
        return self.answer.output_tokens - self.suspicion.output_tokens > TRIAL_TOKENS


class Suspects:
    """The bodies that were on an engine as it crashed, whichever gateway had them."""

    def __init__(self, control: Control, now: Callable[[], float]) -> None:
        self._control = control
        self._now = now
        to_unix = time.time() - now()
        # Gateways on other nodes share no other clock.
        self._unix_time: Callable[[], float] = lambda: now() + to_unix
        self._list = SuspectList()
        self._grants: dict[int, asyncio.Event] = {}  # by request
        self._wanted: dict[int, TrialWanted] = {}  # by request, until its trial has ended
        self._trials: set[Trial] = set()  # that are running, and have not passed

    def __contains__(self, body: Body) -> bool:
        return self._suspicion_of(body) is not None

    def hear(self, bulletin: Bulletin) -> None:
        if not isinstance(bulletin, TrialGranted):
            self._list.update(bulletin)
        elif grant := self._grants.get(bulletin.request):
            grant.set()

    def resync(self) -> None:
        """Tell a new Router of the refused bodies, and of the trials: first those that run."""
        for suspicion in self._list.by_fingerprint.values():
            if suspicion.refused and suspicion.until > self._unix_time():
                self._control.notify(suspicion)
        for request in sorted(self._wanted, key=lambda each: not self._grants[each].is_set()):
            self._control.notify(self._wanted[request])

    def check(self, body: Body, admitted: bool = False) -> None:
        """Raise `ApiError` if this body is refused. An admitted request's code is an `Outcome`."""
        suspicion = self._suspicion_of(body)
        if suspicion and suspicion.refused:
            status, code = (502, Outcome.ENGINE_ERROR) if admitted else (422, "crashes_engines")
            raise ApiError.of(status, str(code), _REFUSAL).final()

    def accuse(self, body: Body, output_tokens: int, seconds: float, guilty: bool) -> None:
        """Note that an engine has crashed after it had this body for `seconds`."""
        forgotten = self._unix_time() + REMEMBERED_SECONDS
        self._publish(Suspected(body.fingerprint(), output_tokens, seconds, forgotten, guilty))

    def clear(self, body: Body) -> None:
        if body in self:
            self._publish(Cleared(body.fingerprint()))

    @contextlib.asynccontextmanager
    async def trial(
        self, wanted: TrialWanted, body: Body, answer: Rewriter
    ) -> AsyncIterator[Trial | None]:
        """Wait for a suspect's turn, and hold it until the trial passes or the block ends.

        Give None if the body was cleared meanwhile, and raise `ApiError` if it was refused.
        """
        if (suspicion := self._suspicion_of(body)) and not answer.started:
            await asyncio.sleep(min(suspicion.seconds * DELAY_BY_AGE, MAX_DELAY))
        with contextlib.ExitStack() as turn:
            grant = self._grants[wanted.request] = asyncio.Event()
            turn.callback(self._grants.pop, wanted.request)
            turn.callback(self._end_turn, wanted.request)
            self._wanted[wanted.request] = wanted
            self._control.notify(wanted)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(grant.wait(), MAX_TRIAL_WAIT)
            self.check(body, admitted=True)
            if suspicion := self._suspicion_of(body):
                trial = Trial(suspicion, answer, body.streamed, wanted.endpoints, self._now())
                self._begin(trial)
                turn.callback(self._trials.discard, trial)
                watch = asyncio.create_task(self._clear_once_passed(trial, body, wanted.request))
                turn.callback(watch.cancel)
                yield trial
                return
        yield None

    def _begin(self, trial: Trial) -> None:
        for other in self._trials:
            if other.endpoints & trial.endpoints:
                other.shared = trial.shared = True
        self._trials.add(trial)

    async def _clear_once_passed(self, trial: Trial, body: Body, request: int) -> None:
        await until(lambda: trial.has_passed(self._now()), math.inf)
        self._trials.discard(trial)
        self.clear(body)
        self._end_turn(request)

    def _end_turn(self, request: int) -> None:
        if self._wanted.pop(request, None):
            self._control.notify(TrialEnded(request))

    def _suspicion_of(self, body: Body) -> Suspected | None:
        suspects = self._list.by_fingerprint
        suspicion = suspects.get(body.fingerprint()) if suspects else None
        return suspicion if suspicion and suspicion.until > self._unix_time() else None

    def _publish(self, news: Suspected | Cleared) -> None:
        self._list.update(news)  # at once, since there may be no Router to send it back
        self._control.notify(news)
