"""A usage ledger replayed as a trace."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from router.usage.dates import DateRange
from serving.cli.main import app
from serving.simulation import Request, simulate
from serving.simulation.replay import LedgerExcerpt
from serving.simulation.traces import read_trace
from serving.simulation.workload import SimulationError
from tests.router.usage.ledgers import DAY, row, saved
from tests.serving.simulation.configs import args, config

MARCH_1 = 1_709_251_200
UNBILLED = {"input_tokens": 0, "output_tokens": 0, "prompt_tokens": 99}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "usage.db"


def test_requests_come_back_in_order_of_arrival_as_they_were_sent(path):
    asked = {"objective": "batch", "max_tokens": 64, "streamed": True, "resumable": True}
    rows = [
        row("quick", ended=MARCH_1 + 3, duration=0.5, in_cluster=True, ttft_target=0.2),
        row("slow", ended=MARCH_1 + 9, duration=8, prompt_tokens=12, **asked),
    ]
    unstreamed = {"streamed": False, "resumable": False, "in_cluster": True}
    assert read_trace(saved(path, rows)) == [
        Request(0, 10, 3, "slow", tokens_per_id=128, **asked),
        Request(1.5, 10, 3, "quick", ttft=0.2, tokens_per_id=128, **unstreamed),
    ]


def test_a_pool_replays_every_model(path):
    rows = [row("t", model="a", ended=MARCH_1 + 3), row("t", model="b", ended=MARCH_1 + 4)]
    requests = read_trace(saved(path, rows), LedgerExcerpt(every_model=True))
    assert [request.model for request in requests] == ["a", "b"]


def test_demand_that_was_not_met_is_replayed_with_a_likely_length(path):
    rows = [
        row("a", output_tokens=40),
        row("a", outcome="rejected-saturated", **UNBILLED),
        row("a", outcome="rejected-ttl-expired", max_tokens=7, **UNBILLED),
        row("a", outcome="cancelled", **UNBILLED),
        row("a", outcome="cancelled", output_tokens=5),
        row("a", outcome="engine-error", output_tokens=2),
        row("new", outcome="rejected-no-endpoints", **UNBILLED),
        row("a", outcome="invalid", **UNBILLED),
    ]
    notes = []
    requests = read_trace(saved(path, rows), LedgerExcerpt(note=notes.append))
    lengths = [(10, 40), (99, 40), (99, 7), (99, 40), (10, 5), (10, 40), (99, 40)]
    assert [request.lengths for request in requests] == lengths
    assert "7 requests to chat, 5 of them unanswered" in notes[0] and "; 1 invalid" in notes[0]


def test_several_sequences_keep_their_tokens_without_one_long_prompt(path):
    requests = read_trace(saved(path, [row(sequences=4, input_tokens=400, output_tokens=80)]))
    assert [(each.lengths, each.sequences) for each in requests] == [((400, 80), 4)]


def test_cached_tokens_are_cached_again_within_their_tenant(path):
    rows = [
        row(tenant, ended=MARCH_1 + 10 * n, input_tokens=2000, cached_tokens=1024)
        for n, tenant in enumerate("aab")
    ]
    run = simulate(config(), read_trace(saved(path, rows)))
    assert [result.cached_tokens for result in run.results] == [0, 1024, 0]


def test_a_period_and_a_model_are_chosen(path):
    rows = [
        row("early", ended=MARCH_1 + 1, duration=2),
        row("first", ended=MARCH_1),
        row("other", ended=MARCH_1 + 5, model="big"),
        row("last", ended=MARCH_1 + DAY + 1, duration=2),
        row("late", ended=MARCH_1 + DAY),
    ]
    day = DateRange.parse("2024-03-01", None, None)
    requests = read_trace(saved(path, rows), LedgerExcerpt(day, "chat"))
    assert [(each.tenant, each.arrival) for each in requests] == [("first", 0), ("last", DAY - 1)]
    with pytest.raises(SimulationError, match="choose with --model: chat, big"):
        read_trace(path)
    with pytest.raises(SimulationError, match="did you mean 'chat'"):
        read_trace(path, LedgerExcerpt(model="chatt"))


def test_rows_that_have_been_rolled_up_are_reported(path):
    saved(path, [row(ended=MARCH_1 + n * DAY / 2) for n in range(6)], maxRows=3)

    def note(day):
        notes = []
        read_trace(path, LedgerExcerpt(DateRange.parse(day, None, None), note=notes.append))
        return notes[0]

    assert "rolled up" in note("2024-03-02") and "rolled up" not in note("2024-03-03")
    with pytest.raises(SimulationError, match="no requests to replay; rows up to 2024-03-02"):
        note("2024-03-01")
    with pytest.raises(SimulationError, match=r"no requests to replay$"):
        note("2024-02-01")


def test_a_damaged_ledger_is_a_plain_error(path):
    path.write_bytes(saved(path, [row()]).read_bytes()[:5000])
    with pytest.raises(SimulationError, match=r"cannot read the ledger.*malformed"):
        read_trace(path)


def test_the_command_replays_yesterday_for_the_configs_model(path):
    served = {"import_path": "serving.app:build", "args": args()}
    (file := path.with_name("app.yaml")).write_text(yaml.safe_dump({"applications": [served]}))
    saved(path, [row("old", 2 * DAY), row("a", DAY), row("b", DAY, model="big"), row("new")])

    def run(*argv):
        return CliRunner().invoke(app, ["simulate", str(file), *argv], catch_exceptions=False)

    done = run(str(path), "--on", "yesterday", "--json")
    assert list(json.loads(done.stdout)["configs"]["app"]["tenants"]) == ["a"]
    assert "1 requests to chat" in done.stderr
    assert "need a usage ledger" in run("--on", "yesterday").stderr
    assert "is not a date" in run(str(path), "--since", "soon").stderr


def test_a_row_that_was_damaged_is_an_error(path):
    with pytest.raises(SimulationError, match="is damaged"):
        read_trace(saved(path, [row(max_tokens="many")]))
