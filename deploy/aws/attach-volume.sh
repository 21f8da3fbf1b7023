#!/usr/bin/env bash
# On the head: mounts the EBS volume with this Name tag, and shares its model cache with the workers.
# Usage: attach-volume.sh NAME
#
# State is not shared. SQLite's write-ahead log is not safe over NFS, and a volume that only one
# instance can hold also keeps two heads from writing at once.
set -euo pipefail

name=$1
root=/mnt/sluice

attach() {
  local instance zone volume holder device found=0
  instance=$(cloud-init query instance_id)
  zone=$(cloud-init query availability_zone)
  AWS_DEFAULT_REGION=$(cloud-init query region)
  export AWS_DEFAULT_REGION

  volume=$(aws ec2 describe-volumes --output text --query 'Volumes[].VolumeId' \
    --filters "Name=tag:Name,Values=$name" "Name=availability-zone,Values=$zone")
  if [[ ! $volume =~ ^vol-[0-9a-f]+$ ]]; then
    echo "need one EBS volume named $name in $zone, found: ${volume:-none}; see docs/deploying.md" >&2
    exit 1
  fi

  holder=$(aws ec2 describe-volumes --volume-ids "$volume" --output text \
    --query 'Volumes[].Attachments[].InstanceId')
  if [[ $holder != "$instance" ]]; then
    echo "waiting for $volume to be free${holder:+ of $holder}"
    aws ec2 wait volume-available --volume-ids "$volume"
    aws ec2 attach-volume --volume-id "$volume" --instance-id "$instance" --device /dev/sdf
  fi

  device=/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_${volume/-/}
  sudo udevadm wait --timeout=120 "$device"
  # Only a blank volume is formatted: blkid exits with 2 when it finds nothing at all.
  sudo blkid --probe "$device" || found=$?
  if ((found == 2)); then sudo mkfs.ext4 -q "$device"; fi
  sudo mount --mkdir "$device" $root
}

mountpoint -q $root || attach
sudo install -d -o "$USER" -m 0700 $root/state
sudo install -d -o "$USER" -m 0755 $root/models

# The security group is what keeps other machines out.
for network in 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16; do
  sudo exportfs -o rw,no_subtree_check "$network:$root/models"
done
