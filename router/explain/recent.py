"""The Router's memory of requests. A request pays for one encoding, and a question for the rest."""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from router.explain import account
from router.explain.account import Json
from router.flow.core import FlowCore
from router.flow.messages import WaitSpan
from router.record import EarlyRejection, RequestRecord
from router.scheduler import now

KEPT = 20_000  # of each outcome, so that a flood of refusals does not push out the rest
SHOWN = 20  # of those that share an id

_encode = msgspec.msgpack.Encoder().encode
_read_ended = msgspec.msgpack.Decoder(tuple[RequestRecord, list[WaitSpan]]).decode
_read_turned_away = msgspec.msgpack.Decoder(EarlyRejection).decode


class _Kept:
    """As bytes, which are small, and which the garbage collector never visits."""

    def __init__(self) -> None:
        self._ids, self._packed = deque[str](maxlen=KEPT), deque[bytes](maxlen=KEPT)

    def add(self, request_id: str, value: object) -> None:
        self._ids.append(request_id)
        self._packed.append(_encode(value))

    def last(self, request_id: str) -> list[bytes]:
        pairs = zip(self._ids, self._packed, strict=True)
        return [packed for each, packed in pairs if each == request_id][-SHOWN:]


class RecentRequests:
    def __init__(self, core: FlowCore, open_records: Callable[[], Iterable[RequestRecord]]) -> None:
        self.logging = False
        self._core, self._open_records = core, open_records
        self._legs = core.keep_legs()
        self._ended = defaultdict[str, _Kept](_Kept)
        self._turned_away = _Kept()

    def ended(self, record: RequestRecord) -> Sequence[WaitSpan]:
        legs = self._legs.pop(record.id, ())
        self._ended[record.outcome].add(record.request_id, (record, legs))
        if self.logging:
            _log(account.of_ended(record, legs))
        return legs

    def turned_away(self, request: EarlyRejection) -> None:
        self._turned_away.add(request.request_id, request)
        if self.logging:
            _log(account.of_turned_away(request))

    def find(self, request_id: str) -> list[Json]:
        """The newest first."""
        found = [self._open(r) for r in self._open_records() if r.request_id == request_id]
        for kept in self._ended.values():
            found += [account.of_ended(*_read_ended(each)) for each in kept.last(request_id)]
        for each in self._turned_away.last(request_id):
            found.append(account.of_turned_away(_read_turned_away(each)))
        return sorted(found, key=lambda each: each["arrived"], reverse=True)[:SHOWN]

    def _open(self, record: RequestRecord) -> Json:
        ticket = self._core.open_ticket(record.id, now())
        return account.of_open(record, ticket.legs if ticket else self._legs.get(record.id, ()))


def _log(request: Json) -> None:
    """In ASCII, so that no name can end the line or steer a terminal."""
    with contextlib.suppress(OSError):  # a full disk must not cost a request its answer or its bill
        print(json.dumps(request), flush=True)
