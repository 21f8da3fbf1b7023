#!/usr/bin/env bash
# Installs Sluice from ~/sluice on an Ubuntu node. Usage: install.sh head|worker
# It has run only in part, and never on AWS.
set -euo pipefail

case $1 in
  head) nfs=nfs-kernel-server python_packages=(--editable ~/sluice boto3) ;;
  worker) nfs=nfs-common python_packages=(--editable ~/"sluice[gpu]") ;;
  *) echo "usage: install.sh head|worker" >&2 && exit 2 ;;
esac

# A new instance's own updates hold apt's locks at first, and `update` cannot wait for them.
timeout 300 bash -c 'until sudo apt-get update -qq; do sleep 5; done'
# vLLM compiles kernels against Python's headers as it starts.
sudo DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=600 \
  python3-venv python3-dev "$nfs"

python3 -m venv ~/sluice-venv
~/sluice-venv/bin/pip install --quiet uv
~/sluice-venv/bin/uv pip install --quiet --compile-bytecode --python ~/sluice-venv/bin/python \
  "${python_packages[@]}"
if [[ $1 == worker ]]; then
  ~/sluice-venv/bin/vllm download-kernels ||
    echo "vLLM's prebuilt kernels are not installed, so it will compile them as it starts" >&2
fi

# Ray's launcher reads ~/.bashrc before each command, and the engines inherit from `ray start`.
cat >~/.sluice-env <<'END'
export PATH=~/sluice-venv/bin:$PATH
export HF_HUB_CACHE=/mnt/sluice/models
# The compile cache outlasts the worker. Each instance type has its own, as its GPUs differ.
export VLLM_CACHE_ROOT=/mnt/sluice/models/.vllm/$(</sys/class/dmi/id/product_name)
export RAY_AUTH_MODE=token
export VLLM_NO_USAGE_STATS=1
END
grep -qxF '. ~/.sluice-env' ~/.bashrc || echo '. ~/.sluice-env' >>~/.bashrc
