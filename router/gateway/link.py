"""One gateway, as the Router knows it: its connection, and the requests that it has open."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from router.control import LocalControl
from router.flow.messages import Arrival, Command, Dispatch, Outcome, RecoveredRequest, Reject
from router.gateway import messages as m
from router.gateway.wire import Wire
from router.record import RequestRecord
from router.scheduler import now

# A gateway keeps a record until the usage ledger has had time to write it. The ledger knows one
# that it is offered twice.
WRITE_BEATS = 3


@dataclass(slots=True)
class _Open:
    record: RequestRecord
    arrived_at: float
    waiting_since: float | None
    endpoints: tuple[str, ...] = ()  # of its latest attempt
    charged: tuple[int, int] = (0, 0)  # input and output, when its gateway was given up on

    def last_known(self) -> RequestRecord:
        if self.waiting_since is not None:
            self.record.wait += now() - self.waiting_since
        return self.record


class GatewayLink:
    def __init__(self, wire: Wire, control: LocalControl, owners: dict[int, "GatewayLink"]) -> None:
        self.wire = wire
        self.pid = 0  # until it has reported
        self.present = False  # whether the core holds its requests
        self.silent = False  # it was given up on, and has not answered since
        self.confirmed = 0
        self.requests: dict[int, _Open] = {}
        self._control, self._owners = control, owners
        self._early: dict[int, Arrival] | None = {}  # new requests, until the core can judge them
        self._unseen: set[int] = set()  # running on a model that is gone, so not in the core
        self._records_taken = 0
        self._unwritten = deque([0] * WRITE_BEATS)
        self.handlers: dict[type, Callable[..., None]] = {
            m.Arrived: self._arrived,
            m.Survived: self._survived,
            m.Progressed: self._progressed,
            m.Ended: self._ended,
            m.Refused: lambda news: control.turned_away(news.request),
            m.Requeued: self._requeued,
            m.Paused: self._paused,
            m.Resumed: lambda news: control.resumed(self.requests[news.request].record),
            m.Prefilled: lambda news: control.prefilled(news.request),
            m.KeptRunning: lambda news: control.keep_running(news.request),
            m.Succeeded: self._succeeded,
            m.Failed: self._failed,
            m.Blamed: self._blamed,
            m.Untaken: self._untaken,
        }

    @property
    def busy(self) -> set[str]:
        """Endpoints that it uses and the core does not know of."""
        return {each for request in self._unseen for each in self.requests[request].endpoints}

    def deliver(self, command: Command) -> None:
        request = self.requests[command.request]
        if isinstance(command, Dispatch):
            answer, prefill = command.answer.endpoint, command.prefill
            request.endpoints = (answer, prefill.endpoint) if prefill else (answer,)
            request.last_known()
            request.waiting_since = None
            self.wire.send(m.Dispatched(command))
        elif isinstance(command, Reject):
            self.wire.send(m.Rejected(command))
        else:
            engines = filter(None, map(self._control.engines.get, request.endpoints))
            lost = [engine.backend.endpoint.id for engine in engines if engine.health.lost]
            self.wire.send(m.Revoked(command, lost))

    def admit(self) -> None:
        """Lets its new requests into the core, from now on."""
        early, self._early = self._early or {}, None
        for arrival in early.values():
            self._control.arrive(arrival, self.requests[arrival.id].record)

    def acknowledge(self) -> None:
        """On each beat, the records that were taken `WRITE_BEATS` ago."""
        self._unwritten.append(self._records_taken)
        self._records_taken = 0
        if written := self._unwritten.popleft():
            self.wire.send_later(m.Kept(written))

    def free_places(self) -> None:
        """The waiting go first, or they would be given the places of the running."""
        self.present, self._early = False, self._early or {}
        for request in self.requests:
            self._owners.pop(request, None)
        for request in sorted(self.requests, key=lambda r: self.requests[r].waiting_since is None):
            if ticket := self._control.scheduler.core.open_ticket(request, now()):
                self._charge(self.requests[request], *ticket.used)

    def bury(self) -> None:
        self.free_places()
        for request in self.requests.values():
            self._control.finish(request.last_known())

    def _charge(self, request: _Open, input_tokens: int, output_tokens: int) -> None:
        """Frees its place. It may be taken back, and its tenant's limits count each token once."""
        read, written = request.charged
        request.charged = max(input_tokens, read), max(output_tokens, written)
        owed = request.charged[0] - read, request.charged[1] - written
        self._control.scheduler.finish(request.record.id, owed)

    def _arrived(self, news: m.Arrived) -> None:
        arrival, at = news.arrival, now()
        self.requests[arrival.id] = _Open(news.record, at, at)
        self._owners[arrival.id] = self
        if self._early is None:
            self._control.arrive(arrival, news.record)
        else:
            self._early[arrival.id] = arrival

    def _survived(self, news: m.Survived) -> None:
        survivor, request = news.survivor, news.record.id
        self._owners[request] = self
        if request in (self._early or ()):
            return  # it came while the gateway was given up on, and is still to be judged
        known, self.requests[request] = self.requests.get(request), _reopened(survivor, news.record)
        if known:
            self.requests[request].charged = known.charged
        if not self._control.scheduler.adopt(survivor) and survivor.answer:
            self._unseen.add(request)

    def _progressed(self, news: m.Progressed) -> None:
        request = self.requests[news.request]
        record = request.record
        record.input_tokens, record.output_tokens = news.input_tokens, news.output_tokens
        if record.ttft is None:
            record.ttft = now() - request.arrived_at
        self._control.progress(news.request, news.input_tokens, news.output_tokens)

    def _requeued(self, news: m.Requeued) -> None:
        self._back_in_queue(news.request)
        self._control.requeue(news.request, news.failed_on)

    def _paused(self, news: m.Paused) -> None:
        self._back_in_queue(news.request)
        self._control.paused(self.requests[news.request].record)

    def _back_in_queue(self, request: int) -> None:
        self.requests[request].waiting_since = now()
        if request in self._unseen:
            self._unseen.remove(request)
            self.deliver(Reject(request, Outcome.NO_ENDPOINTS))

    def _ended(self, news: m.Ended) -> None:
        """Also of a request that ended while there was no Router."""
        request = news.record.id
        self._records_taken += 1
        self._owners.pop(request, None)
        known = self.requests.pop(request, None)
        self._unseen.discard(request)
        if self._early:
            self._early.pop(request, None)
        if known and any(known.charged):
            self._charge(known, news.record.input_tokens, news.record.output_tokens)
        self._control.finish(news.record)

    def _succeeded(self, news: m.Succeeded) -> None:
        if engine := self._control.engines.get(news.endpoint):
            engine.health.succeeded()

    def _failed(self, news: m.Failed) -> None:
        if engine := self._control.engines.get(news.endpoint):
            self._control.failed(engine, news.fingerprint, news.tenant, news.unreachable)

    def _blamed(self, news: m.Blamed) -> None:
        if engine := self._control.engines.get(news.endpoint):
            self._control.blame(engine)

    def _untaken(self, news: m.Untaken) -> None:
        if engine := self._control.engines.get(news.endpoint):
            self._control.free_prefill(engine, msgspec.json.decode(news.params))


def _reopened(survivor: RecoveredRequest, record: RequestRecord) -> _Open:
    endpoints = tuple(each.id for each in (survivor.answer, survivor.prefill) if each)
    record.input_tokens, record.output_tokens = survivor.input_tokens or 0, survivor.output_tokens
    if record.ttft is None and survivor.output_tokens:
        record.ttft = survivor.age
    return _Open(record, now() - survivor.age, None if endpoints else now(), endpoints)
