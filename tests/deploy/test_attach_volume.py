"""`attach-volume.sh`, which may format a disk, with a stand-in for every program that it runs."""

from pathlib import Path

import pytest
import yaml

from tests.deploy.scripts import run_script

ROOT = Path(__file__).parents[2]
STAND_INS = """
cloud-init() { case $2 in instance_id) echo i-new ;; *) echo "my-$2" ;; esac; }
mountpoint() { return "$MOUNTED"; }
aws() {
  case $* in
    *VolumeId*) echo "$VOLUMES" ;;
    *InstanceId*) echo "$HOLDER" ;;
    *) echo "ran: aws $*"; [[ $2 != wait || $HOLDER != i-stays ]] ;;
  esac
}
sudo() { echo "ran: $*"; if [[ $1 == blkid ]]; then return "$BLKID"; fi; }
"""


def attach(**given):
    """Run the script with these variables for the stand-ins, and return its status and output."""
    env = {"USER": "ubuntu", "MOUNTED": "1", "VOLUMES": "vol-0a1", "HOLDER": "", "BLKID": "0"}
    return run_script("attach-volume.sh", "sluice-data", STAND_INS, env | given)


@pytest.mark.parametrize(("blkid", "formats"), [("2", True), ("0", False), ("8", False)])
def test_only_a_blank_volume_is_formatted(blkid, formats):
    code, output = attach(BLKID=blkid)
    assert (code, "mkfs" in output) == (0, formats)
    assert "--volume-id vol-0a1 --instance-id i-new" in output
    assert "Amazon_Elastic_Block_Store_vol0a1 /mnt/sluice\n" in output


def test_a_volume_is_not_taken_from_another_head():
    code, output = attach(HOLDER="i-stays")
    assert code and "free of i-stays" in output and "attach-volume --" not in output


def test_a_head_that_has_rebooted_or_only_restarts_ray_attaches_nothing():
    for given, mounts in (({"HOLDER": "i-new"}, True), ({"MOUNTED": "0"}, False)):
        code, output = attach(**given)
        assert (code, "ran: aws" in output, "ran: mount" in output) == (0, False, mounts)


@pytest.mark.parametrize("volumes", ["", "vol-0a1\tvol-0b2"])
def test_it_needs_exactly_one_volume(volumes):
    code, output = attach(VOLUMES=volumes)
    assert code and "need one EBS volume named sluice-data" in output and "ran:" not in output


def test_the_examples_state_is_on_the_volume_and_only_the_model_cache_is_shared():
    app = yaml.safe_load((ROOT / "configs/autoscaling.yaml").read_text())["applications"][0]
    lines = attach()[1].splitlines()
    assert f"ran: install -d -o ubuntu -m 0700 {app['args']['stateDir']}" in lines
    [shared] = {line.rpartition(":")[2] for line in lines if "exportfs" in line}
    assert not Path(app["args"]["stateDir"]).is_relative_to(shared)
    assert f"HF_HUB_CACHE={shared}\n" in (ROOT / "deploy/aws/install.sh").read_text()
    assert f"models={shared}\n" in (ROOT / "deploy/aws/mount-models.sh").read_text()
