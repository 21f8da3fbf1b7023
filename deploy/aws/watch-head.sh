#!/usr/bin/env bash
# On a worker: powers the machine off once the head has not answered for half an hour.
# Usage: watch-head.sh HEAD_ADDRESS
#
# Only the head ends workers, so without this a lost head would leave their GPUs billed.
# cluster.yaml makes EC2 terminate a worker that powers off.
set -euo pipefail

head=${1:?usage: watch-head.sh HEAD_ADDRESS}
period=30 # seconds
limit=60  # periods: long enough for `ray up` to make a new head, which takes this worker over

missed=0
while ((missed < limit)); do
  sleep $period
  # shellcheck disable=SC2016  # the inner shell fills in $0
  if timeout 5 bash -c ': <"/dev/tcp/$0/6379"' "$head" 2>/dev/null; then
    missed=0
  else
    missed=$((missed + 1))
  fi
done
echo "Ray's head at $head has not answered for $((period * limit / 60)) minutes; powering off"
systemctl poweroff
