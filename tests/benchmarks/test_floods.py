"""The floods are too slow to run here, so this checks how they are drawn, judged and shown."""

from statistics import fmean

import pytest

from benchmarks.targets import floods, plots
from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure
from benchmarks.targets.floods import FLOODS, LIGHT_STOPS_EARLY, VARIATION, Trial
from benchmarks.targets.setups import ALL, DEFAULT, EPP, FCFS, NO_GATE
from serving.simulation import Request, SimulationError


def test_a_seed_draws_the_sizes_within_the_stated_factor(tmp_path):
    trials = [Trial.draw(Bench(tmp_path, seed=seed), "small-cache") for seed in (0, 0, 1, 2, 3)]
    assert trials[0] == trials[1]
    assert trials[1].light != trials[2].light
    scales = [fmean(each.input_tokens for each in trial.heavy) / 2000 for trial in trials]
    assert all(0.98 / VARIATION < scale < 1.02 * VARIATION for scale in scales)
    assert max(scales) > 1.1 * min(scales)
    assert trials[0].light[-1].arrival < FLOODS["small-cache"].duration - LIGHT_STOPS_EARLY


def test_a_light_request_that_is_refused_counts_as_waiting_to_the_end():
    trial = Trial("chat", [], [Request(1, 1_000_000, 1, "light")])
    ttft, whole, _ = trial.measure_light(DEFAULT)
    assert ttft == whole == FLOODS["chat"].duration - 1


def test_a_flood_that_does_not_overload_the_pool_is_refused():
    with pytest.raises(SimulationError, match="overloaded"):
        Trial("chat", [Request(30, 10, 10)], []).measure_waste(NO_GATE)


def test_the_default_and_what_a_figure_needs_run_whatever_is_chosen(tmp_path):
    assert Bench(tmp_path, [EPP]).chosen(ALL, FCFS) == [DEFAULT, EPP, FCFS]


@pytest.mark.slow
def test_the_floods_are_drawn(tmp_path):
    values = {setup.name: 0.5 + number for number, setup in enumerate(ALL)}
    units = {floods.TTFT: "s", floods.WHOLE_ANSWER: "x", floods.THROUGHPUT: "%"}
    figures = [
        Figure(f"Flood, {name}", measure, unit, values, at_most=1)
        for name in FLOODS
        for measure, unit in units.items()
    ]
    plots.draw(figures, tmp_path)
    assert (tmp_path / "targets-floods.png").stat().st_size > 1000
