"""Checks this machine's GPUs and their driver, by what `nvidia-smi` says."""

from collections.abc import Iterator, Sequence

from serving.doctor.findings import Finding, fault, gibibytes, ok, warning
from serving.replica.nvidia_smi import Gpu, number_in

OLDEST_DRIVER = 580  # for CUDA 13, which vLLM is built with
OLDEST_CAPABILITY = 7.5
VLLM_SHARE = 0.9  # vLLM does not start unless about this much of a GPU's memory is free


def check_gpus(gpus: Sequence[Gpu], counted_by_ray: float | None, idle: bool) -> Iterator[Finding]:
    """Check the GPUs and their driver. `idle` says that no engine should be running on them."""
    if counted_by_ray is not None and counted_by_ray != len(gpus):
        text = f"Ray counts {counted_by_ray:g} GPUs, and nvidia-smi lists {len(gpus)}"
        remedy = "Check this node's --num-gpus and CUDA_VISIBLE_DEVICES, and start Ray again."
        yield (fault if counted_by_ray > len(gpus) else warning)("GPUs", text, remedy)
    elif not gpus:
        yield ok("GPUs", "there is no NVIDIA GPU")
    for gpu in gpus:
        yield _check_gpu(gpu, idle)
    for driver in {gpu.driver for gpu in gpus}:
        if (number_in(driver.partition(".")[0]) or 0) >= OLDEST_DRIVER:
            yield ok("driver", f"NVIDIA's driver is {driver}")
        else:
            text = f"NVIDIA's driver is {driver}, which is too old for vLLM's CUDA 13"
            yield fault("driver", text, f"Install driver {OLDEST_DRIVER} or newer.")


def _check_gpu(gpu: Gpu, idle: bool) -> Finding:
    name = f"GPU {gpu.index} ({gpu.name})"
    if gpu.capability and gpu.capability < OLDEST_CAPABILITY:
        text = f"{name} has compute capability {gpu.capability}"
        return fault("GPUs", text, f"vLLM needs a GPU of {OLDEST_CAPABILITY} or above.")
    if gpu.memory is None or gpu.used is None:
        return ok("GPUs", name)
    text = f"{name} has {gibibytes(gpu.memory * 2**20)}, with {gibibytes(gpu.used * 2**20)} in use"
    if idle and gpu.used > (1 - VLLM_SHARE) * gpu.memory:
        remedy = "Stop what `nvidia-smi` lists on it, or lower gpu-memory-utilization."
        return warning("GPUs", text, remedy)
    return ok("GPUs", text)
