"""What the routes show of the whole app: the first Router's own part, joined to the others'.

Each function whose name starts with `_own` runs in every Router.
"""

import copy
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain
from typing import Any

from prometheus_client.core import Metric

from router.request.access import Target
from router.router import Router
from router.telemetry.explain import MAX_MATCHES, RequestQuery
from router.telemetry.exposition import exposition, in_slices
from router.telemetry.overview import overview as describe_history

Json = dict[str, Any]


async def overview(router: Router, since: float, tenant: str | None = None) -> Json:
    """Return the overview of every model, in the config's order."""
    parts = await router.ask_every(_own_overview, since, tenant)
    found = {name: model for part in parts for name, model in part["models"].items()}
    return parts[0] | {
        "models": {name: found[name] for name in router.config.models if name in found}
    }


async def find_requests(router: Router, name: str, tenant: str | None = None) -> list[Json]:
    """Explain the requests that have this id, the newest first."""
    return _newest(await router.ask_every(_own_matches, name, tenant), MAX_MATCHES)


async def notable_requests(
    router: Router, query: RequestQuery, tenant: str | None = None
) -> list[Json]:
    """Explain the latest requests that were slow or that failed, the newest first."""
    return _newest(await router.ask_every(_own_notable, query, tenant), query.limit)


async def readiness(router: Router, names: Iterable[str]) -> dict[str, bool]:
    """Return whether a request for each model, adapter or alias would find a replica."""
    served = set(chain.from_iterable(await router.ask_every(_own_served)))

    def can_serve(target: Target) -> bool:
        return (target.model, target.adapter) in served

    return {name: router.catalog.is_ready(name, can_serve) for name in names}


async def metrics_page(router: Router) -> AsyncIterator[bytes]:
    """Yield `/metrics` in pieces. The series of a Router after the first have a `router` label."""
    others = chain.from_iterable(await router.peers.ask_all(_own_metrics))
    async for piece in exposition(_joined(router.metrics.registry.collect(), others)):
        yield piece


async def _own_overview(router: Router, since: float, tenant: str | None) -> Json:
    return describe_history(router.history, router.config, since, tenant)


async def _own_matches(router: Router, name: str, tenant: str | None) -> list[Json]:
    return await router.recent.find(name, tenant)


async def _own_notable(router: Router, query: RequestQuery, tenant: str | None) -> list[Json]:
    return await router.recent.notable(query, tenant)


async def _own_served(router: Router) -> list[tuple[str, str | None]]:
    return [
        (name, adapter)
        for name in router.snapshots.model_names()
        if (model := router.config.models.get(name))
        for adapter in (None, *model.adapters)
        if router.snapshots.can_serve(name, adapter)
    ]


async def _own_metrics(router: Router) -> list[Metric]:
    label = {"router": str(router.seat.index + 1)}
    families = []
    for family in router.metrics.registry.collect():
        families.append(labelled := copy.copy(family))
        labelled.samples = []
        async for samples in in_slices(family.samples):
            labelled.samples += [each._replace(labels=each.labels | label) for each in samples]
    return families


def _newest(parts: list[list[Json]], count: int) -> list[Json]:
    found = chain.from_iterable(parts)
    return sorted(found, key=lambda request: request["arrived"], reverse=True)[:count]


def _joined(own: Iterable[Metric], others: Iterable[Metric]) -> Iterator[Metric]:
    """Yield each family once, with every Router's samples, as Prometheus's format requires."""
    rest: dict[str, Metric] = {}
    for family in others:
        if (known := rest.setdefault(family.name, family)) is not family:
            known.samples += family.samples
    for family in own:
        if other := rest.pop(family.name, None):
            family.samples = chain(family.samples, other.samples)  # type: ignore[assignment]
        yield family
    yield from rest.values()
