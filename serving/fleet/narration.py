"""Tells whoever is watching `serve run` what the fleet is doing, and what it is waiting for."""

import logging

from serving.fleet.state import FleetState
from serving.plan.actions import Action, Drain, Fail, Halt, Ready, Start, Verdict, Wait
from serving.plan.records import NO_NODE_TYPE

logger = logging.getLogger("sluice")

PROGRESS_INTERVAL = 10.0


class Narrator:
    def __init__(self) -> None:
        self._last_progress = 0.0

    def tell(self, action: Action, now: float) -> None:
        """Before the action is applied."""
        serving = action.serving
        match action:
            case Start(unit=unit):
                logger.info("%s is starting", serving.name_of(unit, action.replica))
                self._last_progress = now
            case Ready(unit=unit):
                took = now - action.replica.since
                logger.info(
                    "%s is ready, after %.0f s", serving.name_of(unit, action.replica), took
                )
            case Fail(unit=unit, why=why):
                indented = why.replace("\n", "\n    | ")
                logger.error("%s %s", serving.name_of(unit, action.replica), indented)
            case Wait(unit=unit, lacks=lacks):
                logger.warning("%s is waiting: %s", serving.name_of(unit, unit.replicas[0]), lacks)
            case Verdict(unit=unit, no_node_coming=True):
                why = NO_NODE_TYPE if unit.too_large else "no node can be added"
                logger.warning("%s finds no room: %s", serving.name_of(unit, unit.replicas[0]), why)
            case Drain(unit=unit, to_make_way_for=other) if other:
                name = serving.name_of(unit, unit.replicas[0])
                logger.warning("%s is draining, as %s lacks its minimum", name, other)
            case Drain(unit=unit, cause=cause) if not unit.leaving:
                logger.info(
                    "%s is draining, to be %s", serving.name_of(unit, unit.replicas[0]), cause
                )
            case Halt(why=why):
                logger.error("The rollout of %s has stopped: %s", serving.name, why.split("\n")[0])

    def tell_progress(self, state: FleetState, now: float) -> None:
        if now - self._last_progress < PROGRESS_INTERVAL:
            return
        self._last_progress = now
        for serving, unit, replica in state.replicas():
            if replica.phase == "starting":
                name, took = serving.name_of(unit, replica), now - replica.since
                doing = replica.message[:200] or "no output yet"
                logger.info("Waiting for %s to load (%.0f s): %s", name, took, doing)
