"""Says why a request was slow: in which phase, against what is usual, and for what cause."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from router.telemetry.phases import (
    DECODE,
    ENGINE,
    PAUSES,
    PREFILL,
    QUEUE,
    SET_ASIDE,
    Run,
    Split,
    Stay,
    Usual,
    running_beside,
    split,
    stays_of,
)

MAX_NEIGHBOURS = 5  # listed; the rest count only in the total
_CROWD = 1.0  # others running on average, from which on they are taken for the cause

Json = dict[str, Any]

PHASE_NAMES = {
    QUEUE: "queue",
    PREFILL: "prefill",
    DECODE: "decode",
    ENGINE: "prefill and decode",
    PAUSES: "pauses",
}
# Why a request waited, by the keys of an attempt's `waitedOn`.
CAUSES = {
    "higher-band": "a higher band had the turn",
    "min-share": "a lower band was owed its minShare",
    "other-tenants": "other tenants in its band had the turn",
    "own-requests": "its tenant's own requests were ahead of it",
    "full-replicas": "it was next, and no replica had room for it",
    "ceiling": "it was next, and the room left was above its band's ceiling",
    "cold-start": "the first replica was starting",
    "asleep": "its model was asleep, and waiting for its turn on a GPU",
    "waking": "its model was waking",
    "no-replica": "no replica was ready",
    "load-unknown": "a new Router was waiting for its gateways to report",
    "tenant-concurrency": "its tenant was at its concurrency limit",
    "tenant-rate": "its tenant was at a limit for the minute, or other requests held its budget",
    "no-suitable-replica": "no replica had its adapter, weights or stored response",
    "session-turn": "its session waited for its turn in a replica's KV cache",
    "elsewhere": "it was on its way to or from the queue, or with an earlier Router",
}
# The other reasons for which a request is slow.
_OTHER_CAUSES = {
    "passed-over": "it first tried another model",
    "pause": "it was paused, to make room for a higher band or for a tenant that was owed it",
    "failure": "an attempt failed",
    SET_ASIDE: "its engine set it aside, to make room for others",
    "paced": "its engine slowed it, to keep other answers quick",
    "other-load": "other tenants' requests shared its engine",
    "own-load": "its own tenant's requests shared its engine",
    "slow-engine": "little else ran on its engine, so the engine itself or the client was slow",
}


class Survey:
    """The recent requests that one is compared with."""

    def __init__(self) -> None:
        self._usual = Usual()
        self._stays = defaultdict[str, list[Stay]](list)  # by model

    def add(self, run: Run) -> None:
        self._stays[run.record.model] += stays_of(run)
        self._usual.add(run)

    def is_slow(self, run: Run) -> bool:
        return self._usual.slowest(run.record, split(run).phases) is not None

    def diagnose(self, run: Run, name_tenants: bool) -> Json:
        """Return the usual time of an ended request's phases, who ran beside it, and any cause."""
        record = run.record
        times = split(run)
        phase = self._usual.slowest(record, times.phases)
        usual = {name: self._usual.of(record, name) for name in (*times.phases, phase) if name}
        stay = _stay_during(run, phase)
        running = running_beside(stay, self._stays[record.model], name_tenants)
        most = sorted(running.items(), key=lambda item: -item[1])[:MAX_NEIGHBOURS]
        beside = {
            "replica": stay.replica,
            "running": round(sum(running.values()), 1),
            "most": [
                {"tenant": tenant, "key": key, "running": round(count, 1)}
                for (tenant, key), count in most
                if round(count, 1)
            ],
        }
        slow = None
        if phase:
            own = sum(n for (tenant, _), n in running.items() if tenant == record.tenant)
            cause = _cause(run, times, phase, own, sum(running.values()) - own)
            slow = {"phase": phase, "cause": cause, "why": words_for(cause)}
        return {
            "usual": {name: None if s is None else round(s, 6) for name, s in usual.items()},
            "beside": beside,
            "slow": slow,
        }


def words_for(cause: str) -> str:
    name, _, resource = cause.partition(":")
    return (CAUSES | _OTHER_CAUSES).get(name, name) + (f" ({resource})" if resource else "")


def _stay_during(run: Run, phase: str | None) -> Stay:
    """Return when and where to look for the requests that held one up in this phase."""
    record = run.record
    waiting = Stay(record.id, record.tenant, record.key, None, *run.first_wait())
    stays = stays_of(run)
    if phase == QUEUE or not stays:
        return waiting
    if phase == PAUSES and len(run.spans) > 1:
        return replace(waiting, began=waiting.ended, ended=run.until)
    if phase == PREFILL:
        for span, stay in zip(run.spans, stays, strict=False):
            if span.first_token_at is not None:
                return replace(stay, ended=span.first_token_at)
    return max(stays, key=lambda stay: stay.ended - stay.began)


def _cause(run: Run, times: Split, phase: str, own_running: float, others_running: float) -> str:
    if phase == QUEUE:
        waited = dict(run.spans[0].waited) if run.spans else {}
        outside = "passed-over" if run.record.passed_over else "elsewhere"
        waited[outside] = times.phases[QUEUE] - sum(waited.values())
        return max(waited, key=waited.__getitem__)
    if phase == PAUSES:
        return max(times.pauses, key=times.pauses.__getitem__)
    if any(span.paced for span in run.spans) and own_running >= others_running:
        return "paced"
    if own_running + others_running < _CROWD:
        return "slow-engine"
    return "own-load" if own_running > others_running else "other-load"
