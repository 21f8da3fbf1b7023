"""Why a request was slow: its phases, the usual and the cause, on a flow core in virtual time."""

import json

import pytest

from router.engine_protocol import EngineProgress
from router.flow.events import Outcome
from router.request.record import EarlyRejection, Rejection, RequestRecord
from router.telemetry.explain import RecentRequests, RequestQuery
from tests.router.flow.harness import MODEL, Rig

TOKENS = 101  # of each answer, so 100 steps of decoding


class RememberingRig(Rig):
    """The flow core's rig, with the records that a gateway would keep. An id is its number."""

    def __init__(self, slots=100, **settings):
        super().__init__(explains=True, slots=slots, **settings)
        self.now = 1000.0
        self.records = {}
        self.recent = RecentRequests(self.snapshots, self.records.values, clock=self)

    def open(self, tenant, key=None, streamed=True, priority=0):
        request = self.send(tenant, streamed=streamed, priority=priority, resumable=True)
        self.records[request] = RequestRecord(
            request,
            str(request),
            MODEL,
            tenant,
            None,
            priority,
            streamed,
            key=key,
            arrived=self.now,
        )
        return request

    def first_token(self, request):
        self.progress(request, 100, 1)
        record = self.records[request]
        record.ttft = record.ttft or self.now - record.arrived

    def close(self, request, outcome=Outcome.COMPLETED, tokens=TOKENS):
        self.finish(request)
        spans = self.core.take_wait_spans(request)
        record = self.records.pop(request)
        record.outcome, record.input_tokens, record.output_tokens = outcome, 100, tokens
        record.wait = sum(sum(span.waited.values()) for span in spans)
        record.duration = self.now - record.arrived
        record.ttft = record.ttft or record.duration
        self.recent.record(record, spans)

    def answer(self, tenant, prefill=0.1, decode=2.0, tokens=TOKENS, **fields):
        request = self.open(tenant, **fields)
        self.wait(prefill)
        if self.records[request].streamed:
            self.first_token(request)
        self.wait(decode)
        self.close(request, tokens=tokens)
        return request

    async def explain(self, request, tenant=None):
        (found,) = await self.recent.find(str(request), tenant)
        assert sum(found["phases"].values()) == pytest.approx(found["duration"], abs=1e-4)
        return found

    async def listed(self, viewer=None, **query):
        found = await self.recent.notable(RequestQuery(**query), viewer)
        return [each["requestId"] for each in found]


def verdict(found):
    return found["slow"] and (found["slow"]["phase"], found["slow"]["cause"])


def beside_a_flood(flooder="ads", key=None, **fields):
    """Return a rig, an answer that took 2.1 s alone, and one that took 15.8 s beside a flood."""
    rig = RememberingRig()
    alone = rig.answer("search", **fields)
    flood = [rig.open(flooder, key) for _ in range(40)]
    rig.wait(0.5)
    for request in flood:
        rig.first_token(request)
    crowded = rig.answer("search", 0.3, 15.5, **fields)
    for request in flood[:30]:  # so that most of the answers that are known are slow ones
        rig.close(request)
    return rig, alone, crowded


async def test_an_answer_that_was_sent_at_once_was_slowed_by_another_tenants_flood():
    rig, alone, crowded = beside_a_flood()
    assert verdict(await rig.explain(alone)) is None
    found = await rig.explain(crowded)
    assert found["phases"] == {"queue": 0, "prefill": 0.3, "decode": 15.5, "pauses": 0}
    assert found["usual"]["decode"] == 2
    assert verdict(found) == ("decode", "other-load")
    assert found["beside"]["most"] == [{"tenant": "ads", "key": None, "running": 40}]


async def test_a_team_learns_the_cause_but_not_whose_flood_it_was():
    rig, _, crowded = beside_a_flood(key="crawler")
    found = await rig.explain(crowded, "search")
    assert verdict(found) == ("decode", "other-load")
    assert found["beside"]["most"] == [{"tenant": None, "key": None, "running": 40}]
    listed = await rig.recent.notable(RequestQuery(), "search")
    assert listed == [found] and "ads" not in json.dumps(listed)
    assert not await rig.recent.find(str(crowded), "ads")
    assert not await rig.listed("ads", tenant="search")


async def test_a_colleagues_flood_is_named_by_its_key():
    rig, _, crowded = beside_a_flood("search", "crawler")
    rig.records.clear()
    found = await rig.explain(crowded, "search")
    assert verdict(found) == ("decode", "own-load")
    assert found["beside"]["most"] == [{"tenant": "search", "key": "crawler", "running": 30}]


