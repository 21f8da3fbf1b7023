"""The scripts that set up a worker on AWS and end it, with a stand-in for every program."""

from pathlib import Path

import pytest
import yaml

from tests.deploy.scripts import SCRIPTS, run_script

LAUNCHER = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())
# The clock is virtual. The head answers during the minutes that match $ANSWERS.
WATCHED = """
now=0
sleep() { now=$((now + $1)); if ((now > 3 * 3600)); then echo "still on"; exit; fi; }
timeout() { [[ $* == *' the-head' && $((now / 60)) =~ ^($ANSWERS)$ ]]; }
systemctl() { echo "$* at minute $((now / 60))"; }
"""
SUDO = """
sudo() { echo "ran: $*" >&2; if [[ $1 == tee ]]; then mapfile; printf %s "${MAPFILE[@]}" >&2; fi; }
"""
INSTALLER = """
timeout() { :; }; sudo() { :; }; python3() { :; }; grep() { return 1; }
cat() { mapfile; printf %s "${MAPFILE[@]}"; }
for program in pip uv; do eval "$HOME/sluice-venv/bin/$program() { echo ran: $program \\$*; }"; done
eval "$HOME/sluice-venv/bin/vllm() { echo ran: vllm \\$*; return $VLLM_STATUS; }"
"""


@pytest.mark.parametrize(
    ("answers", "last_line"),
    [
        (".*", "still on"),
        ("|20|40|60|80|100|120|140|160", "still on"),  # short outages do not add up
        ("never", "poweroff at minute 30"),
        ("[0-9]", "poweroff at minute 39"),
    ],
)
def test_a_worker_powers_off_only_after_half_an_hour_with_no_head(answers, last_line):
    code, output = run_script("watch-head.sh", "the-head", WATCHED, {"ANSWERS": answers})
    assert (code, output.splitlines()[-1]) == (0, last_line)


@pytest.mark.parametrize("script", ["watch-head.sh", "start-watching.sh"])
def test_with_no_address_nothing_is_watched(script):
    code, output = run_script(script, "", WATCHED + SUDO, {"ANSWERS": "never"})
    assert code and output.count("\n") == 1 and "usage:" in output


def test_the_watch_moves_to_a_new_head_and_outlasts_a_reboot():
    code, output = run_script("start-watching.sh", "new-head", SUDO, {})
    assert code == 0
    assert f"{SCRIPTS}/watch-head.sh /usr/local/sbin/sluice-watch-head\n" in output
    assert "ExecStart=/usr/local/sbin/sluice-watch-head new-head\n" in output
    assert output.endswith("enable sluice-watch-head\nran: systemctl restart sluice-watch-head\n")


def test_every_worker_is_watched_and_is_terminated_by_powering_off():
    for name, kind in LAUNCHER["available_node_types"].items():
        behaviour = kind["node_config"].get("InstanceInitiatedShutdownBehavior")
        assert behaviour == (None if name == LAUNCHER["head_node_type"] else "terminate")
    watched = {key for key in LAUNCHER if "start-watching.sh" in str(LAUNCHER[key])}
    assert watched == {"worker_setup_commands", "worker_start_ray_commands"}


@pytest.mark.parametrize(("node", "vllm_status"), [("worker", "0"), ("worker", "2"), ("head", "0")])
def test_a_worker_gets_vllms_kernels_if_it_can_and_keeps_its_cache(node, vllm_status, tmp_path):
    env = {"HOME": str(tmp_path), "VLLM_STATUS": vllm_status}
    code, output = run_script("install.sh", node, INSTALLER, env)
    assert code == 0
    assert ("sluice[gpu]" in output) == ("ran: vllm download-kernels" in output) == (node != "head")
    assert "VLLM_CACHE_ROOT=/mnt/sluice/models/" in (tmp_path / ".sluice-env").read_text()
