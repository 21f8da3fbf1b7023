"""Decides which sleeper is awake on each shared GPU.

Only `Turns._grant` starts or wakes a sleeper, and only on a share that nobody holds. A holder lets
go once its engine has been seen asleep, or is gone. So two are never awake on one GPU.

An idle holder yields at once, unless it has just had work of a higher band. A busy one first has
its least stay, and then yields to a higher band, or once the waiting has cost more than a swap
would. After the longest wait it yields to any work that is not sheddable. Both times are counted in
swaps as they have been measured, so that there is nothing to tune.
"""

import math
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass

from policies.settings import format_duration
from serving.autoscaler import IN_USE_FOR, sleepers_delay
from serving.plan.actions import Action, Fail, KeepSpares, Sleep, Slept, Start, Wake, Woke, Yield
from serving.plan.claims import BAND_GUARD, NO_BAND, band_of, scales_for_sheddable
from serving.plan.records import HandoverReason, ModelState, RoleReplica
from serving.plan.sharing import Share, Shares, Sleeper

ASSUMED_STEP = 2.0  # to fall asleep, or to wake, until that has been timed
SHORTEST_SWAP = 1.0  # the routers report no faster than this
LONGEST_WAIT_IN_SWAPS = 8
SWAP_TIMEOUT = 120.0
STALE_AFTER = 5.0  # a queue that no router has reported since may be gone
QUICK_DRAIN = 0.5  # a drain that lasts longer has requests to finish
MOST_SPARES = 2
# A rollout's successor that has found no idle moment by now starts ahead of any request.
SUCCESSOR_PATIENCE = 300.0
BETWEEN_SUCCESSORS = 120.0
RECENT_USE = 300.0


@dataclass(frozen=True, slots=True)
class Waiter:
    """A model that wants one more replica awake."""

    model: ModelState
    replicas: list[RoleReplica]  # any one of them would do
    band: float
    waited: float
    first: bool  # it has none awake

    @property
    def overdue(self) -> bool:
        return self.first and self.waited >= LONGEST_WAIT_IN_SWAPS * swap_time(self.model)

    @property
    def place_in_line(self) -> tuple[bool, float, bool, float]:
        starving = self.overdue and self.band >= 0
        return not starving, 0 if starving else -self.band, not self.first, -self.waited


def swap_time(model: ModelState) -> float:
    """Return how long a model takes to fall asleep and to wake."""
    timed = model.swap_seconds
    return max(timed.get("sleep", ASSUMED_STEP) + timed.get("wake", ASSUMED_STEP), SHORTEST_SWAP)


