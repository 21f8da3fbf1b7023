"""A flow core in virtual time, with a `History` that samples it only when a test says so."""

from router.engines.reports import PluginTotals
from router.flow.events import Outcome
from router.request.record import RequestRecord
from router.telemetry.history import History
from router.telemetry.overview import overview
from tests.router.flow.harness import MODEL, Rig
from tests.router.rig import config

STEP = 2  # seconds between two samples


class SampledRig(Rig):
    """The flow core's rig, with a history of its one model."""

    def __init__(self, weights=None, **settings):
        super().__init__(weights=weights, **settings)
        self.config = config()
        self.config.tenant_weights.update(weights or {})
        self.plugin_totals = PluginTotals()
        self.history = History(self.core.snapshots, {MODEL: self.plugin_totals}, clock=self)
        self.history.listed_tenants = self.config.tenant_weights

    def end(self, tenant, request=-1, outcome=Outcome.COMPLETED, **fields):
        """Record that a request has ended. By default it is one that the core has never seen."""
        self.finish(request)
        self.history.record(
            RequestRecord(request, "", MODEL, tenant, None, 0, True, outcome, **fields)
        )

    def next_overview(self):
        """Let one step pass, take a sample, and return the model's overview."""
        self.wait(STEP)
        self.history.sample(self.now)
        return overview(self.history, self.config, 0)["models"][MODEL]


def tenants(model):
    """Return the tenants in a model's overview, by name."""
    return {tenant["name"]: tenant for band in model["bands"] for tenant in band["tenants"]}
