"""What `/admin/status` says: the router's queues and ledger, laid over the fleet's replicas."""

import heapq
from typing import Any

from router.engines.client import EngineClient
from router.engines.registry import Engines
from router.flow.band import Band
from router.flow.core import FlowCore, ModelQueue
from router.scheduler import now

TENANTS_SHOWN = 20

Json = dict[str, Any]


def describe_models(core: FlowCore, engines: Engines, fleet: dict[str, Json]) -> dict[str, Json]:
    described: dict[str, Json] = {
        name: {"queued": 0, "paused": 0, "inFlight": 0, "bands": []} | fleet[name] for name in fleet
    }
    for name, model in core.models.items():
        if not model.removed or model.tickets:
            described[name] = {"replicas": []} | described.get(name, {}) | _queues(model)
    listed = {replica["id"]: replica for model in fleet.values() for replica in model["replicas"]}
    for engine in engines:
        backend = engine.backend
        replica = listed.get(backend.endpoint.id)
        if not replica and backend.model in described and not backend.draining:
            endpoint = backend.endpoint
            replica = {
                "id": endpoint.id,
                "name": endpoint.name,
                "state": "ready",
                "url": backend.url,
            }
            described[backend.model]["replicas"].append(replica)
        if replica:
            _overlay(replica, engine, core)
    return described


def _queues(model: ModelQueue) -> Json:
    running = sum(bool(ticket.attempts) for ticket in model.tickets.values())
    bands = sorted(model.queues.bands.values(), key=lambda band: -band.priority)
    return {
        "queued": len(model.tickets) - running,
        "paused": sum(t.paused and not t.attempts for t in model.tickets.values()),
        "inFlight": running,
        "saturation": round(model.pool.saturation(now()), 3),
        "bands": [_band(band) for band in bands],
    }


def _band(band: Band) -> Json:
    flows = band.flows.values()
    busiest = heapq.nlargest(TENANTS_SHOWN, flows, key=lambda flow: flow.queued + flow.running)
    return {
        "priority": band.priority,
        "sheddable": band.priority < 0,
        "queued": sum(flow.queued for flow in flows),
        "inFlight": sum(flow.running for flow in flows),
        "tenants": {f.tenant: {"queued": f.queued, "inFlight": f.running} for f in busiest},
    }


def _overlay(replica: Json, engine: EngineClient, core: FlowCore) -> None:
    ledger = core.replica(engine.backend.model, engine.backend.endpoint.id)
    replica["inFlight"] = ledger.in_flight if ledger else 0
    replica["tokens"] = ledger.tokens if ledger else 0
    if replica["state"] != "ready":
        return
    if engine.health.ejected_for:
        replica.update(state="ejected", message=engine.health.ejected_for)
    elif not engine.health.reachable:
        replica.update(state="unreachable", message=engine.problem)
