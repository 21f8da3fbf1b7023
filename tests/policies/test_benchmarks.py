"""The target benchmarks are too slow to run here, so this checks the parts that they rest on."""

from benchmarks.targets import __main__ as command
from benchmarks.targets import epp, plots
from benchmarks.targets.core_cost import Load
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import ALL, DEFAULT
from policies import Reading
from policies.contracts import check_picker, check_saturation
from serving.simulation import evenly, simulate, summarise
from tests.router.flow.harness import Rig, ref


def test_the_epp_baseline_keeps_the_contracts_and_overshoots_between_readings():
    check_saturation(epp.UtilizationDetector())
    check_picker(epp.MaxScore())
    rig = Rig(saturationController=ref("benchmarks.targets.epp:UtilizationDetector"))
    rig.send_many(100)
    rig.wait(0.0495)
    rig.read("a", Reading(rig.now, 49, 0.1))
    rig.wait(1)
    assert len(rig.running) == 50


def test_every_setup_serves_a_small_workload():
    for setup in ALL:
        run = simulate(setup.config(2), evenly(50, 1, [(200, 10)]))
        assert summarise(run.results).completed == 50, setup.name


def test_the_core_is_timed_with_its_backlog_whole():
    load = Load(DEFAULT, tenants=10, queued=100, seed=0)
    load.microseconds()
    assert len([each for each in load.snapshots.requests("chat") if not each.running]) == 100


def test_a_missed_target_is_marked_drawn_and_fails_the_command(monkeypatch, tmp_path, capsys):
    values = {setup.name: 0.5 + number for number, setup in enumerate(ALL)}
    figure = Figure("Burst", "p99", "s", values, at_most=0.25)
    monkeypatch.setitem(command.ROWS, "burst", lambda bench: [figure])
    assert command.main([str(tmp_path), "--only", "burst"]) == 1
    assert "| ≤ 0.25 s | **0.50 s** (missed) | 1.50 s |" in capsys.readouterr().out
    plots.draw([figure], tmp_path)
    assert (tmp_path / "targets-others.png").stat().st_size > 1000