class Turns:
    """Takes each share one step further, during one pass."""

    def __init__(
        self, models: Collection[ModelState], shares: Shares, busy: Container[str], now: float
    ) -> None:
        sharing = {member.model.name for share in shares for member in share.members}
        self._models = [model for model in models if model.name in sharing or model.spares]
        self._shares = shares
        self._busy = busy
        self._now = now
        self._spoken_for: set[Share] = set()

    def take(self) -> list[Action]:
        """Return the next steps of the swaps under way, or else those that begin new ones."""
        holders = (share.holder for share in self._shares if share.holder)
        return (
            [action for holder in holders for action in self._continue_swap(*holder)]
            or [
                *self._start_late_successors(),
                *self._serve_waiters(),
                *self._start_in_background(),
            ]
            or [action for model in self._models for action in self._trim(model)]
        )

    def _continue_swap(self, model: ModelState, replica: RoleReplica) -> Iterator[Action]:
        if replica.turn == "awake" or not replica.ready:
            return  # `lifecycle` sees to one that has failed or is leaving
        took = self._now - replica.turn_since
        if replica.turn == "draining":
            if replica.entry.id not in self._busy or took >= model.spec.drain_timeout:
                yield Sleep(model, replica)
        elif replica.entry.order_done == replica.order:
            yield (Slept if replica.should_sleep else Woke)(model, replica)
        elif took > SWAP_TIMEOUT:
            step = "fall asleep" if replica.should_sleep else "wake"
            yield Fail(model, replica, 0, f"did not {step} within {format_duration(SWAP_TIMEOUT)}")

    # Models with work.

    def _serve_waiters(self) -> Iterator[Action]:
        waiters = filter(None, map(self._as_waiter, self._models))
        for waiter in sorted(waiters, key=lambda waiter: waiter.place_in_line):
            offers = [
                (delay, share, replica)
                for replica in waiter.replicas
                if (share := self._shares.of(replica)) and (delay := self._delay(share, waiter))
            ]
            if offers:
                _, share, replica = min(offers, key=lambda offer: offer[0])
                why = share.holder and self._why_yield(share.holder, waiter)
                yield from self._claim(share, Sleeper(waiter.model, replica), why)
            yield from self._note_crowding(waiter, len(offers))

    def _as_waiter(self, model: ModelState) -> Waiter | None:
        usage = model.usage
        now = self._now
        if model.scaled and (not model.in_use or now - usage.last_at > STALE_AFTER):
            return None
        replicas = [replica for replica in model.role_replicas if not replica.leaving]
        warm = [r for r in replicas if r.turn == "asleep" and r.ready and self._may_hold(r)]
        # A cold start is no reason to leave asleep an engine that could answer in seconds.
        awake = sum(
            1
            for r in replicas
            if r.placement and r.turn in ("awake", "waking") and (r.ready or not warm)
        )
        queued_since = usage.queued_since if model.scaled else 0.0
        if awake >= _wanted_awake(model) or (not awake and queued_since is None):
            return None
        soon_warm = any(r.turn in ("draining", "falling-asleep") for r in replicas)
        cold = [r for r in replicas if r.turn == "cold" and self._may_hold(r) and not soon_warm]
        if not (warm or cold):
            return None
        last_turn = max((r.turn_since for r in replicas if r.started), default=0)
        waited = now - max(now if queued_since is None else queued_since, last_turn)
        band = band_of(model, usage.last_at, awake / _wanted_awake(model))
        return Waiter(model, warm or cold, band, waited, first=not awake)

    def _delay(self, share: Share, waiter: Waiter) -> tuple[int, float] | None:
        """Return a sort key for how soon a waiter could have a share, or None if it cannot now."""
        if share in self._spoken_for:
            return None
        if not share.holder:
            return 0, 0
        model, replica = share.holder
        if replica.leaving or replica.turn in ("draining", "falling-asleep"):
            since = replica.leaving.since if replica.leaving else replica.turn_since
            slow = replica.entry.id in self._busy and self._now - since > QUICK_DRAIN
            return 3 if slow else 1, since
        if not self._why_yield(share.holder, waiter):
            return None
        return 4 if self._has_work(model) else 2, share.holder.load(self._now)

    def _why_yield(self, holder: Sleeper, waiter: Waiter) -> HandoverReason | None:
        """Return why a holder should give its GPUs up now, or None if it should not."""
        model, replica = holder
        if not replica.serving or model is waiter.model:
            return None
        now = self._now
        usage = model.usage
        awake = sum(1 for other in model.role_replicas if other.serving)
        wanted = _wanted_awake(model)
        pause = BAND_GUARD if waiter.band < 0 else IN_USE_FOR
        band = band_of(model, now - pause, (awake - 1) / wanted)
        swap = swap_time(model)
        has_stayed = now - max(replica.turn_since, replica.entry.since) >= swap
        if band > waiter.band:
            return "turn" if has_stayed and waiter.overdue and waiter.band >= 0 else None
        if awake > wanted or band == NO_BAND or (waiter.first and not self._has_work(model)):
            return "idle"
        if band < waiter.band:
            return "priority" if has_stayed or band < 0 <= waiter.band else None
        if not (waiter.first and has_stayed):
            return None
        # A holder with a queue is making full use of the GPU, which a swap would leave unused.
        cost = math.inf if usage.queued else usage.running / awake * swap
        is_due = waiter.overdue or waiter.model.usage.queued * waiter.waited >= cost
        return "turn" if is_due else None

    def _note_crowding(self, waiter: Waiter, offers: int) -> Iterator[Action]:
        """Give a model one more spare if all its GPUs are busy, and keep them while any is."""
        model = waiter.model
        if not (waiter.first and model.scaled) or offers == len(waiter.replicas):
            return
        if waiter.band < 0 and not scales_for_sheddable(model):
            return
        ready = sum(1 for replica in model.role_replicas if replica.ready)
        stuck = not offers and waiter.waited >= model.spares * swap_time(model)
        if stuck and model.spares < MOST_SPARES and ready == model.wanted_groups:
            yield KeepSpares(model, model.spares + 1)
        elif model.spares and self._now - model.crowded_at > IN_USE_FOR:
            yield KeepSpares(model, model.spares)

    # Engines that no request waits for.

    def _start_late_successors(self) -> Iterator[Action]:
        """Start the successors that have found no idle moment, with time to serve between them."""
        now = self._now
        for share in self._shares:
            for sleeper in share.members:
                replica = sleeper.replica
                if replica.turn == "cold" and replica.claim and self._may_hold(replica):
                    last_start = max(member.replica.entry.since for member in share.members)
                    is_late = now - replica.turn_since >= SUCCESSOR_PATIENCE
                    if is_late and now - last_start >= BETWEEN_SUCCESSORS:
                        serves = share.holder and share.holder.replica.serving
                        yield from self._claim(share, sleeper, "turn" if serves else None)
                        break

    def _start_in_background(self) -> Iterator[Action]:
        """Start spares, successors and failed engines, on GPUs that nobody wants just now.

        A start keeps the neighbours asleep. So of the shares that are in use only one has a start
        at a time, and the others take over its work.
        """
        starting = any(s.is_starting and self._is_in_use(s) for s in self._shares)
        for share in self._shares:
            cold = [m for m in share.members if m.replica.turn == "cold"]
            if not cold or share in self._spoken_for or (starting and self._is_in_use(share)):
                continue
            cold.sort(key=lambda member: (not member.replica.claim, -member.load(self._now)))
            for sleeper in cold:
                why = share.holder and self._why_make_way(share.holder, sleeper)
                if self._may_hold(sleeper.replica) and (why or not share.holder):
                    starting = starting or self._is_in_use(share)
                    yield from self._claim(share, sleeper, why)
                    break

    def _why_make_way(self, holder: Sleeper, cold: Sleeper) -> HandoverReason | None:
        """Return why a holder should yield for a start in the background, if it should."""
        if not holder.replica.serving:
            return None
        band = band_of(cold.model, since=0)
        outranks = band_of(holder.model, self._now - BAND_GUARD) > (0 if band == NO_BAND else band)
        can_spare = not holder.model.in_use or self._has_spare_awake(holder.model)
        return "idle" if can_spare and not outranks else None

    def _is_in_use(self, share: Share) -> bool:
        warm = (member.model for member in share.members if member.replica.ready)
        return any(self._now - model.usage.last_at < RECENT_USE for model in warm)

    def _trim(self, model: ModelState) -> Iterator[Action]:
        """Drop spares that have had no use, and put to sleep what is awake beyond `maxReplicas`."""
        settings = model.spec.autoscaling
        if model.spares:
            sleeps = model.revisions[model.target].sleeps
            if not (settings and sleeps and model.scaled and model.scaled.groups):
                yield KeepSpares(model, 0)
            elif self._now - model.crowded_at > sleepers_delay(settings):
                yield KeepSpares(model, model.spares - 1)
        awake = [
            (share, replica)
            for replica in model.role_replicas
            if replica.serving and (share := self._shares.of(replica))
        ]
        # In a rollout, it is for the old replica to go.
        if settings and len({replica.group_index for _, replica in awake}) > settings.max_replicas:
            _, replica = max(awake, key=lambda each: each[0].load(self._now, without=model))
            yield Yield(model, replica, to="", why="idle")

    # Handing a share over.

    def _claim(
        self, share: Share, sleeper: Sleeper, why: HandoverReason | None
    ) -> Iterator[Action]:
        """Give a sleeper a share that is free, or else have its holder yield if there is cause."""
        self._spoken_for.add(share)
        if not share.holder:
            yield from self._grant(share, sleeper)
        elif why:
            # Its model's other replicas must not yield in this pass, for the same surplus.
            others = map(self._shares.of, share.holder.model.role_replicas)
            self._spoken_for.update(
                s for s in others if s and s.holder and s.holder.model is share.holder.model
            )
            yield Yield(*share.holder, to=sleeper.model.name, why=why)

    def _grant(self, share: Share, sleeper: Sleeper) -> Iterator[Action]:
        if sleeper.replica.turn == "asleep":
            yield Wake(*sleeper)
        elif not any(member.replica.stopping for member in share.members):
            yield Start(*sleeper, 0)  # vLLM fails if memory comes free while it measures it

    def _may_hold(self, replica: RoleReplica) -> bool:
        share = self._shares.of(replica)
        usable = share is not None and self._shares.is_usable(share) and replica.granted
        return usable and not replica.leaving and self._now >= replica.not_before

    def _has_work(self, model: ModelState) -> bool:
        if not model.scaled:
            return True  # a rollout is fixing its size, and its last sleepers serve meanwhile
        usage = model.usage
        return bool(usage.queued or usage.running) and self._now - usage.last_at <= STALE_AFTER

    def _has_spare_awake(self, model: ModelState) -> bool:
        return sum(1 for replica in model.role_replicas if replica.serving) > _wanted_awake(model)


def _wanted_awake(model: ModelState) -> int:
    """Return how many replicas a model's load needs awake, if it has any load."""
    if not model.scaled:
        return max(model.wanted_groups, 1)
    groups = model.scaled.groups
    return max(min(max(model.usage.needed.values(), default=groups), groups), 1)