async def test_with_no_sight_of_the_first_token_prefill_and_decode_are_one_phase():
    rig, _, crowded = beside_a_flood(streamed=False)
    found = await rig.explain(crowded)
    assert (found["phases"]["engine"], found["usual"]["engine"]) == (15.8, 2.1)
    assert verdict(found) == ("engine", "other-load")


async def test_a_stream_is_compared_with_unstreamed_answers_if_it_must_be():
    rig = RememberingRig()
    rig.answer("a", streamed=False)
    assert verdict(await rig.explain(rig.answer("a", decode=9))) == ("engine", "slow-engine")


async def test_a_long_answer_at_the_usual_pace_is_not_slow_and_a_first_one_has_no_usual():
    rig = RememberingRig()
    assert (await rig.explain(rig.answer("a")))["usual"]["decode"] is None
    found = await rig.explain(rig.answer("a", decode=20, tokens=1001))
    assert (verdict(found), found["usual"]["decode"]) == (None, 20)


async def test_the_engines_reports_split_an_unstreamed_answer_and_show_its_pauses():
    rig = RememberingRig()
    request = rig.open("a", streamed=False)
    for seconds, written, preemptions in (
        (0.5, 1, 0),
        (1, 50, 1),
        (2, 50, 1),
        (3, 50, 1),
        (1, 90, 1),
    ):
        rig.wait(seconds)
        rig.report("a", EngineProgress(request, 100, written, True, preemptions, False))
    rig.close(request)
    found = await rig.explain(request)
    assert found["phases"] == {"queue": 0, "prefill": 0.5, "decode": 2, "pauses": 5}
    assert verdict(found) == ("pauses", "engine-preemption")


async def test_a_pause_costs_its_wait_and_the_second_prefill():
    rig = RememberingRig(slots=1)
    low = rig.open("a", priority=-1)
    rig.wait(0.25)
    rig.first_token(low)
    rig.wait(1)
    high = rig.open("b")
    assert rig.pause() == [low]
    rig.wait(4)
    rig.close(high)
    rig.wait(0.5)
    rig.first_token(low)
    rig.wait(1)
    rig.close(low)
    found = await rig.explain(low)
    assert found["phases"] == {"queue": 0, "prefill": 0.25, "decode": 2, "pauses": 4.5}
    assert verdict(found) == ("pauses", "pause")
    assert [each["tenant"] for each in found["beside"]["most"]] == ["b"]


async def test_an_attempt_that_gave_nothing_is_all_pause():
    rig = RememberingRig(replicas="ab")
    request = rig.open("a")
    rig.wait(3)
    rig.requeue(request)
    rig.wait(0.25)
    rig.first_token(request)
    rig.close(request)
    found = await rig.explain(request)
    assert (found["pausedBy"], found["phases"]["prefill"]) == ({"failure": 3}, 0.25)


async def test_a_long_wait_names_its_cause_and_who_held_the_replicas():
    rig = RememberingRig(slots=1)
    ahead, mine = rig.open("ads"), rig.open("search")
    rig.wait(5)
    rig.close(ahead)
    rig.close(mine)
    found = await rig.explain(mine)
    assert verdict(found) == ("queue", "full-replicas:slots")
    assert found["beside"]["most"] == [{"tenant": "ads", "key": None, "running": 1}]


async def test_the_list_has_the_slow_and_the_failed_the_newest_first():
    rig = RememberingRig()
    rig.answer("a")
    slow = str(rig.answer("a", decode=9, key="ci"))
    rig.close(failed := rig.open("b"), Outcome.ENGINE_ERROR)
    rig.close(rig.open("b"), Outcome.CANCELLED)
    rig.recent.record_early_rejection(EarlyRejection("early", "a", Rejection(400, "bad", "")))
    assert await rig.listed() == ["early", str(failed), slow]
    assert await rig.listed(limit=1) == ["early"]
    assert await rig.listed(only="slow") == await rig.listed(key="ci") == [slow]
    assert await rig.listed(only="failed", model=MODEL) == await rig.listed("b") == [str(failed)]
    assert await rig.listed(tenant="a") == ["early", slow]


async def test_a_batchs_lines_are_seen_beside_others_but_are_not_listed_as_slow():
    rig = RememberingRig()
    rig.answer("a")
    line = rig.open("nightly")
    rig.records[line].batch = "batch_1"
    rig.wait(0.1)
    rig.first_token(line)
    crowded = rig.answer("a", decode=9)
    rig.close(line)
    assert (await rig.explain(line))["slow"]
    assert (await rig.explain(crowded))["beside"]["most"][0]["tenant"] == "nightly"
    assert await rig.listed() == [str(crowded)]
