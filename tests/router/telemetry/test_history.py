import random
from collections import Counter

import pytest

from router.flow.events import (
    Configured,
    Outcome,
)
from router.request.record import RequestRecord
from router.telemetry import history
from router.telemetry.history import History, bucket_of, percentile
from router.telemetry.overview import overview
from router.timings import DEFAULT_TIMINGS
from tests.router import rig as routers
from tests.router.flow.harness import Rig


class Watched(Rig):
    def __init__(self, weights=None, **settings):
        super().__init__(weights=weights, **settings)
        self.config = routers.config()
        self.config.weights.update(weights or {})
        self.history = History(self.core.snapshots, clock=self)
        self.history.listed = self.config.weights

    def end(self, tenant, request=-1, outcome=Outcome.COMPLETED, **fields):
        self.finish(request)
        self.history.record(
            RequestRecord(request, "", "chat", tenant, None, 0, True, outcome, **fields)
        )

    def look(self):
        self.wait(2)
        self.history.sample(self.now)
        return overview(self.history, self.config, 0)["models"]["chat"]


def tenants(model):
    return {tenant["name"]: tenant for band in model["bands"] for tenant in band["tenants"]}


def test_it_says_who_waits_why_and_for_how_long():
    rig = Watched()
    assert rig.look()["headline"] == "Nobody is waiting."
    rig.send_many(4, "flood")
    rig.wait(1)
    rig.send("light")
    rig.end("flood", outcome=Outcome.FLOW_LIMIT)
    rig.end("flood", outcome=Outcome.CANCELLED)
    model = rig.look()

    assert model["headline"] == "4 requests waiting: every slot is taken."
    assert model["detail"] == "Who waits: flood (3), light (1)."
    shown = {n: (t["queued"], t["inFlight"], t["longestWait"]) for n, t in tenants(model).items()}
    assert shown == {"flood": (3, 1, 3), "light": (1, 0, 2)}
    assert [(r["reason"], r["count"]) for r in model["refusals"]] == [("rejected-flow-limit", 1)]


def test_under_a_ceiling_it_names_what_is_scarce():
    rig = Watched(slots=2, priorityBands=[{"priority": 0, "ceiling": 0.5}])
    rig.send_many(2)
    said = "1 request waiting: Slots at 50%, and the rest is kept for a higher band."
    assert rig.look()["headline"] == said


def test_a_stream_counts_while_it_runs_and_no_token_twice():
    rig = Watched()
    stream = rig.send("a", input_tokens=100)
    rig.look()
    for written in (20, 50):
        rig.progress(stream, 100, written)
        rig.look()
    rig.end("a", stream, ttft=0.1, input_tokens=100, output_tokens=60)
    assert [dict(point["tokens"])["a"] * 2 for point in rig.look()["history"]] == [0, 120, 30, 10]


def test_shares_are_priced_as_the_fairness_policy_prices_them():
    rig = Watched(weights={"reader": 3, "idle": 50})
    rig.end("reader", ttft=0.1, input_tokens=200)
    rig.end("writer", ttft=0.1, output_tokens=100)
    shown = {name: (each["share"], each["due"]) for name, each in tenants(rig.look()).items()}
    assert shown == {"reader": (0.5, 0.75), "writer": (0.5, 0.25)}


def test_any_number_of_names_stays_bounded_adds_up_and_hides_no_listed_tenant():
    rig = Watched(weights={"listed": 1})
    for step in range(DEFAULT_TIMINGS.history_recent):
        for name in range(2 * history.FLOWS_COUNTED):
            for _ in range(2):
                rig.end(f"{step}-{name}", outcome=Outcome.SATURATED)
        rig.end("listed", outcome=Outcome.SATURATED)
        assert len(rig.history.models["chat"].open) <= history.FLOWS_COUNTED + 2
        model = rig.look()

    assert len(tenants(model)) == history.FLOWS_SHOWN + 1  # with all the others
    assert tenants(model)["listed"]["refused"] == DEFAULT_TIMINGS.history_recent
    assert model["refused"] == DEFAULT_TIMINGS.history_recent * (4 * history.FLOWS_COUNTED + 1)


def test_the_past_is_let_go():
    rig = Watched()
    rig.end("once", ttft=1)
    for _ in range(DEFAULT_TIMINGS.history_points + 1):
        model = rig.look()
    assert (model["bands"], len(model["history"])) == ([], DEFAULT_TIMINGS.history_points)
    rig.event(Configured({}, {}))
    rig.history.sample(rig.now + 2)
    assert not rig.history.models


def test_percentiles_are_near_the_exact_ones():
    rng = random.Random(0)
    assert percentile({}, 0.5) is None
    values = sorted(rng.lognormvariate(0, 2) for _ in range(1000))
    buckets = Counter(map(bucket_of, values))
    for share, exact in ((0.5, values[499]), (0.95, values[949])):
        assert percentile(buckets, share) == pytest.approx(exact, rel=0.023)
