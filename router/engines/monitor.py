"""Watches every engine that the Router knows, and tells the flow core which ones it may use."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from router.config.routing import RoutedModel
from router.driver import CoreDriver
from router.engine_protocol import REPORT_INTERVAL, REPORTS_PATH, EngineReport
from router.engines.client import PROBE_TIMEOUT, EngineClient
from router.engines.connection import HttpError, Session, TooLong
from router.engines.readings import parse_metrics
from router.engines.reports import (
    GARBLED,
    MAX_REPORT_BYTES,
    PluginState,
    PluginStatus,
    PluginTotals,
    parse_report,
)
from router.flow.events import EngineReported, MetricsSeen, ReplicaLost, ReplicasChanged
from router.flow.snapshots import ReplicaSnapshot
from router.table import Backend, Table
from router.timings import Timings

logger = logging.getLogger("sluice")

TRIAL_TIMEOUT = 10.0
FITNESS_INTERVAL = 10.0  # between two looks at the models of an endpoint that has not yet answered
# While an engine's reports stand in for its `/metrics`, only one reading in this many is made.
REPORTED_READINGS = 10
PREFILL_LEASE = 30.0  # after this, vLLM frees an abandoned prefill's KV blocks by itself


class Engines:
    """The Router's engines by endpoint id, each with a client and a monitor."""

    def __init__(self, driver: CoreDriver, timings: Timings) -> None:
        self.plugin_totals = defaultdict[str, PluginTotals](PluginTotals)  # by model
        self._driver = driver
        self._timings = timings
        self._session = Session()
        self._monitors: dict[str, EngineMonitor] = {}
        self._unlisted: set[str] = set()  # no longer in the table, and not yet forgotten
        self._prefill_cleanups: set[asyncio.Task[None]] = set()

    def __getitem__(self, endpoint: str) -> EngineClient:
        return self._monitors[endpoint].engine

    def get(self, endpoint: str) -> EngineClient | None:
        monitor = self._monitors.get(endpoint)
        return monitor.engine if monitor else None

    def __iter__(self) -> Iterator[EngineClient]:
        return (monitor.engine for monitor in self._monitors.values())

    def plugin(self, endpoint: str) -> PluginStatus:
        return self._monitors[endpoint].plugin

    def metrics_page(self, endpoint: str) -> bytes:
        """Return an engine's `/metrics` as last read, which is empty if that failed."""
        return self._monitors[endpoint].metrics_page

    @property
    def busy(self) -> frozenset[str]:
        """The endpoints that have requests on them."""
        return frozenset(endpoint for endpoint, monitor in self._monitors.items() if monitor.busy)

    @property
    def condemned(self) -> dict[str, str]:
        """The endpoints that the fleet should replace, each with the reason."""
        return {
            engine.id: engine.health.ejected_for or ""
            for engine in self
            if engine.health.condemned and (engine.health.lost or self._has_usable_peer(engine))
        }

    def update(self, table: Table) -> None:
        """Start watching a table's new backends, and stop using those that it no longer lists."""
        listed = {backend.endpoint.id: backend for backend in table.backends}
        for backend in listed.values():
            self._track(backend, table)
        self._unlisted = self._monitors.keys() - listed.keys()
        gone = [self[endpoint] for endpoint in self._unlisted]
        for engine in gone:
            engine.backend = dataclasses.replace(engine.backend, draining=True)
        for model in table.config.models:
            self._publish_ready(model)
        for engine in gone:
            # An external engine may well be running still, so its requests are left to finish.
            if not engine.backend.external:
                engine.health.mark_lost("it has stopped", self._driver.clock.now)
                self._driver.handle(ReplicaLost(engine.backend.model, engine.id))
        self.forget_unlisted()

    def forget_unlisted(self) -> None:
        """Drop the unlisted engines that are idle. A busy one's requests will still look it up."""
        for endpoint in self._unlisted - self.busy:
            self._unlisted.remove(endpoint)
            self._monitors.pop(endpoint).stop()
        models = {*self._driver.snapshots.model_names(), *(each.backend.model for each in self)}
        for removed in self.plugin_totals.keys() - models:
            del self.plugin_totals[removed]

    def failed(
        self, engine: EngineClient, fingerprint: int, tenant: str, unreachable: bool, why: str = ""
    ) -> None:
        """Count a failed request against an engine, which may eject it."""
        if unreachable:
            engine.health.reachable = False
        engine.health.complaint = why
        engine.health.failed(fingerprint, tenant)
        self._eject_if_failing(engine)

    def declined(self, engine: EngineClient, why: str, retry_after: float) -> None:
        """Rest an engine that has declined a request which another might take."""
        _complain(engine, why)
        engine.health.rest(retry_after, self._driver.clock.now)
        self._publish_ready(engine.backend.model)

    def transfer_failed(self, prefill: EngineClient, decode_id: str, request: int) -> None:
        """Count a failed KV transfer against the prefill engine, unless its link is the sound one.

        That is so if it has worked since this pair last failed and the decode engine has not, or if
        the decode engine fails with several prefill engines, and this one with no other.
        """
        decode = self.get(decode_id)
        if not decode:
            return
        its_links, decodes_links = prefill.health.broken_links, decode.health.broken_links
        has_worked_since = prefill.id in decodes_links and decode.id not in its_links
        its_links.add(decode.id)
        decodes_links.add(prefill.id)
        sound_prefill = has_worked_since or len(its_links) == 1 < len(decodes_links)
        engine, peer = (decode, prefill) if sound_prefill else (prefill, decode)
        _complain(engine, f"its KV transfer with {peer.backend.endpoint.name} failed")
        engine.health.failed(request, tenant="")
        engine.health.blame()
        self._eject_if_failing(engine, "its KV transfers fail")

    def blame(self, engine: EngineClient) -> None:
        """Note that an engine's failures were its own fault, which may eject it."""
        engine.health.blame()
        self._eject_if_failing(engine)

    def free_prefill(self, decode: EngineClient, params: object) -> None:
        """Free the KV blocks of a prefill that `decode` did not take.

        This goes on in the background, since the request may be over.
        """
        task = asyncio.create_task(self._free_prefill(decode, params))
        self._prefill_cleanups.add(task)
        task.add_done_callback(self._prefill_cleanups.discard)

    async def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.stop()
        for task in self._prefill_cleanups:
            task.cancel()
        await self._session.close()

    def _track(self, backend: Backend, table: Table) -> None:
        """Start a monitor for a backend, or bring the one that it has up to date."""
        model = table.config.models.get(backend.model)
        if monitor := self._monitors.get(backend.endpoint.id):
            monitor.engine.backend = backend
            monitor.model = model or monitor.model
        elif model:
            engine = EngineClient(backend, self._session, self._timings)
            publish = functools.partial(self._publish_ready, backend.model)
            plugin = PluginStatus(self.plugin_totals[backend.model])
            monitor = EngineMonitor(engine, plugin, model, self._driver, publish, self._timings)
            self._monitors[engine.id] = monitor

    def _eject_if_failing(self, engine: EngineClient, why: str = "it fails its requests") -> None:
        health = engine.health
        if health.failing and not health.ejected_for and self._has_usable_peer(engine):
            health.eject(why, self._driver.clock.now)
        self._publish_ready(engine.backend.model)

    def _publish_ready(self, model: str) -> None:
        """Tell the flow core which of a model's replicas may take new requests."""
        if model not in self._driver.snapshots.model_names():
            return
        engines = self._not_draining(model)
        covered = {engine.backend.endpoint.stage for engine in engines if engine.health.usable}
        # Errors alone never take out a stage's last engine: an error beats no engine at all.
        ready = [
            engine.backend.endpoint
            for engine in engines
            if engine.health.reachable and not engine.health.lost
            if engine.health.usable or engine.backend.endpoint.stage not in covered
        ]
        self._driver.handle(ReplicasChanged(model, ready))

    def _not_draining(self, model: str) -> list[EngineClient]:
        return [e for e in self if e.backend.model == model and not e.backend.draining]

    def _has_usable_peer(self, engine: EngineClient) -> bool:
        """Return whether another engine of the same model and stage could take this one's work."""
        stage = engine.backend.endpoint.stage
        return any(
            peer is not engine and peer.health.usable and peer.backend.endpoint.stage == stage
            for peer in self._not_draining(engine.backend.model)
        )

    async def _free_prefill(self, decode: EngineClient, params: object) -> None:
        """Ask the group's decode engines in turn, since only they can have a prefill freed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PREFILL_LEASE):
                while True:
                    for engine in self._decoders_beside(decode):
                        if await engine.free_prefill(params):
                            return
                    await asyncio.sleep(self._timings.free_prefill_interval)

    def _decoders_beside(self, decode: EngineClient) -> list[EngineClient]:
        """Return its group's reachable decode engines. Its peers go first: it may have failed."""
        role = _role(decode.backend)
        able = [e for e in self if _role(e.backend) == role and e.health.reachable]
        return sorted(able, key=lambda engine: (engine.health.lost, engine is decode))


