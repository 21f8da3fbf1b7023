"""Our plain counting, against `prometheus_client`'s own."""

import prometheus_client

from router.flow.core import FlowCore
from router.request.record import RequestRecord
from router.telemetry.metrics import DURATION_BUCKETS, Metrics


def test_a_histogram_has_the_samples_that_the_library_would_give():
    name = "sluice_queue_wait_seconds"
    flow = {"model": "chat", "tenant": "a", "priority": "0"}
    metrics = Metrics(FlowCore().snapshots, open_records=list)
    theirs = prometheus_client.Histogram(name, "", flow, registry=None, buckets=DURATION_BUCKETS)
    for wait in (0, 0.005, 0.0051, 1, 7, 301):
        metrics.record(RequestRecord(1, "id", "chat", "a", None, 0, True, wait=wait), ())
        theirs.labels(**flow).observe(wait)
    (ours,) = (family for family in metrics.collect() if family.name == name)
    assert [*ours.samples] == [s for s in theirs.collect()[0].samples if "created" not in s.name]
