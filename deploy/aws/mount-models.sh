#!/usr/bin/env bash
# On a worker: mounts the head's model cache. Usage: mount-models.sh HEAD_ADDRESS
set -euo pipefail

models=/mnt/sluice/models

# A worker that has outlived its head still has the old one's mount, and touching that would hang.
if grep -q " $models " /proc/mounts; then
  sudo umount --lazy --no-canonicalize $models
fi
sudo mount --mkdir -t nfs4 -o nconnect=8 "$1:$models" $models