class EngineMonitor:
    """Reads one engine's metrics and reports, notices a hang, and retries it while it is out."""

    def __init__(
        self,
        engine: EngineClient,
        plugin: PluginStatus,
        model: RoutedModel,
        driver: CoreDriver,
        on_health_change: Callable[[], None],
        timings: Timings,
    ) -> None:
        self.engine = engine
        self.plugin = plugin
        self.model = model
        self.metrics_page = b""
        self._model_name = engine.backend.model
        self._driver = driver
        self._clock = driver.clock
        self._on_health_change = on_health_change
        self._timings = timings
        self._read_at = -math.inf
        self._unfit_for: str | None = None
        self._activity: object = None  # figures that change whenever the engine gets work done
        self._reported_updates = 0  # those of its load that came from reports, and prove nothing
        self._reported_at = -math.inf
        self._updates_seen = 0  # of those that do prove something
        self._readings_skipped = 0
        self._stalled_for = 0.0  # seconds for which it has been busy and they have not changed
        # Side by side, because an engine that is out may still hang with requests on it.
        steps = [self._recover, self._observe]
        steps.append(self._check_fitness if engine.backend.external else self._follow_reports)
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in steps]

    @property
    def busy(self) -> bool:
        load = self._load()
        return load is not None and load.busy

    def stop(self) -> None:
        while self._tasks:  # let go of each, since its traceback would hold us in a cycle
            self._tasks.pop().cancel()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                logger.exception("Could not check on %s", self.engine.backend.endpoint.name)
                await asyncio.sleep(self._timings.idle_metrics_interval)

    async def _recover(self) -> None:
        """Bring a rested, unreachable or ejected engine back into service, if it now works."""
        health = self.engine.health
        if health.resting_until is not None and self._clock.now >= health.resting_until:
            health.resting_until = None
            self._on_health_change()
        if not health.reachable and await self.engine.is_up():
            health.reachable = True
            self._on_health_change()
        if health.reachable and health.ejected_for and self._clock.now >= health.trial_at:
            await self._try_to_reinstate()
        await asyncio.sleep(self._timings.recovery_interval)

    async def _check_fitness(self) -> None:
        """Tell the operator of a wrong key, address or model name, before any request meets it.

        The endpoint stays in service, since some servers list other models than they answer for.
        """
        health = self.engine.health
        if not health.reachable:
            await asyncio.sleep(self._timings.recovery_interval)
            return
        why = None if health.has_answered else await self.engine.why_unfit()
        if why and not health.has_answered:
            _complain(self.engine, why)
        elif health.complaint == self._unfit_for:
            health.complaint = None
        self._unfit_for = why
        await asyncio.sleep(FITNESS_INTERVAL)

    async def _try_to_reinstate(self) -> None:
        health = self.engine.health
        status = await self._trial(min(TRIAL_TIMEOUT, self.model.stall_timeout / 2))
        if status and status < 500:
            health.reinstate()
        else:
            health.eject(health.ejected_for or "", self._clock.now)
        self._on_health_change()

    async def _observe(self) -> None:
        """Read the engine's metrics when they are due, and check it if its work has stalled."""
        began = self._clock.now
        gate = self.model.flow_control.saturation_controller.policy
        await asyncio.sleep(min(gate.metrics_interval, self._timings.max_metrics_interval))
        idle_read_at = self._read_at + self._timings.idle_metrics_interval
        due = self.engine.health.reachable and self._clock.now >= idle_read_at
        if not (self.busy or due):
            return
        if self._skips_reading(gate.metrics_interval, began) or await self._read_metrics():
            self._stalled_for = 0.0
        elif self.busy:
            self._stalled_for += self._clock.now - began
        # The trial request gets the other half of the timeout.
        if self._stalled_for > self.model.stall_timeout / 2:
            await self._check_for_hang()

    def _skips_reading(self, interval: float, since: float) -> bool:
        """Return whether reports have told all that a reading would, and the engine is at work."""
        reported = self._reported_at > since and interval >= REPORT_INTERVAL
        skips = reported and self._readings_skipped + 1 < REPORTED_READINGS and self._has_served()
        self._readings_skipped = self._readings_skipped + 1 if skips else 0
        return skips

    def _has_served(self) -> bool:
        """Return whether any client has had a token from the engine since this was last asked."""
        before = self._updates_seen
        self._updates_seen = self._updates() - self._reported_updates
        return self._updates_seen != before

    async def _read_metrics(self) -> bool:
        """Give the core a new reading, and return whether any work was done since the last."""
        self._read_at = self._clock.now
        text = await self.engine.metrics()
        if text is None:
            self.engine.health.reachable = False
            self._on_health_change()
        self.metrics_page = text or b""
        reading, counters = parse_metrics(self.metrics_page, self._read_at)
        self._driver.handle(MetricsSeen(self._model_name, self.engine.id, reading))
        before, self._activity = self._activity, counters
        return self._has_served() or counters != before

    async def _follow_reports(self) -> None:
        """Pass on the scheduler plugin's reports while they come, and then wait to ask again."""
        if not self.engine.health.reachable:
            await asyncio.sleep(self._timings.recovery_interval)
        elif await self._read_reports() == 404:
            self._take_report(None)
            await asyncio.sleep(self._timings.no_plugin_retry_interval)
        else:
            if not self.plugin.fault:  # a fault stands until the engine says otherwise
                self._take_report(None)
            await asyncio.sleep(self._timings.reports_retry_interval)

    async def _read_reports(self) -> int | None:
        """Read one stream of reports to its end. Return its status, or None if it broke off."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                response = await self.engine.get(REPORTS_PATH)
            with response:
                if response.status == 200:
                    async for line in response.lines(MAX_REPORT_BYTES):
                        self._take_report(parse_report(line))
                return response.status
        except TooLong:
            self._take_report(GARBLED)
        except (HttpError, TimeoutError):
            pass  # the other checks judge whether the engine is up
        return None

    def _take_report(self, report: EngineReport | None) -> None:
        """Give the core a sound report, or tell it that those have stopped."""
        before = self.plugin.state
        self.plugin.note(report)
        if self.plugin.state is PluginState.ON:
            self._reported_at = self._clock.now
            updates = self._updates()
            self._driver.handle(EngineReported(self._model_name, self.engine.id, report))
            self._reported_updates += self._updates() - updates
        elif before is PluginState.ON:
            self._driver.handle(EngineReported(self._model_name, self.engine.id, None))

    async def _check_for_hang(self) -> None:
        """Ask a stalled engine for a token, and take it for hung if nothing comes.

        The stall alone proves nothing, since an unstreamed answer is silent too.
        """
        answered = await self._trial(self.model.stall_timeout / 2)
        if not answered and not await self._read_metrics():
            self.engine.health.mark_lost("it hangs", self._clock.now)
            self._on_health_change()
            self._driver.handle(ReplicaLost(self._model_name, self.engine.id))
        self._stalled_for = 0.0

    async def _trial(self, timeout: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.engine.trial(), timeout)
        return None

    def _updates(self) -> int:
        load = self._load()
        return load.updates if load else 0

    def _load(self) -> ReplicaSnapshot | None:
        return self._driver.snapshots.replica(self._model_name, self.engine.id)


def _complain(engine: EngineClient, why: str) -> None:
    """Show what is wrong with an engine in the status, and in the log unless it is there."""
    if why != engine.health.complaint and engine.health.resting_until is None:
        logger.warning("%s cannot serve: %s.", engine.backend.endpoint.name, why)
    engine.health.complaint = why


def _role(backend: Backend) -> tuple[str, str, str]:
    """Return what interchangeable engines have in common: their model, group and stage."""
    return backend.model, backend.endpoint.group, backend.endpoint.stage
