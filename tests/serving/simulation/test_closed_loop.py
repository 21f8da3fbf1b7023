"""Sessions in the simulator: each turn follows the last, and the default gate keeps their hits."""

import itertools
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from benchmarks.targets.setups import DEFAULT, NO_GATE
from serving.cli.main import app
from serving.simulation import Request, SimulationError, read_trace, simulate, summarise
from serving.simulation.workload import multiply

HEADER = "arrival_s,input_tokens,output_tokens,session,think_s\n"


def trace(tmp_path, rows, header=HEADER):
    path = tmp_path / "agents.csv"
    path.write_text(header + "\n".join(rows))
    return path


def agents(sessions, turns, blocks=20):
    return [
        Request(
            turn,
            512 * blocks + 16 * turn,
            4,
            prefix_ids=(session, *range(blocks - 1)),
            session=str(session),
            think=0.5,
        )
        for session in range(sessions)
        for turn in range(turns)
    ]


def test_a_turn_arrives_its_pause_after_the_last_one_ends(tmp_path):
    workload = read_trace(trace(tmp_path, ["5,100,50,a,9", "6,100,50,a,2.5", "900,100,50,a,"]))
    first, second, third = simulate(DEFAULT.config(1), workload).results
    assert first.request.arrival == 5
    assert second.request.arrival == first.ended_at + 2.5
    assert third.request.arrival == second.ended_at


def test_sessions_with_no_pauses_keep_their_arrivals(tmp_path):
    path = trace(tmp_path, ["0,100,50,a", "7,100,50,a"], HEADER.replace(",think_s", ""))
    results = simulate(DEFAULT.config(1), read_trace(path)).results
    assert [result.request.arrival for result in results] == [0, 7]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("0,1,1,,3", "needs the column session"),
        ("0,1,1,a,-1", "0 or above"),
        ("0,1,1,a,1e9", "year"),
    ],
)
def test_a_bad_pause_is_an_error_that_names_its_line(tmp_path, row, problem):
    with pytest.raises(SimulationError, match=f"line 2: think_s.*{problem}"):
        read_trace(trace(tmp_path, [row]))


def test_a_session_begins_when_another_ends():
    results = simulate(DEFAULT.config(1), agents(3, 2, blocks=1), sessions=1).results
    assert [result.request.session for result in results] == list("001122")
    assert results[2].request.arrival == results[1].ended_at


def test_a_copy_of_a_session_is_whole_and_has_prompts_of_its_own():
    results = simulate(DEFAULT.config(1), multiply(agents(1, 3), 2)).results
    by_session = sorted(results, key=lambda result: result.request.session)
    assert [result.cached_tokens > 0 for result in by_session] == [False, True, True] * 2


def test_the_command_cuts_pauses_and_shows_turns(tmp_path):
    path = trace(tmp_path, [f"{n},100,1,{name},500" for name, n in itertools.product("ab", (0, 1))])
    command = ["simulate", "configs/simulated.yaml", str(path), "--max-think", "1s", "--sessions"]
    [run] = json.loads(CliRunner().invoke(app, [*command, "1", "--json"]).stdout)[
        "configs"
    ].values()
    assert run["turnsPerSecond"] == pytest.approx(4 / 2.1, rel=0.05)
    assert "2 sessions, 1.9" in CliRunner().invoke(app, [*command, "1"]).stdout
    assert "the workload has 2" in CliRunner().invoke(app, [*command, "3"]).stderr


@pytest.mark.slow
def test_sessions_that_outgrow_the_cache_keep_their_hits():
    workload = [replace(turn, arrival=0, think=0.2) for turn in agents(12, 25)]
    engine = {"block-size": 128, "num-gpu-blocks-override": 400}
    gated, ungated = (
        summarise(s.run(1, workload, engine_args=engine).results) for s in (DEFAULT, NO_GATE)
    )
    assert gated.completed == len(workload)
    assert gated.cached_share > 0.4 and ungated.cached_share < 0.05
