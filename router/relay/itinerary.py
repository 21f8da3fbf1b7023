"""Where a request goes when its model cannot take it: an alias's other targets, and fallbacks.

The flow core never moves a request, since the next model may have another Router. An `Arrival` says
for which troubles it would leave, the core rejects it as soon as one comes up, and its gateway
opens it anew on the next model. A request tries each model once. If none takes it, it goes back to
wait for the one that came nearest.
"""

import asyncio
import dataclasses
import re
from typing import cast

from msgspec.structs import replace

from router.errors import ApiError
from router.flow.events import Arrival, Outcome, Trouble
from router.relay.engine_call import OpenRequest
from router.relay.rewriter import Rewriter
from router.request.access import Rights, Target
from router.request.arrival import open_record, summarise, work_in
from router.request.body import Body, Route
from router.request.caller import Caller

_MILDEST_FIRST: tuple[Trouble, ...] = ("late", "cold", "down")
_TOKEN_ID_ROUTES = (Route.TOKENIZE, Route.DETOKENIZE)
_TOKEN_IDS = re.compile(rb"\[[\s\[]*+\d")  # how a JSON list of them begins


class Itinerary:
    """The model that one request is at, those that it has left, and those that lie ahead.

    Make it before the body gives up its prefix hashes, which each model needs anew.
    """

    def __init__(self, first: Target, body: Body, caller: Caller, rights: Rights) -> None:
        self._at = first
        self._rights = rights
        self._prompt = body.prompt
        self._name_sent = body.model
        # A model that lacks the objective that was asked for gives the tenant's default.
        self._caller = dataclasses.replace(caller, objective_must_exist=False)
        # A job has the time to wait for the model that it named.
        self._falls_back = not caller.batch and not _speaks_in_token_ids(body)
        self._left: dict[Target, Trouble | None] = {}  # with None, it failed the request
        self._ahead: list[Target] = []
        self._returning = False
        self._failure: ApiError | None = None  # the first

    def mark(self, arrival: Arrival) -> Arrival:
        """Return the request's arrival at its current model, with the troubles it leaves for."""
        leaves_if = tuple(trouble for trouble in _MILDEST_FIRST if self._leaves_if(trouble))
        return replace(arrival, leaves_if=leaves_if, returning=self._returning)

    def advance(self, request: OpenRequest, error: ApiError, rights: Rights) -> None:
        """Choose the next model for a request that has got an error, or else raise its error."""
        self._rights = rights  # they may have changed while it waited
        trouble = _trouble_behind(error)
        if self._returning or not self._may_move(request, error, trouble):
            raise error
        self._ahead = self._ahead_if(trouble or "down")
        self._left[self._at] = trouble
        if not trouble:
            self._failure = self._failure or error
        if self._ahead:
            self._at = self._ahead.pop(0)
        elif nearest := self._nearest():
            self._at = nearest
            self._returning = True
        else:
            raise self._failure or error

    def reopen(self, request: OpenRequest, new_id: int, now: float) -> None:
        """Make a request a new one for the model that `advance` chose, as old as it really is.

        Its old record is marked, so that closing it counts and bills nothing.
        """
        body, caller, target, old = request.body, self._caller, self._at, request.record
        objective = self._rights.objective(target.model, caller)
        ttft = self._rights.ttft(target.model, objective, caller)
        body.prompt = self._prompt
        body.model = target.name if target.is_fallback else self._name_sent
        arrival = summarise(new_id, work_in(body, target), caller, target, objective, ttft)
        request.arrival = replace(self.mark(arrival), waited=now - request.arrived_at)
        request.record = replace(
            open_record(arrival, caller, body),
            arrived=old.arrived,
            asked_for=old.asked_for,
            passed_over=tuple(
                (left.model, why or "failed") for left, why in self._left.items() if left != target
            ),
        )
        old.moved_on = True
        request.rewriter = Rewriter(body, arrival.resumable)
        request.decision = asyncio.Future()
        request.reported_input = request.reported_output = 0

    def _may_move(self, request: OpenRequest, error: ApiError, trouble: Trouble | None) -> bool:
        answering = request.rewriter.started or request.first_byte_at is not None
        crashes_engines = request.crashes and not error.is_transient
        if answering or crashes_engines or error.reason == Outcome.SHUTTING_DOWN:
            return False
        # A fallback's limits or shorter context are no reason to refuse what its model would take.
        return bool(trouble) or self._at.is_fallback or error.reason == Outcome.ENGINE_ERROR

    def _leaves_if(self, trouble: Trouble) -> bool:
        if self._returning:
            return False
        if self._ahead_if(trouble) and (self._at.is_fallback or trouble == "down"):
            return True
        if not self._at.is_fallback:
            return bool(self._fallbacks(trouble))
        # This is the last. To go back only to be as late would gain nothing.
        return trouble == "down" or (
            trouble == "cold" and not {"late", "cold"}.isdisjoint(self._left.values())
        )

    def _ahead_if(self, trouble: Trouble) -> list[Target]:
        """Return the models to try next, in order, if the request leaves for this trouble."""
        is_first = not self._left
        siblings = self._rights.catalog.siblings(self._at) if is_first and trouble == "down" else ()
        ahead = dict.fromkeys((*siblings, *self._ahead, *self._fallbacks(trouble)))
        return [target for target in ahead if self._may_try(target)]

    def _fallbacks(self, trouble: Trouble) -> list[Target]:
        if not self._falls_back or self._at.is_fallback:
            return []
        return list(filter(self._may_try, self._rights.catalog.fallbacks(self._at, trouble)))

    def _may_try(self, target: Target) -> bool:
        is_new = target != self._at and target not in self._left
        return is_new and self._rights.allows(self._caller, target)

    def _nearest(self) -> Target | None:
        """Return the first of the models left with the mildest trouble. No dead fallback counts."""
        for trouble in _MILDEST_FIRST:
            for target, why in self._left.items():
                worth_waiting = why == trouble and not (why == "down" and target.is_fallback)
                if worth_waiting and self._rights.allows(self._caller, target):
                    return target
        return None


def _speaks_in_token_ids(body: Body) -> bool:
    """Return whether a request gives or asks for token ids, which another model would misread."""
    prompts = (body.fields.get(name, b"") for name in ("prompt", "input"))
    return body.route in _TOKEN_ID_ROUTES or any(map(_TOKEN_IDS.match, prompts))


def _trouble_behind(error: ApiError) -> Trouble | None:
    """Return the trouble for which the flow core let a request go, if that is what it did."""
    if error.rule and error.rule.key == "fallbacks":
        return cast(Trouble, error.rule.value)
    # The model has left the config, or its Router is away.
    return "down" if error.reason == Outcome.NO_ENDPOINTS and not error.rule else None
