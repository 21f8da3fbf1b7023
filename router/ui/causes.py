"""Why requests wait, in a word and in a sentence."""

from statistics import fmean, mode

from router.flow.core import ModelQueue
from router.flow.ticket import Ticket

# The first five are the built-in gates' pressures. Another gate's are shown by their own names.
WORDS = {
    "slots": ("Slots", "every slot is taken"),
    "kv-memory": ("KV memory", "the KV cache is full"),
    "prefill": ("Prefill", "the engines have all the prompts that they can read"),
    "engine-queue": ("Engine queue", "the engines' own queues are at their threshold"),
    "token-gap": ("Token gap", "tokens come slower than targetTimeBetweenTokens"),
    "saturation": ("Saturation", "the saturation controller admits no more"),
    "ceiling": ("Band ceiling", "the rest is kept for a higher band"),
    "higher-band": ("Higher band", "a higher band goes first"),
    "no-replica": ("No replica", "no replica that could answer is ready"),
    "tenant-limit": ("Own limit", "the tenant is at its own limit"),
}


def label(cause: str) -> str:
    return WORDS[cause][0] if cause in WORDS else cause


def sentence(cause: str) -> str:
    return WORDS[cause][1] if cause in WORDS else f"the replicas are full ({cause})"


class Causes:
    """One model's, at one moment. Nothing passes the request that is next, so all wait with it."""

    def __init__(self, model: ModelQueue, now: float) -> None:
        self._model = model
        self._next = model.blocked
        self._shared = _blocking(model, model.blocked, now)

    def of(self, ticket: Ticket) -> str:
        if ticket in self._model.parked:
            return "no-replica"
        if ticket.held:
            return "tenant-limit"
        outranked = self._next and ticket.request.priority < self._next.request.priority
        return "higher-band" if outranked and self._shared != "no-replica" else self._shared


def pressures(model: ModelQueue, now: float) -> dict[str, float]:
    """The mean over the ready replicas; with split roles, over those of the fuller one."""
    seen: dict[tuple[str, str], list[float]] = {}
    for replica in model.pool.ready:
        for name, value in model.pool.pressures(replica, None, now).items():
            seen.setdefault((name, replica.stage), []).append(value)
    highest: dict[str, float] = {}
    for (name, _), values in seen.items():
        highest[name] = max(highest.get(name, 0.0), round(fmean(values), 3))
    return highest


def _blocking(model: ModelQueue, ticket: Ticket | None, now: float) -> str:
    pool = model.pool
    if not (able := pool.able(ticket) if ticket else pool.ready):
        return "no-replica"
    if not ticket:
        return "saturation"
    ceiling = model.room.ceiling(ticket, now)
    if ceiling < 1 and pool.with_room(ticket, able, 1.0, now):
        return "ceiling"
    # Each replica names what it is fullest of. Those that are full outvote those that are not.
    each = [pool.pressures(replica, ticket.request, now) for replica in able]
    fullest = [max(p.items(), key=lambda item: min(item[1], 1)) for p in each if p]
    full = [name for name, value in fullest if value >= 1]
    return mode(full or [name for name, _ in fullest] or ["saturation"])
